"""What each fact of a hypothesis means in a script."""

from typing import NamedTuple

from detpost.explain.hypotheses import Hypothesis, input_flags
from detpost.model.card import Input

_LETTERBOXES = {"letterbox": "letterbox", "rectangular": "rectangular letterbox"}


class Mistake(NamedTuple):
    kind: str
    what: str  # completes "B ..."
    bug: str


def mistake(name: str, found: Hypothesis, right: Hypothesis) -> Mistake:
    b, a = found.input, right.input
    match name:
        case "color":
            bug = "cv2.imread gives BGR and Pillow RGB; see cv2.cvtColor(image, cv2.COLOR_BGR2RGB), or swapRB="
            return Mistake("color", f"feeds {b.color.upper()} where A feeds {a.color.upper()}", bug)
        case "values":
            same_shift = (b.mean, b.std) == (a.mean, a.std)
            bug = "image / 255 is missing or one too many" if same_shift else "(image - mean) / std has other numbers"
            return Mistake("range", f"feeds {_values(b)} where A feeds {_values(a)}", bug)
        case "resize":
            stretched = "stretch" in (a.resize, b.resize)
            bug = (
                "cv2.resize(image, (width, height)) alone stretches; a letterbox keeps the shape and pads"
                if stretched
                else "the margins of cv2.copyMakeBorder, or canvas[:h, :w] = image, which pads at the right and bottom"
            )
            return Mistake("resize", f"uses {_resizing(b)} where A uses {_resizing(a)}", bug)
        case "size":
            return Mistake("resize", f"runs at {b.size} where A runs at {a.size}", "the size given to the resize")
        case "interpolation":
            bug = "interpolation= of cv2.resize; Pillow's resize is cubic by default, and always antialiases"
            return Mistake("resize", f"interpolates by {b.interpolation} where A does by {a.interpolation}", bug)
        case "pad":
            bug = "np.zeros for the canvas, or value= of cv2.copyMakeBorder"
            return Mistake("resize", f"pads with {b.pad} where A pads with {a.pad}", bug)
        case "agnostic":
            what = "lets boxes of different classes suppress each other" if found.fact(name) else "runs NMS by class"
            return Mistake("nms", what, "cv2.dnn.NMSBoxes ignores classes; NMSBoxesBatched takes them")
        case "iou" if found.fact(name) == 1:
            return Mistake("missing-nms", "runs no NMS", "the NMS call is missing, or its result is not used")
        case "iou":
            what = f"suppresses above an IoU of {found.fact(name):g}" + f", not {right.fact(name):g}" * right.nms
            return Mistake("nms", what, "the threshold given to NMS; cv2.dnn.NMSBoxes takes the score's first")
        case "nms":
            return Mistake("nms", "runs NMS on a model that needs none", "an NMS call kept from another model")
        case "nms_boxes":
            given = "centres and sizes" if found.nms_boxes == "centres" else "corners"
            bug = "cv2.dnn.NMSBoxes(boxes, ...) takes [left, top, width, height]"
            return Mistake("nms", f"hands {given} to an NMS that wants x, y, width, height", bug)
        case "multi_label":
            what = "lets every class of a box compete" if found.fact(name) else "takes only a box's best class"
            return Mistake("nms", what, "np.nonzero(scores > conf) against scores.argmax(axis=1)")
        case "max_det":
            what = f"keeps up to {found.fact(name):,} boxes an image, not {right.fact(name):,}"
            return Mistake("nms", what, "a slice such as keep[:100], or top_k=")
        case _:
            what = f"takes the {'class score' if found.scoring == 'class' else 'objectness'} alone for the score"
            return Mistake("score-scale", what, "the score is row[4] * row[5:].max()")


def _resizing(spec: Input) -> str:
    if spec.resize in _LETTERBOXES:
        return f"a {'centred' if spec.place == 'center' else 'top-left'} {_LETTERBOXES[spec.resize]}"
    return "a stretch" if spec.resize == "stretch" else "the shortest edge"


def _values(spec: Input) -> str:
    _, divide, _, mean, _, std = input_flags(spec, ("divide", "mean", "std"))
    text = "pixel" if divide == "1" else f"pixel / {divide}"
    text = text if mean == "0" else f"{text} - {_listed(mean)}"
    return text if std == "1" else f"({text}) / {_listed(std)}"


def _listed(numbers: str) -> str:
    return f"[{numbers}]" if "," in numbers else numbers
