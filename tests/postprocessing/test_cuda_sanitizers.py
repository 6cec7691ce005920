import pytest

from tests.emulator import sanitized

pytestmark = [pytest.mark.emulated, pytest.mark.usefixtures("emulator")]


@pytest.mark.parametrize("sanitizer", ["address", "thread"])
def test_the_kernels_are_clean(sanitizer):
    done = sanitized.run(sanitizer)
    assert done.returncode == 0, done.stderr
    assert int(done.stdout.removeprefix("launches:")) > 10


@pytest.mark.parametrize(
    ("sanitizer", "old", "new", "report"),
    [
        ("address", "if (row >= job.row_count)", "if (row > job.row_count)", "heap-buffer-overflow"),
        ("thread", "else __syncwarp();", "else __any_sync(WARP, 0);", "data race"),
    ],
    ids=["address", "thread"],
)
def test_a_planted_fault_is_caught(sanitizer, old, new, report):
    done = sanitized.run(sanitizer, old, new)
    assert done.returncode != 0
    assert report in done.stderr
