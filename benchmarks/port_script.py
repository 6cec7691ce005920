"""A detector ported by hand, as people write one with OpenCV and ONNX Runtime, with their mistakes to choose from.

It uses nothing of detpost. benchmarks/ports.py runs it.
"""

import csv

import cv2
import numpy as np

CONF, IOU = 0.25, 0.45
IMAGENET = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
FAMILIES = {
    "yolov8": {"rgb": True, "place": "centre"},
    "yolov5": {"rgb": True, "place": "centre"},
    "yolox": {"rgb": False, "place": "corner"},
    "nanodet": {"rgb": False, "place": "centre", "filter": cv2.INTER_AREA, "grey": 0},
    "deim": {"rgb": True, "place": None},
}


def preprocess(image, family, side, mistakes):
    usual, (height, width) = FAMILIES[family], image.shape[:2]
    place, grey = usual["place"], usual.get("grey", 114)
    if "stretch or letterbox" in mistakes:
        place = None if place else "centre"
    elif "padding elsewhere" in mistakes:
        place = "corner" if place == "centre" else "centre"
    if "padding's grey" in mistakes:
        grey = 0 if grey else 255
    interpolation = cv2.INTER_NEAREST if "interpolation" in mistakes else usual.get("filter", cv2.INTER_LINEAR)
    left = top = 0
    if place is None:
        scale = np.array([side / width, side / height])
        image = cv2.resize(image, (side, side), interpolation=interpolation)
    else:
        scale = np.array([min(side / width, side / height)] * 2)
        cut = int if family in ("yolox", "nanodet") else round
        w, h = cut(width * scale[0]), cut(height * scale[1])
        if place == "centre":
            left, top = (side - w) // 2, (side - h) // 2
        image = cv2.resize(image, (w, h), interpolation=interpolation)
        image = cv2.copyMakeBorder(
            image, top, side - h - top, left, side - w - left, cv2.BORDER_CONSTANT, value=[grey] * 3
        )
    if usual["rgb"] != ("colour order" in mistakes):
        image = cv2.cvtColor(image, cv2.COLOR_BGR2RGB)
    blob = image.astype(np.float32)
    if (family != "yolox") != ("division by 255" in mistakes):
        blob /= 255
    if family == "nanodet" and "normalisation" not in mistakes:
        blob = (blob - IMAGENET[0][::-1]) / IMAGENET[1][::-1]
    elif family != "nanodet" and "normalisation" in mistakes:
        blob = (blob - IMAGENET[0]) / IMAGENET[1]
    return blob.transpose(2, 0, 1)[None], scale, np.array([left, top])


def cells(side, stride):
    y, x = np.mgrid[: side // stride, : side // stride]
    return np.stack([x.ravel(), y.ravel()], axis=1)


def infer(session, family, blob, mistakes):
    """Return corners in pixels of the input, scores and class ids."""
    port, side = session.get_inputs()[0], blob.shape[-1]
    feeds = {port.name: blob.astype(np.float16 if "float16" in port.type else np.float32)}
    if family == "deim":
        ids, boxes, scores = session.run(None, feeds | {"orig_target_sizes": np.array([[side, side]])})
        return boxes[0], scores[0], ids[0]
    outputs = [output[0].astype(np.float32) for output in session.run(None, feeds)]
    if family == "nanodet":
        boxes = []
        for stride, logits in zip((8, 16, 32), outputs[3:], strict=True):
            odds = np.exp(logits.reshape(-1, 4, 8) - logits.reshape(-1, 4, 8).max(axis=2, keepdims=True))
            reach = (odds / odds.sum(axis=2, keepdims=True)) @ np.arange(8) * stride
            centres = (cells(side, stride) + 0.5) * stride
            boxes.append(np.hstack([centres - reach[:, :2], centres + reach[:, 2:]]))
        scores = np.vstack(outputs[:3])
        return np.vstack(boxes), scores.max(axis=1), scores.argmax(axis=1)
    rows = outputs[0].T if family == "yolov8" else outputs[0]
    centres, sizes = rows[:, :2], rows[:, 2:4]
    if family == "yolox":
        strides = np.concatenate([[stride] * (side // stride) ** 2 for stride in (8, 16, 32)])[:, None]
        centres = (centres + np.vstack([cells(side, stride) for stride in (8, 16, 32)])) * strides
        sizes = np.exp(sizes.clip(max=20)) * strides
    classes = rows[:, 4:] if family == "yolov8" else rows[:, 5:]
    scores = classes.max(axis=1)
    if family != "yolov8":
        scores = np.where(rows[:, 4] > CONF, scores, 0) if "no objectness" in mistakes else scores * rows[:, 4]
    return np.hstack([centres - sizes / 2, centres + sizes / 2]), scores, classes.argmax(axis=1)


def detect(session, family, image, mistakes, whole_pixels):
    blob, scale, padding = preprocess(image, family, session.get_inputs()[0].shape[-1], mistakes)
    boxes, scores, ids = infer(session, family, blob, mistakes)
    boxes, scores, ids = boxes[scores > CONF], scores[scores > CONF], ids[scores > CONF]
    boxes = (boxes - np.tile(padding, 2) * ("padding kept" not in mistakes)) / np.tile(scale, 2)
    boxes = boxes.astype(int) if whole_pixels else boxes
    keep = np.arange(len(boxes))
    if family != "deim" and "no NMS" not in mistakes and len(boxes):
        given = boxes if "corners to NMS" in mistakes else np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]])
        iou = 0.7 if "another IoU" in mistakes else IOU
        if "agnostic NMS" in mistakes:
            keep = cv2.dnn.NMSBoxes(given.tolist(), scores.tolist(), CONF, iou)
        else:
            keep = cv2.dnn.NMSBoxesBatched(given.tolist(), scores.tolist(), ids.tolist(), CONF, iou)
    boxes = boxes.clip(0, image.shape[1::-1] * 2)
    return [(*boxes[i].round(2), round(float(scores[i]), 4), ids[i] + ("ids from 1" in mistakes)) for i in keep]


def write_csv(path, session, family, images, mistakes, whole_pixels):
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["image", "x1", "y1", "x2", "y2", "score", "class"])
        for image in images:
            rows = detect(session, family, cv2.imread(str(image)), mistakes, whole_pixels)
            writer.writerows([image.name, *row] for row in rows)
