"""Post-processing on a GPU beside torchvision and NumPy, precision and recall, then images a second end to end,
with and without CUDA graphs.

Run it from a checkout: python benchmarks/gpu.py [MODEL.onnx [PHOTO_FOLDER]]
It needs NumPy and CuPy. Parts that need more (torch, torchvision, ONNX Runtime for CUDA) are skipped with a reason.
"""

import argparse
import statistics
import sys
from collections import Counter
from functools import partial
from itertools import cycle, islice, product
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

import numpy as np  # noqa: E402
from gpu_counts import precision_recall  # noqa: E402
from timing import interleaved, ratio  # noqa: E402

import detpost  # noqa: E402
from detpost.core.candidates import Candidates, Selection  # noqa: E402
from detpost.detector.cuda.selftest import difference  # noqa: E402
from detpost.errors import DetpostError  # noqa: E402
from detpost.gpu import device, driver  # noqa: E402
from detpost.postprocessing.cpu.select import select_on_cpu  # noqa: E402
from detpost.postprocessing.cuda.select import CudaSelector  # noqa: E402

BATCHES, CONFS = (1, 8, 32), (0.25, 0.001)
TARGET_RATIOS = {1: 3, 32: 10}  # times as fast as torchvision, on an H100
TARGET_MICROSECONDS = 100  # an image
WARM_UP_ROUNDS = 3
END_TO_END_IMAGES, END_TO_END_ROUNDS = 128, 5
# batched_nms shifts each class's boxes apart, and the rounding can tip an overlap that lies at the threshold.
LEAST_AGREEMENT = 0.99


# Inputs


def synthetic_output(rng):
    """A (84, 8400) YOLOv8 output: anchors near an object vote for it, over a faint background."""
    grids = [(np.indices((640 // s, 640 // s))[::-1].reshape(2, -1) + 0.5) * s for s in (8, 16, 32)]
    centres = np.hstack(grids)
    boxes = np.vstack([centres, rng.uniform(10, 120, centres.shape)])
    scores = np.exp(rng.normal(-13.5, 1.8, (80, centres.shape[1])))
    for _ in range(rng.integers(2, 13)):
        centre, size = rng.uniform(60, 580, (2, 1)), rng.uniform(30, 300, (2, 1))
        near = np.argsort((((centres - centre) / size) ** 2).sum(axis=0))[:80]
        strength = np.concatenate([rng.uniform(0.7, 1, 10), np.exp(rng.uniform(-7, -1.5, 70))])
        scatter = rng.normal(0, 1, (4, 80)) * np.where(strength > 0.5, 0.02, 0.15)
        boxes[:, near] = np.vstack([centre, size]) + scatter * np.vstack([size, size])
        scores[rng.integers(80), near] = rng.uniform(0.3, 0.95) * strength
    return np.vstack([boxes, scores]).astype(np.float32)


def photos(folder):
    from detpost.media.images import read_image

    paths = sorted(path for path in folder.iterdir() if path.suffix.lower() in (".jpg", ".jpeg", ".png"))
    if not paths:
        raise DetpostError(f"there are no JPEG or PNG images in {folder}")
    return [read_image(path) for path in paths[:END_TO_END_IMAGES]]


def raw_outputs(model, folder):
    """Return the largest batch of YOLOv8 outputs, and where they come from."""
    count, why = max(BATCHES), "no model was given"
    if model:
        with detpost.Detector(model, device="cpu") as detector:
            why = f"{model.name} is read as {detector.card.layout}, not yolov8"
            if detector.card.layout == "yolov8":
                engine, images = detector.deployment.engine, photos(folder)[:count]
                copies = engine.session.signature.image.batch or 1
                answers = [
                    engine.run_on_host([detector.prepare(pixels)] * copies, detector.selection) for pixels in images
                ]
                outputs = [answer[engine.names[0]][0] for answer in answers]
                origin = f"outputs of {model.name} on {len(images)} images"
                return np.stack(list(islice(cycle(outputs), count))).astype(np.float32), origin
    rng = np.random.default_rng(0)
    return np.stack([synthetic_output(rng) for _ in range(count)]), f"seeded synthetic YOLOv8 outputs ({why})"


# Contenders. Each starts from the raw output on the GPU, and ends with the kept boxes on the host.


def candidates_in(raw):
    rows = raw.transpose(0, 2, 1)
    return Candidates(rows[:, :, :4], rows[:, :, 4:])


def through_numpy(gpu, on_gpu, pinned, selection):
    gpu.download(pinned, on_gpu)
    gpu.wait()
    return select_on_cpu(candidates_in(pinned), selection)


def through_torchvision(raw, selection):
    """Only the NMS goes image by image, and the batch comes back in one copy."""
    import torch
    from torchvision.ops import batched_nms

    scores, classes = raw[:, 4:].max(dim=1)
    images, rows = (scores > selection.conf).nonzero(as_tuple=True)
    boxes, scores, classes = raw[images, :4, rows], scores[images, rows], classes[images, rows]
    centres, halves = boxes[:, :2], boxes[:, 2:] * 0.5
    table = torch.cat([centres - halves, centres + halves, scores[:, None], classes[:, None].float()], dim=1)
    counts = torch.bincount(images, minlength=len(raw)).tolist() if len(raw) > 1 else [len(table)]
    kept = [
        part[batched_nms(part[:, :4], part[:, 4], ids, selection.iou)[: selection.max_det]]
        for part, ids in zip(table.split(counts), classes.split(counts), strict=True)
    ]
    return np.split(torch.cat(kept).cpu().numpy(), np.cumsum([len(part) for part in kept])[:-1])


def torch_device():
    try:
        import torch
        import torchvision

        torchvision.ops.nms(torch.ones((1, 4), device="cuda"), torch.ones(1, device="cuda"), 0.5)
    except (ImportError, RuntimeError, AssertionError) as error:  # torch's CPU build asserts
        print(f"torchvision is skipped, and its targets are unmeasured: {error}")
        return None
    print(f"torch {torch.__version__}, torchvision {torchvision.__version__}")
    return "cuda"


def contenders_for(gpu, raw, selection, torch_on):
    on_gpu, selector = gpu.empty(raw.shape, raw.dtype), CudaSelector(gpu)
    gpu.upload(on_gpu, raw)
    gpu.wait()
    contenders = {
        "detpost": lambda: selector.select(candidates_in(on_gpu), selection),
        "copy + NumPy": partial(through_numpy, gpu, on_gpu, gpu.pinned(raw.shape, raw.dtype), selection),
    }
    if torch_on:
        import torch

        contenders["torchvision"] = partial(through_torchvision, torch.from_numpy(raw).to(torch_on), selection)
    return contenders


def check_agreement(results):
    ours = results["detpost"]
    if differs := difference(ours, results["copy + NumPy"]):
        raise DetpostError(f"the kernels disagree with NumPy: {differs}")
    if "torchvision" in results:
        tables = [np.column_stack([kept.boxes, kept.scores[:, 0], kept.class_ids[:, 0]]) for kept in ours]
        mine, theirs = (
            Counter((image, *row) for image, table in enumerate(side) for row in table.tolist())
            for side in (tables, results["torchvision"])
        )
        shared, most = (mine & theirs).total(), max(mine.total(), theirs.total())
        if shared < LEAST_AGREEMENT * most:
            raise DetpostError(f"the kernels disagree with torchvision: only {shared} of {most} boxes are the same")


# Timing


def timed_by_events(gpu, contenders, rounds):
    """Return each contender's seconds per round. All end by waiting, so the events span their host work too."""
    from cupy.cuda import runtime

    start, end = runtime.eventCreate(), runtime.eventCreate()
    seconds = {name: [] for name in contenders}
    for number in range(WARM_UP_ROUNDS + rounds):
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            contenders[name]()  # wakes a GPU that idled through the last contender's work on the host
            runtime.eventRecord(start, gpu.stream_ptr)
            runtime.eventSynchronize(start)
            contenders[name]()
            runtime.eventRecord(end, gpu.stream_ptr)
            runtime.eventSynchronize(end)
            seconds[name].append(runtime.eventElapsedTime(start, end) / 1e3)
    runtime.eventDestroy(start)
    runtime.eventDestroy(end)
    return {name: times[WARM_UP_ROUNDS:] for name, times in seconds.items()}


def timing_lines(batch, seconds):
    ours = seconds["detpost"]
    for name, times in seconds.items():
        each = statistics.median(times) / batch * 1e6
        line = f"  {name:<14}{each:9.1f} us an image"
        if name == "detpost":
            line += f"; target {TARGET_MICROSECONDS} us: {'met' if each <= TARGET_MICROSECONDS else 'MISSED'}"
        else:
            line += f", {ratio(times, ours)} as long"
        if name == "torchvision" and (target := TARGET_RATIOS.get(batch)):
            met = statistics.median(a / b for a, b in zip(times, ours, strict=True)) >= target
            line += f"; target {target}x: {'met' if met else 'MISSED'}"
        yield line


# Sections


def post_processing(gpu, arguments):
    outputs, origin = raw_outputs(arguments.model, arguments.folder)
    print(f"{origin}, shape {outputs.shape[1:]}; median (and range) of {arguments.rounds} rounds")
    torch_on = torch_device()
    for conf, batch in product(CONFS, BATCHES):
        raw = outputs[:batch]
        contenders = contenders_for(gpu, raw, Selection(conf=conf, floor=conf, top_k=1), torch_on)
        results = {name: contender() for name, contender in contenders.items()}
        check_agreement(results)
        passing, kept = (raw[:, 4:].max(axis=1) > conf).sum(), sum(len(one.boxes) for one in results["detpost"])
        print(f"conf {conf}, batch {batch}: {passing / batch:.0f} candidates and {kept / batch:.0f} boxes an image")
        print(*timing_lines(batch, timed_by_events(gpu, contenders, arguments.rounds)), sep="\n")


def end_to_end(gpu, arguments):
    from detpost.detector.cuda.graphs import BATCHES_BEFORE_CAPTURE
    from detpost.jobs.doctor.facts import inference_error
    from detpost.runtime.plan import Plan
    from detpost.settings import device_of

    if reason := inference_error(Plan(device_of(gpu.gpu_index))):
        print(f"skipped, since ONNX Runtime has no working CUDA provider: {reason}")
        return
    images = list(islice(cycle(photos(arguments.folder)), END_TO_END_IMAGES))
    print(f"{arguments.model or 'the default model'}, {len(images)} decoded images a round, by the wall clock")
    for batch in BATCHES:
        make = partial(detpost.Detector, arguments.model, device="cuda", batch=batch)
        with make() as plain, make(cuda_graph=True) as replaying:
            detectors = {"plain": plain, "--cuda-graph": replaying}
            for _ in range(BATCHES_BEFORE_CAPTURE + 1):  # so that no capture is timed, and the last round replays
                results = [[found.boxes.tobytes() for found in one.detect(images)] for one in detectors.values()]
            if results[0] != results[1]:
                raise DetpostError("the boxes differ with --cuda-graph")
            contenders = {name: partial(detector.detect, images) for name, detector in detectors.items()}
            for name, seconds in interleaved(contenders, END_TO_END_ROUNDS).items():
                deployment, rates = detectors[name].deployment, [len(images) / time for time in seconds]
                plan, graphs = deployment.plan, ", ".join(deployment.graphs or ["none"])
                print(
                    f"batch {batch}, {name}: {statistics.median(rates):.0f} images a second "
                    f"({min(rates):.0f} to {max(rates):.0f}); "
                    f"ran batch {plan.batch} on {plan.device}, post-processing on {plan.post_device}; graphs: {graphs}"
                )


SECTIONS = {"post-processing": post_processing, "precision-recall": precision_recall, "end-to-end": end_to_end}


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", type=Path, help="default: synthetic outputs, then the default model")
    parser.add_argument("folder", nargs="?", type=Path, default=ROOT / "samples", help="default: samples/")
    parser.add_argument("--rounds", type=int, default=30, help="of the first two sections; default: 30")
    parser.add_argument("--only", choices=SECTIONS, help="run one section")
    arguments = parser.parse_args(argv)
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not arguments.folder.is_dir():
        parser.error(f"{arguments.folder} is not a folder")
    if not driver.present():
        sys.exit("this benchmark needs an NVIDIA GPU, and none was found; check with nvidia-smi")
    try:
        gpu = device.open_gpu()
        print(f"{gpu.name}, detpost {detpost.__version__}; the targets are set for an H100")
        for name in [arguments.only] if arguments.only else SECTIONS:
            print(f"\n{name}")
            try:
                SECTIONS[name](gpu, arguments)
            except ModuleNotFoundError as error:
                print(f"skipped: {error}")
    except DetpostError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
