"""A detector that is forked, closed while in use, or whose model's files change under it."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import detpost
from detpost.errors import ModelError, OutOfMemory, UsageError
from detpost.runtime.session import Session
from tests import graphs

WHITE = np.full((64, 64, 3), 255, np.uint8)
SCORES = pytest.approx([0.9, 0.6], abs=1e-4)
forking = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")

FORK = """
import os, signal, sys, threading
import numpy as np, detpost
from detpost.runtime.session import Session

model, state = sys.argv[1:]
image = np.full((64, 64, 3), 255, np.uint8)
detector = detpost.Detector(model, device="cpu", workers=1)
inside, release, run = threading.Event(), threading.Event(), Session.run
if state == "busy":
    Session.run = lambda *args: (inside.set(), release.wait(), run(*args))[-1]
    threading.Thread(target=detector, args=[image]).start()
    inside.wait()
    Session.run = run
if child := os.fork():
    release.set()
    status = os.waitpid(child, 0)[1]
    print("parent", status, len(detector(image)))
else:
    signal.alarm(60)  # a hang ends as a status
    try:
        print("child", len(detector(image)))
    except detpost.DetpostError as error:
        print(error)
    detector.close()
    print("new", len(detpost.Detector(model, device="cpu")(image)))
"""


@forking
@pytest.mark.parametrize(("state", "answer"), [("idle", "child 2"), ("busy", "forked while its detector was in use")])
def test_a_forked_child_gets_an_answer_or_an_error_and_ends(model, state, answer):
    command = [sys.executable, "-W", "ignore", "-c", FORK, model, state]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    first, *rest = done.stdout.splitlines()
    assert answer in first and rest == ["new 2", "parent 0 2"] and "Traceback" not in done.stderr


@pytest.mark.emulated
def test_a_detector_on_a_gpu_is_refused_after_a_fork(emulated_gpu, model, monkeypatch):
    monkeypatch.setattr("detpost.runtime.forks.never_free", lambda _: None)
    detector = detpost.Detector(model, device="cuda")
    detector._fleet.after_fork()
    with pytest.raises(UsageError, match=r"uses a GPU.*spawn"):
        detector(WHITE)


def test_closing_lets_a_batch_finish_and_refuses_the_rest(model, monkeypatch):
    detector = detpost.Detector(model, device="cpu", workers=1)
    deployment, inside, release, run = detector.deployment, threading.Event(), threading.Event(), Session.run
    prepared = detector.prepare(WHITE)
    monkeypatch.setattr(Session, "run", lambda *args: (inside.set(), release.wait(60), run(*args))[-1])
    with ThreadPoolExecutor(2) as pool:
        running = pool.submit(detector, WHITE)
        assert inside.wait(60)
        waiting = pool.submit(deployment.run, [prepared], detector.selection)
        detector.close()
        release.set()
        assert running.result().scores == SCORES
        with pytest.raises(UsageError, match="closed"):
            waiting.result()
    assert deployment._engine is None
    for call in (lambda: detector(WHITE), detector.describe):
        with pytest.raises(UsageError, match="closed"):
            call()


def export(folder, gain=1.0, held_by="initializer"):
    """Save the brightness model with its weights beside it, writing over the same files as an exporter does."""
    model = onnx.load(graphs.brightness_model(folder / "m.onnx"))
    (stored,) = (tensor for tensor in model.graph.initializer if tensor.name == "scores")
    scores = numpy_helper.from_array(numpy_helper.to_array(stored) * np.float32(gain), "held")
    model.graph.initializer.remove(stored)
    if held_by == "branch":
        result = [graphs.port("out", "float32", [1, 7, 84])]
        branch = helper.make_graph([helper.make_node("Identity", ["held"], ["out"])], "b", [], result, [scores])
        model.graph.initializer.append(numpy_helper.from_array(np.array(True), "yes"))
        node = helper.make_node("If", ["yes"], ["scores"], then_branch=branch, else_branch=branch)
    elif held_by == "constant":
        node = helper.make_node("Constant", [], ["scores"], value=scores)
    else:
        model.graph.initializer.append(scores)
        node = helper.make_node("Identity", ["held"], ["scores"])
    model.graph.node.insert(0, node)
    (fresh := folder / "fresh").mkdir(exist_ok=True)
    onnx.save(model, fresh / "m.onnx", save_as_external_data=True, location="m.data", convert_attribute=True)
    for file in list(fresh.iterdir()):
        (folder / file.name).write_bytes(file.read_bytes())
        file.unlink()
    return folder / "m.onnx"


@pytest.mark.parametrize("held_by", ["initializer", "constant", "branch"])
def test_a_detector_keeps_the_weights_that_it_loaded(tmp_path, held_by):
    detector = detpost.Detector(export(tmp_path, held_by=held_by), device="cpu")
    export(tmp_path, 0.5, held_by)
    assert detector(WHITE).scores == SCORES
    assert detpost.Detector(tmp_path / "m.onnx", device="cpu")(WHITE).scores[0] == pytest.approx(0.45)


def test_a_fallback_never_loads_other_weights(tmp_path, monkeypatch):
    detector = detpost.Detector(export(tmp_path), device="cpu")
    export(tmp_path, 0.5)

    def short(*_):
        raise OutOfMemory("MemoryError: std::bad_alloc")

    monkeypatch.setattr(Session, "run", short)
    for _ in range(2):
        with pytest.raises(ModelError, match="changed while in use"):
            detector(WHITE)


def run_with(change, folder, model):
    def after_the_first(records, total):
        yield next(records)
        change()
        yield from records

    return detpost.detect(folder / "in", model, out=folder / "out", device="cpu", progress=after_the_first)


@pytest.mark.parametrize(
    ("change", "culprit"),
    [
        (lambda folder: export(folder, 0.5), "m.data"),
        (lambda folder: (folder / "m.data").write_bytes(b""), "m.data"),
        (lambda folder: graphs.yolov8_model(folder / "m.onnx"), "m.onnx"),
    ],
)
def test_a_run_stops_if_its_weights_are_replaced_and_resumes_with_the_old(tmp_path, write_image, change, culprit):
    for name in "abc":
        write_image(f"in/{name}.png", (64, 64), 255)
    with pytest.raises(ModelError, match=f"{culprit} was replaced during the run"):
        run_with(lambda: change(tmp_path), tmp_path, export(tmp_path))
    run = run_with(lambda: None, tmp_path, export(tmp_path))
    assert [record.detections.scores for record in run] == [SCORES] * 3


@pytest.mark.parametrize("change", [export, lambda folder: (folder / "m.data").unlink()])
def test_a_run_goes_on_if_its_weights_are_saved_again_or_removed(tmp_path, write_image, change):
    for name in "abc":
        write_image(f"in/{name}.png", (64, 64), 255)
    run = run_with(lambda: change(tmp_path), tmp_path, export(tmp_path))
    assert run.finished and [record.detections.scores for record in run] == [SCORES] * 3
