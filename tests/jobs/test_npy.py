import zipfile

import numpy as np
import pytest
from numpy.lib.format import write_array_header_1_0

from detpost.errors import FormatError
from detpost.jobs.post import npy
from detpost.jobs.post.npy import read_tensors


def test_values_come_in_the_form_that_kernels_read(tmp_path):
    values = np.arange(6).reshape(2, 3)
    np.savez_compressed(tmp_path / "a.npz", wide=np.asfortranarray(values, ">f8"), half=values.astype(">f2"))
    found = read_tensors(tmp_path / "a.npz")
    assert [array.dtype for array in found.values()] == [np.float32, np.float16]
    assert all(array.flags.c_contiguous and (array == values).all() for array in found.values())


def test_pickles_are_refused(tmp_path):
    np.save(tmp_path / "a.npy", {"boxes": np.zeros(4)})
    with pytest.raises(FormatError, match="pickled"):
        read_tensors(tmp_path / "a.npy")


@pytest.mark.parametrize(("shape", "message"), [((10**6, 10**6), "more than 1 GiB"), ((1000,), "ends before")])
def test_a_declared_size_is_not_believed(tmp_path, shape, message):
    with (tmp_path / "a.npy").open("wb") as file:
        write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.write(tmp_path / "a.npy", "a.npy")
    for name in ("a.npy", "a.npz"):
        with pytest.raises(FormatError, match=message):
            read_tensors(tmp_path / name)


def test_the_limit_counts_an_archive_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr(npy, "MAX_BYTES", 100_000)
    np.savez_compressed(tmp_path / "a.npz", *[np.zeros(60_000, np.uint8)] * 2)
    with pytest.raises(FormatError, match="the limit"):
        read_tensors(tmp_path / "a.npz")


@pytest.mark.parametrize("name", ["a.npy", "a.npz"])
def test_a_file_cut_anywhere_is_refused(tmp_path, name):
    path = tmp_path / name
    (np.save if name == "a.npy" else np.savez_compressed)(path, np.arange(9.0))
    content = path.read_bytes()
    for end in range(0, len(content), 3):
        path.write_bytes(content[:end])
        with pytest.raises(FormatError):
            read_tensors(path)
