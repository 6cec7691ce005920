"""Run a model with a given card in detpost and as a bundle, without identifying it."""

from dataclasses import replace

import numpy as np
import onnx

from detpost.bundling.assemble import Parts, assemble
from detpost.bundling.check import PlainSession
from detpost.bundling.network import load_network
from detpost.detector.engine import Engine, all_outputs
from detpost.postprocessing.finish import in_model_units, merge_repeats
from detpost.runtime.plan import Plan
from detpost.runtime.session import Session

IMAGE = np.full((96, 128, 3), 128, np.uint8)


def both_ways(path, card, selection, pixels=IMAGE):
    """Return detpost's boxes above the threshold, and the bundle's outputs."""
    session = Session(path, Plan())
    engine = Engine(session, card)
    image = engine.prepare(pixels)
    model = assemble(
        Parts(load_network(path), session.signature, card, all_outputs(session, card.input, image)), selection
    )
    onnx.checker.check_model(model, full_check=True)
    (kept,) = engine.run([image], replace(selection, max_det=5000))
    if "class_ids" in card.output.roles:
        kept = merge_repeats(kept, selection)
    expected = in_image(in_model_units(kept, {}), image.placement, card.output.units, selection)
    return expected, PlainSession(model.SerializeToString())(pixels)


def in_image(found, placement, units, selection):
    """As `postprocessing.finish.in_image`, which would refuse random boxes."""
    if found.keypoints is not None:
        places = placement.points_to_image(found.keypoints[..., :2], units).clip(0, placement.image_wh)
        found = found.with_shapes(keypoints=np.dstack([places, found.keypoints[..., 2]]))
    if found.rotated is not None:
        found = found.with_shapes(rotated=placement.points_to_image(found.rotated, units))
    found = found.with_boxes(placement.to_image(found.boxes, units))
    inside = (found.boxes[:, 2:] > found.boxes[:, :2]).all(axis=1)
    return found[inside & (found.scores > selection.conf32)][: selection.max_det]


def assert_same(expected, ports):
    assert [ports[name].dtype for name in ("boxes", "scores", "class_ids")] == ["float32", "float32", "int64"]
    assert ports.keys() == {"boxes", "scores", "class_ids", *expected.shapes}
    assert ports["boxes"].shape == (len(expected), 4)
    assert (np.diff(ports["boxes"][:, 0]) >= 0).all()
    if not len(expected):
        return
    mine = np.column_stack([expected.boxes, 100 * expected.scores, expected.class_ids])
    theirs = np.column_stack([ports["boxes"], 100 * ports["scores"], ports["class_ids"]])
    distances = np.abs(mine[:, None] - theirs).max(axis=2)
    assert distances.min(axis=0).max() < 0.01 and distances.min(axis=1).max() < 0.01
    for name, column in expected.shapes.items():
        given = ports[name][distances.argmin(axis=1)]
        if name == "masks":
            assert np.mean(np.asarray(column) != given) < 1e-5
        else:
            np.testing.assert_allclose(given, column, atol=0.01)
