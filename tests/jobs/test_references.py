"""`inspect --like` pairs the images that it tries with their results as `diff` and `eval` do."""

import json
from pathlib import Path

import pytest

from detpost.core.detections import Detections
from detpost.core.record import Record
from detpost.data.coverage import Coverage
from detpost.data.dataset import Dataset
from detpost.errors import UsageError
from detpost.jobs.inspect.references import references_for
from tests import graphs

DOG = Detections.of([10, 10, 50, 50], [0.9], [0], {0: "dog"})


def results_of(*records, root=None):
    return Dataset(Path("results"), "records", records, source_root=root)


def test_one_record_does_not_stand_for_two_images_of_its_name(write_image):
    paths = [write_image("monday/a.png"), write_image("tuesday/a.png")]
    with pytest.raises(UsageError, match=r"no result for .*a\.png"):
        references_for(paths, results_of(Record("a.png", 128, 96, DOG)))


def test_the_record_of_an_image_of_another_size_is_refused(write_image):
    with pytest.raises(UsageError, match=r"a\.png is 128x96, but a\.png is 96x128 in results"):
        references_for([write_image("a.png")], results_of(Record("a.png", 96, 128, DOG)))


def test_an_image_with_two_records_is_refused(write_image):
    twice = results_of(Record("a.png", 128, 96), Record("a.png", 128, 96, DOG))
    with pytest.raises(UsageError, match=r"a\.png more than once"):
        references_for([write_image("a.png")], twice)


@pytest.mark.parametrize("key", ["a.png", "sub/a.png"])
def test_the_folder_of_the_results_tells_images_of_one_name_apart(write_image, tmp_path, key):
    results = results_of(Record("a.png", 128, 96, DOG), Record("sub/a.png", 128, 96, DOG), root=tmp_path / "photos")
    path = write_image(f"photos/{key}")
    link = tmp_path / "link.png"
    link.symlink_to(path)
    assert [references_for([tried], results)[tried].image for tried in (path, link)] == [key, key]


@pytest.mark.parametrize("suffix", [".png", ""])
@pytest.mark.parametrize("tried", [["a"], ["sub/a", "sub/b"], ["a", "b", "sub/a", "sub/b"]])
def test_results_that_name_no_folder_still_tell_images_of_one_name_apart(write_image, suffix, tried):
    """The results leave out sub/b, which is empty."""
    files = {name: write_image(f"photos/{name}.png") for name in ("a", "b", "sub/a", "sub/b")}
    records = {name: Record(name + suffix, 128, 96, DOG) for name in ("a", "b", "sub/a")}
    results = Dataset(Path("results"), "csv", list(records.values()), coverage=Coverage(lists_empty=False))
    paired = references_for([files[name] for name in tried], results)
    assert [record if len(record.detections) else None for record in paired.values()] == list(map(records.get, tried))


def test_a_link_to_an_image_gets_the_record_of_its_target(write_image, tmp_path):
    link = tmp_path / "link.png"
    link.symlink_to(write_image("photos/sub/a.png"))
    results = results_of(Record("a.png", 128, 96, DOG), Record("sub/a.png", 128, 96, DOG))
    write_image("photos/a.png")
    assert references_for([link], results)[link].image == "sub/a.png"


def test_a_saved_frame_is_paired_with_the_frame_of_its_video(cli, write_image, tmp_path):
    model = graphs.brightness_model(tmp_path / "m.onnx")
    frame = write_image("clip_000002.png")
    cli(frame, "-m", model, "-o", "run")
    # The ledger has a video, of which the saved frame is not a changed version.
    for file in (Path("run/detections.jsonl"), Path("run/.detpost/ledger.jsonl")):
        file.write_text(file.read_text().replace("clip_000002.png", "clip.mp4"))
    record = json.loads(Path("run/detections.jsonl").read_text())
    Path("run/detections.jsonl").write_text(json.dumps(record | {"frame": 2, "time": 0.2}) + "\n")
    write_image("clip_000002.png", level=201)
    tried = json.loads(cli("inspect", model, "--try", frame, "--like", "run", "--json").out)
    assert tried["variants"][0]["merit"] > 0.9
