"""What a script means by the names of its columns or keys."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

# By role, the most telling spelling first.
_SPELLINGS = {
    "image": "imagepath imgpath filepath path imagefile imgfile imagefilename filename imagename imgname file fname "
    "image img photo image source video imageid imgid",
    "frame": "frame frameid frameidx frameindex framenumber frameno framenum",
    "score": "score confidence conf prob probability confidencescore confscore detectionscore detconf scores "
    "confidences confs",
    "id": "classid clsid categoryid labelid classidx clsidx classindex labelindex labelidx catid cid classids",
    "class": "class cls klass category label classes labels predclass predictedclass",
    "name": "classname clsname labelname categoryname classlabel name objectname tagname object classnames names",
    "image width": "imagewidth imgwidth imagew imgw",
    "image height": "imageheight imgheight imageh imgh",
    "status": "status",
    "success": "success succeeded ok",
    "error": "error",
    "left": "x1 xmin left minx xtl tlx xleft leftx startx xstart topleftx originx",
    "top": "y1 ymin top miny ytl tly ytop topy starty ystart toplefty originy",
    "right": "x2 xmax right maxx xbr brx xright rightx endx xend bottomrightx xplusw",
    "bottom": "y2 ymax bottom maxy ybr bry ybottom bottomy endy yend bottomrighty yplush",
    "cx": "cx xc xcenter centerx xcentre centrex",
    "cy": "cy yc ycenter centery ycentre centrey",
    "width": "w width bw",
    "height": "h height bh",
    **{name: name for name in ("x", "y", "x0", "y0", "x3", "y3", "x4", "y4")},
    "xyxy": "xyxy xyxyn ltrb x1y1x2y2",
    "cxcywh": "cxcywh",
    "ltwh": "ltwh tlwh",
    "box": "box boxes",
    "xywh": "xywh",
    "bbox": "bbox bboxes boundingbox bndbox bounding bounds rect rectangle coords coordinates",
}
_ROLES = {word: (role, rank) for role, words in _SPELLINGS.items() for rank, word in enumerate(words.split())}
_AFFIXES = re.compile("^(?:bounding|bnd|b)?box(?=.)|(?:px|pixels?|norm|pct|percent)$")
# The forms that a name leaves open are "box" (corners by habit), "xywh" (corner or centre) and "bbox" (anything).
_BOXES = (
    ("xyxy", ("x0", "y0", "left", "top")),
    ("quad", ("left", "top", "right", "bottom", "x3", "y3", "x4", "y4")),
    ("xyxy", ("left", "top", "right", "bottom")),
    ("xyxy", ("x", "y", "right", "bottom")),
    ("ltwh", ("left", "top", "width", "height")),
    ("ltwh", ("x0", "y0", "width", "height")),
    ("cxcywh", ("cx", "cy", "width", "height")),
    *((form, (form,)) for form in ("xyxy", "cxcywh", "ltwh")),
    ("xywh", ("x", "y", "width", "height")),
    *((form, (form,)) for form in ("box", "xywh", "bbox")),
)
PACKED = ("xyxy", "cxcywh", "ltwh", "box", "xywh", "bbox")  # the roles whose one value holds all four numbers


@dataclass(frozen=True)
class Fields:
    """Names as the file spells them."""

    roles: dict[str, list[str]]
    form: str | None  # of the box; None if there is none
    box: tuple[str, ...]  # a name for each number, or one for all four
    unknown: tuple[str, ...]

    def name(self, role: str) -> str | None:
        return self.roles[role][0] if role in self.roles else None

    def value(self, row: Mapping[str, Any], role: str) -> Any:
        return row[self.roles[role][0]] if role in self.roles else None


def role_of(name: str) -> str | None:
    return _looked_up(name)[0]


@lru_cache(1024)
def _looked_up(name: str) -> tuple[str | None, int]:
    word = re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold())
    return _ROLES.get(word) or _ROLES.get(_AFFIXES.sub("", word)) or (None, 0)


def fields_of(names: Iterable[str]) -> Fields:
    return _fields_of(tuple(names))


@lru_cache(64)
def _fields_of(names: tuple[str, ...]) -> Fields:
    roles: dict[str, list[str]] = {}
    for name in sorted(names, key=lambda name: _looked_up(name)[1]):
        role = role_of(name)
        if role:
            roles.setdefault(role, []).append(name)
    form, parts = next(((form, parts) for form, parts in _BOXES if roles.keys() >= {*parts}), (None, ()))
    unknown = tuple(name for name in names if name.strip() and not role_of(name))
    return Fields(roles, form, tuple(roles[part][0] for part in parts), unknown)
