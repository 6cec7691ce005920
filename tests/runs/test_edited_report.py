"""A report that the user has typed in is not written anew."""

import json
from pathlib import Path

import pytest

import detpost
from tests.clips import make_clip
from tests.test_absence import QUICK, photos  # noqa: F401 (a fixture)


@pytest.mark.parametrize("has_checksum", [True, False], ids=["this release", "earlier release"])
@pytest.mark.parametrize(
    ("change", "is_kept"),
    [
        (lambda text: text + b"ask about this one\n", True),
        (lambda text: text.replace(b"%", b"% (a cat?)", 1), True),
        (lambda text: text.split(b"\n", 2)[2], True),
        (lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n") + b"\r\n", False),
        (lambda text: text[:30], False),
        (lambda text: bytes(len(text)), False),
    ],
    ids=["added", "changed", "removed", "saved on Windows", "cut short", "zeros"],
)
def test_a_report_that_was_typed_in_is_not_replaced(change, is_kept, has_checksum):
    detpost.detect("photos", out="run", **QUICK)
    if not has_checksum:
        header = json.loads(Path("run/run.json").read_text())
        del header["report_sha256"]
        Path("run/run.json").write_text(json.dumps(header))
    report = Path("run/report.txt")
    original = report.read_bytes()
    report.write_bytes(change(original))
    if is_kept:
        with pytest.raises(detpost.DetpostError, match=r"report\.txt was changed"):
            detpost.detect("photos", out="run", **QUICK)
        assert report.read_bytes() == change(original)
    detpost.detect("photos", out="run", overwrite=is_kept, **QUICK)
    assert report.read_bytes() == original


def test_tracking_again_keeps_an_edited_report():
    make_clip(Path("clip.mp4"))
    detpost.track(detpost.detect("clip.mp4", out="run", **QUICK), "tracked")
    with Path("tracked/report.txt").open("a") as report:
        report.write("a note\n")
    with pytest.raises(detpost.DetpostError, match=r"report\.txt was changed"):
        detpost.track("run", "tracked")
