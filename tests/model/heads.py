"""The outputs of each family of detector for one planted scene, encoded as the family's own code does it."""

from dataclasses import dataclass

import numpy as np

# Left, top, right and bottom as fractions of the input.
BOXES = np.array([[0.125, 0.3125, 0.375, 0.625], [0.5625, 0.28125, 0.875, 0.6875]])
SCORES = np.array([0.9, 0.6])
FACE_PRIORS = {8: (10, 16, 24), 16: (32, 48), 32: (64, 96), 64: (128, 192, 256)}


@dataclass(frozen=True)
class Scene:
    classes: int = 80
    size: tuple[int, int] = (640, 640)
    noise: bool = True  # faint candidates in the other rows, or bare zeros
    rows: int | None = None  # in place of the family's usual number
    padding: int = 0  # of a list that is not full

    @property
    def ids(self):
        return np.array([self.classes // 2, self.classes - 1])

    @property
    def scale(self):
        return np.array(self.size * 2)

    def grid(self, strides=(8, 16, 32)):
        """Column, row and stride of every cell."""
        shapes = [(-(-self.size[1] // s), -(-self.size[0] // s), s) for s in strides]
        return np.concatenate([np.c_[np.indices((h, w))[::-1].reshape(2, -1).T, [s] * (h * w)] for h, w, s in shapes])

    def faint(self, shape, most=0.02):
        return np.random.default_rng(1).random(shape, np.float32) ** 4 * most * self.noise

    def dense(self, rows, at=(3, 7), code=lambda boxes: boxes):
        """Boxes as fractions, passed through `code`, and class scores."""
        random = np.random.default_rng(0)
        centres, halves = random.uniform(0.05, 0.95, (rows, 2)), random.uniform(0.01, 0.1, (rows, 2))
        boxes, scores = np.c_[centres - halves, centres + halves] * self.noise, self.faint((rows, self.classes))
        scores[list(at)] /= self.classes
        boxes[list(at)], scores[list(at), self.ids] = BOXES, SCORES
        return code(boxes), scores

    def per_cell(self, times=1):
        return self.dense(self.rows or times * len(self.grid()))

    def listed(self, rows=300):
        """Boxes as fractions, scores and class ids, best first."""
        boxes, scores = self.dense(max(self.rows or rows, 2), at=(0, 1))
        return boxes, scores.max(axis=1), scores.argmax(axis=1)

    def padded(self, rows=300, units=None):
        boxes, scores, ids = self.listed(rows)
        parts = boxes * (self.scale if units is None else units), scores, ids
        for part in parts if not self.noise else ():
            part[2:] = self.padding
        return parts

    def nearest(self, cells):
        """For each planted box, the row of a cell of stride 32 that lies at its centre."""
        away = np.abs((cells[:, None, :2] + 0.5) * cells[:, None, 2:] - centred(BOXES * self.scale)[:, :2]).sum(axis=2)
        return list((away + 1e6 * (cells[:, 2:] != 32)).argmin(axis=0))


def centred(boxes):
    return np.c_[(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]]


def logit(scores):
    scores = np.clip(scores, 1e-6, 1 - 1e-6)
    return np.log(scores / (1 - scores))


def one(*columns):
    return np.column_stack(columns).astype(np.float32)[None]


def yolov8(s, extra=0):
    boxes, scores = s.per_cell()
    rest = np.random.default_rng(2).normal(0, 1, (len(boxes), extra)) * s.noise
    return [one(centred(boxes * s.scale), scores, rest).transpose(0, 2, 1)]


def _with_objectness(s, boxes, scores):
    planted = scores.max(axis=1) > 0.5
    objectness = np.where(planted, 0.95, s.faint(len(boxes)))
    # Where there is no object, the class scores are untrained and may be anything.
    return [one(boxes, objectness, np.where(planted[:, None], scores / 0.95, scores * 30))]


def yolov5(s, times=3):
    boxes, scores = s.per_cell(times)
    return _with_objectness(s, centred(boxes * s.scale), scores)


def yolov6(s):
    boxes, scores = s.per_cell()
    return [one(centred(boxes * s.scale), np.ones(len(boxes)), scores)]


def yolox(s):
    cells = s.grid()
    at, planted = s.nearest(cells), centred(BOXES * s.scale)
    raw = np.random.default_rng(3).normal([0.5, 0.5, 1, 1], 0.6, (len(cells), 4)) * s.noise
    raw[at] = np.c_[planted[:, :2] / 32 - cells[at, :2], np.log(planted[:, 2:] / 32)]
    return _with_objectness(s, raw, s.dense(len(cells), at)[1])


def pair(s, times=1, fraction=False):
    boxes, scores = s.per_cell(times)
    return [one(boxes * (1 if fraction else s.scale)), one(scores)]


def darknet(s):
    boxes, scores = pair(s, 3, fraction=True)
    return [boxes[:, :, None], scores]


def table(s, order="bsc", rows=300, units=None, extra=0):
    """Columns by letter: boxes, score, class and image number."""
    boxes, scores, ids = s.padded(rows, units)
    parts = {"b": boxes, "s": scores, "c": ids, "i": np.zeros(len(ids))}
    rest = np.random.default_rng(2).normal(0, 1, (len(ids), extra))
    return [one(*(parts[letter] for letter in order), rest)]


def flat(s, order, units=None):
    return [table(s, order, 20 if s.noise else 2, units)[0][0]]


def apart(s, order, rows=100, units=None, ids="int64", y_first=False):
    """One output a letter: number of rows, boxes, scores and classes."""
    boxes, scores, classes = s.padded(rows, units)
    parts = {
        "n": np.array([[len(scores) if s.noise else 2]], ids),
        "b": one(boxes[:, [1, 0, 3, 2]] if y_first else boxes),
        "s": one(scores)[..., 0],
        "c": classes.astype(ids)[None],
    }
    return [parts[letter] for letter in order]


def tensorflow(s):
    *rest, count = apart(s, "bcsn", 10, units=1, ids="float32", y_first=True)
    return [*rest, count[0]]


def ultralytics_rtdetr(s):
    boxes, scores, ids = s.listed()
    return [one(centred(boxes), scores, ids)]


def queries(s, softmax=False):
    boxes, scores = s.dense(s.rows or (100 if softmax else 300), code=centred)
    if softmax:
        return [one(np.log(np.c_[scores, 1 - scores.sum(axis=1)].clip(1e-9)) + 4), one(boxes)]
    return [one(logit(scores)), one(boxes)]


def ssd(s, rows=3000):
    boxes, scores = s.dense(s.rows or rows)
    return [one(1 - scores.sum(axis=1), scores), one(boxes)]


def face_priors(s):
    priors = []
    for stride, sizes in FACE_PRIORS.items():
        cells = s.grid([stride])[:, :2]
        priors += [[*((cell + 0.5) / (cells[-1] + 1)), *np.divide(size, s.size)] for cell in cells for size in sizes]
    return np.array(priors)


def ultraface_raw(s):
    priors, planted = face_priors(s), centred(BOXES)
    at = [np.abs(priors - box).sum(axis=1).argmin() for box in planted]
    raw = np.random.default_rng(3).normal(0, 1, priors.shape) * s.noise
    near = priors[at]
    raw[at] = np.c_[(planted[:, :2] - near[:, :2]) / near[:, 2:] / 0.1, np.log(planted[:, 2:] / near[:, 2:]) / 0.2]
    scores = s.dense(len(priors), at)[1]
    return [one(1 - scores.sum(axis=1), scores), one(raw)]


def distributions(s, strides, bins, centre=0.5, shift=0.0):
    """Scores, logits of each edge's distance, and cells."""
    cells = s.grid(strides)
    at = s.nearest(cells)
    logits = np.random.default_rng(3).normal(0, 2, (len(cells), 4, bins)) * s.noise
    centres, boxes = (cells[at, :2] + centre) * cells[at, 2:] + shift, BOXES * s.scale
    distances = np.c_[centres - boxes[:, :2], boxes[:, 2:] - centres] / cells[at, 2:]
    assert distances.min() >= 0 and distances.max() <= bins - 1
    logits[at] = np.log((1 - np.abs(np.arange(bins) - distances[..., None])).clip(1e-8)) + 8
    return s.dense(len(cells), at)[1], logits.reshape(len(cells), -1), cells


def nanodet_plus(s):
    return [one(*distributions(s, (8, 16, 32, 64), 8, centre=0)[:2])]


def levels(s, strides, shift=0.0):
    scores, logits, cells = distributions(s, strides, 8, shift=shift)
    return [one(part[cells[:, 2] == stride]) for part in (scores, logits) for stride in strides]


def yolov8_levels(s, outputs):
    scores, logits, cells = distributions(s, (8, 16, 32), 16)
    parts = {
        3: [np.c_[logits, logit(scores)]],
        6: [logits, logit(scores)],
        9: [logits, scores, scores.sum(axis=1).clip(0, 1)],
    }[outputs]
    return [
        one(part[cells[:, 2] == stride]).transpose(0, 2, 1).reshape(1, -1, s.size[1] // stride, s.size[0] // stride)
        for stride in (8, 16, 32)
        for part in parts
    ]
