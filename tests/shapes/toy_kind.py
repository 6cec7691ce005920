"""Add a kind of shape, an arrow from a tail to a tip, and use it everywhere. test_kinds.py runs this as a script."""

import io
import logging
import shutil
import sys
from pathlib import Path

import cv2
import msgspec
import numpy as np
import pytest

from detpost.shapes import points
from detpost.shapes.kind import AsBox, Decoding, ShapeKind, svg_path
from detpost.shapes.table import SHAPES


def similarity(a, b, _boxes):
    distance = np.linalg.norm(a - b, axis=2).max(axis=1)
    return 1 / (1 + distance), distance


SHAPES["arrows"] = ShapeKind(
    name="arrows",
    plural="arrows",
    measure="arrow similarity",
    json_key="arrow",
    json_type=list[tuple[points.Coordinate, points.Coordinate]],
    layer="line",
    decoding=Decoding(lambda rows: rows.points()[..., :2], lambda column, to_image, _size: to_image(column)),
    concat=points.concat,
    stack=points.concat,
    split=points.split,
    transform=points.transform,
    merge=lambda stack, groups, _size: stack[[rows[0] for rows in groups]],
    similarity=similarity,
    layout=points.point_count,
    rounded=lambda column: column.round(2),
    to_json=points.to_json,
    from_json=points.from_json,
    json_bytes=points.json_bytes,
    report_line=lambda arrow: f"arrow: to {arrow[1, 0]:g}, {arrow[1, 1]:g}",
    draw=lambda arrow, pen: cv2.arrowedLine(pen.canvas, *arrow.astype(int).tolist(), pen.color),
    svg=lambda arrow: {"points": [{"limbs": svg_path([arrow]), "dots": ""}]},
)


def use_it():
    import detpost
    from detpost.core.box_json import as_stored
    from detpost.core.candidates import Selection
    from detpost.core.record import Record
    from detpost.detector.tiling import merge
    from detpost.runs.records import record_line
    from detpost.runs.report import report_block
    from tests.browser import marks_of

    logged = io.StringIO()
    logging.getLogger("detpost").addHandler(logging.StreamHandler(logged))
    photo = np.zeros((80, 100, 3), np.uint8)
    cv2.imwrite("a.png", photo)
    plain = detpost.Detections.of([20, 20, 60, 50], [0.9], [0], {0: "dog"})
    for name, tip in {"a": (55, 45), "b": (55, 25)}.items():
        found = as_stored(plain.with_shapes(arrows=np.array([[(25.0, 35), tip]])))
        Path(f"{name}.jsonl").write_text(record_line(Record("a.png", 100, 80, found)) + "\n")

    (record,) = detpost.read_run("a.jsonl")
    found = record.detections
    assert found[:1].shapes["arrows"].tolist() == [[[25, 35], [55, 45]]]
    assert "arrow: to 55, 45" in report_block(record, shapes=True)
    assert (detpost.draw(photo, found) != detpost.draw(photo, plain)).any()
    assert detpost.compare("a.jsonl", "a.jsonl").same
    changes = detpost.compare("a.jsonl", "b.jsonl", images=".")
    assert not changes.same
    assert changes.to_dict()["shapes"] == ["arrows"]
    assert "M25 35 55 25" in str(marks_of(changes.to_html()))
    detpost.view("a.jsonl", out="page.html", images=".")
    assert "M25 35 55 45" in str(marks_of(Path("page.html").read_text(), "page_files"))

    assert detpost.evaluate("a.jsonl", "a.jsonl").shapes["arrows"]["AP"] == pytest.approx(1)
    scores = detpost.evaluate("b.jsonl", "a.jsonl", images=".")
    assert (scores.coco["AP"], scores.shapes["arrows"]["AP"]) == (pytest.approx(1), 0)
    assert "arrow AP 0.000" in scores.to_html()
    assert "arrow AP" in str(scores)
    detpost.export("a.jsonl", "coco", "a.json")
    assert "coco has no place for the arrows" in logged.getvalue()

    with pytest.MonkeyPatch.context() as patch:  # an outline need not be corners, as an ellipse's numbers are not
        flat = {
            "stack": lambda columns, counts: points.concat(columns, counts).reshape(-1, 4),
            "similarity": lambda a, b, boxes: similarity(a.reshape(-1, 2, 2), b.reshape(-1, 2, 2), boxes),
        }
        patch.setitem(SHAPES, "arrows", msgspec.structs.replace(SHAPES["arrows"], layer="outline", **flat))
        assert not detpost.compare("a.jsonl", "b.jsonl").same

    tiled = merge([found[:0], found], [(0, 0, 200, 80), (100, 0, 200, 80)], Selection())
    assert tiled.shapes["arrows"].tolist() == [[[125, 35], [155, 45]]]

    def same_tip(a, b, _upright=None):
        return (a[:, 1] == b[:, 1]).all(axis=1).astype(float)

    other = detpost.read_run("b.jsonl").records[0].detections
    twice = [found, other], [(0, 0, 100, 80), (0, 0, 100, 80)], Selection(), -1  # no blur excuses a difference
    assert len(merge(*twice)) == 1
    with pytest.MonkeyPatch.context() as patch:  # now arrows with different tips are different objects
        as_box = AsBox(same_tip, same_tip, lambda arrows: np.sort(arrows, axis=1).reshape(-1, 4))
        patch.setitem(SHAPES, "arrows", msgspec.structs.replace(SHAPES["arrows"], as_box=as_box))
        assert sorted(merge(*twice).boxes.tolist()) == [[25, 25, 55, 35], [25, 35, 55, 45]]
        assert "1 lost" in str(detpost.compare("a.jsonl", "b.jsonl"))


def detect_it(device):
    import detpost
    from tests import graphs
    from tests.detector.test_shapes import head

    graphs.constant_model("arrows.onnx", {"output0": head([10, 22, 20, 38])})
    cv2.imwrite("wide.png", np.zeros((96, 128, 3), np.uint8))
    card = Path("arrows.toml")
    card.write_text('model = "arrows.onnx"\nlayout = "yolov8"\n[shapes]\nkind = "arrows"\npoints = 2\nvalues = 2\n')
    run = detpost.detect("wide.png", model=card, device="cpu", post_device=device, workers=1)
    assert [record.detections.shapes["arrows"].tolist() for record in run] == [[[[20, 28], [40, 60]]]]
    assert run.info.devices.post_device.startswith(device)
    with pytest.raises(detpost.DetpostError, match=r"a bundle cannot express shapes\.kind = 'arrows'"):
        detpost.bundle(card, out="bundled.onnx")
    card.write_text(card.read_text().replace('"arrows"', '"arrow"'))
    with pytest.raises(detpost.DetpostError, match=r"'arrow', and must be one of none, masks, .*, arrows"):
        detpost.detect("wide.png", model=card)


def detect_it_on_the_emulator():
    from tests.emulator.fake_cupy import FakeCupy
    from tests.emulator.fixtures import emulate

    with pytest.MonkeyPatch.context() as patch:
        emulate(patch, FakeCupy())
        patch.setattr("detpost.gpu.driver.present", lambda: True)
        detect_it("cuda")


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[2]))
    use_it()
    detect_it("cpu")
    if shutil.which("g++"):
        detect_it_on_the_emulator()
