import json

import numpy as np
import pytest
from PIL import Image

from detpost.errors import FormatError
from tests.formats.loading import load_results, load_truth

BOX = [20, 20, 60, 40]
LINE = "1 .2 .3 .2 .2\n"
CORNERS = "<bndbox><xmin>20</xmin><ymin>20</ymin><xmax>60</xmax><ymax>40</ymax></bndbox>"
VOC = f"""<annotation><filename>old.jpg</filename><size><width>200</width><height>100</height></size>
<object><part><name>head</name>{CORNERS.replace("20", "25")}</part>
<name>dog</name><difficult>1</difficult>{CORNERS}</object></annotation>"""
CVAT = '<annotations>\n<image name="a.jpg" width="200" height="100">\n{}</image></annotations>'


def made(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if text is None:
            Image.new("RGB", (200, 100)).save(root / name)
        else:
            (root / name).write_text(text if isinstance(text, str) else json.dumps(text), "utf-8")
    return root


def test_coco_as_tools_save_it(tmp_path):
    images = [{"id": "10", "file_name": "b.jpg"}, {"id": 0, "file_name": "a.jpg", "width": "200", "height": 100}]
    annotations = [
        {"id": 0, "image_id": "0", "category_id": "3", "bbox": [20, 20, 40, 20], "area": 7, "iscrowd": True},
        {"id": 0, "image_id": 10, "category_id": 3, "segmentation": [[20, 20, 60, 30, 30, 40]]},
        {"id": 1, "image_id": 5, "category_id": 3, "bbox": [1, 1, 1, 1]},
    ]
    document = {"info": {"year": ""}, "images": images, "annotations": annotations}
    truth = load_truth(made(tmp_path, {"annotations/x_val.json": document, "val/a.jpg": None}))
    a, b = truth.records
    assert (
        a.image_id,
        a.width,
        a.detections.annotations.areas[0],
        a.detections.annotations.crowd[0],
        b.detections.annotations.crowd[0],
    ) == ("0", 200, 7, True, False)
    assert a.detections.boxes.tolist() == b.detections.boxes.tolist() == [BOX]
    assert (a.detections.class_ids[0], truth.names, truth.source_root) == (3, {}, tmp_path / "val")
    assert all(words in " ".join(truth.notes) for words in ("polygon", "used before", "left out", "area"))


@pytest.mark.parametrize(
    ("entry", "files"),
    [
        ("data.yaml", {"data.yaml": "val: ../valid/images\nnames: [cat, dog]"}),
        (".", {"data.yaml": "path: /gone/set\nval: [valid/images]\nnames: {0: cat, 1: dog}"}),
        (
            "c/d.yml",
            {"c/d.yml": "path: ..\nval: v.txt\nnames: [cat, dog]", "v.txt": "./valid/images/a.jpg\nvalid/images/b.jpg"},
        ),
        (
            ".",
            {
                "o.data": "valid = data/v.txt\nnames = data/n",
                "n": "cat\ndog",
                "v.txt": "D:\\valid\\images\\a.jpg\ndata/valid/images/b.jpg",
            },
        ),
        ("valid/labels", {"classes.txt": "cat\ndog"}),
        ("valid/images", {"valid/images/../classes.txt": "cat\ndog"}),
        ("valid", {"valid/classes.txt": "cat\ndog"}),
    ],
)
def test_yolo_layouts(tmp_path, entry, files):
    made(tmp_path, {"valid/images/a.jpg": None, "valid/images/b.jpg": None, "valid/labels/a.txt": LINE})
    truth = load_truth(made(tmp_path, {"train/labels/c.txt": LINE, **files}) / entry)
    assert [(one.image, len(one.detections.boxes)) for one in truth.records] == [("a.jpg", 1), ("b.jpg", 0)]
    assert truth.records[0].detections.boxes[0] == pytest.approx(BOX)
    assert (truth.names[1], truth.fractions, truth.coverage.lists_empty) == ("dog", False, True)
    assert truth.source_root == tmp_path / "valid/images"


def test_yolo_without_images_and_with_keypoints(tmp_path):
    files = {"data.yaml": "val: images\nkpt_shape: [1, 3]", "labels/a.txt": "1 .2 .3 .2 .2 .2 .3 2"}
    truth = load_truth(made(tmp_path, files), names=["cat", "dog"])
    assert (truth.fractions, truth.coverage.lists_empty, truth.records[0].image, truth.names[1]) == (
        True,
        False,
        "a",
        "dog",
    )
    assert truth.records[0].detections.boxes[0] == pytest.approx([0.1, 0.2, 0.3, 0.4])


def test_voc(tmp_path):
    truth = load_truth(made(tmp_path, {"Annotations/a.xml": VOC, "JPEGImages/a.jpg": None}), names=["cat", "dog"])
    (one,) = truth.records
    assert (
        one.image,
        one.detections.boxes.tolist(),
        one.detections.annotations.difficult.tolist(),
        one.detections.class_ids[0],
    ) == ("a", [BOX], [True], 1)
    assert truth.source_root == tmp_path / "JPEGImages"


def test_cvat(tmp_path):
    shapes = '<box label="a" xtl="20" ytl="20" xbr="60" ybr="40"/><polygon label="b" points="20,20;60,30;30,40"/><tag/>'
    truth = load_truth(made(tmp_path, {"x.xml": CVAT.format(shapes)}))
    assert truth.records[0].detections.boxes.tolist() == [BOX, BOX]
    assert "<tag>" in truth.notes[0]


def test_labelme(tmp_path):
    points = {
        "rectangle": [[60, 20], [20, 40]],
        "polygon": [[20, 20], [60, 30], [30, 40]],
        "circle": [[9, 9], [12, 13]],
        "point": [[1, 1]],
    }
    shapes = [{"label": "dog", "shape_type": kind, "points": some} for kind, some in points.items()]
    truth = load_truth(
        made(tmp_path, {"a.json": {"imageData": "A" * 10**5, "imagePath": "..\\x\\a.png", "shapes": shapes}})
    )
    assert (truth.records[0].image, truth.records[0].detections.boxes.tolist()) == ("a.png", [BOX, BOX, [4, 4, 14, 14]])
    assert "point" in truth.notes[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CVAT.format('<ellipse rotation="30"/>'), "line 3: cx must be a finite number"),
        ("<annotations><track/><image/></annotations>", "<image> has no name"),
        ('<!DOCTYPE annotation [<!ENTITY a "aa"><!ENTITY b "&a;&a;">]><annotation>&b;</annotation>', "entities"),
        ('<!DOCTYPE annotation [<!ENTITY a SYSTEM "other.txt">]><annotation>&a;</annotation>', "entities"),
        ("<annotation>" + "<a>" * 99, "nested"),
        (VOC.replace(">60<", ">nan<"), "line 2: <xmax>"),
        (VOC[:-5], "line 3: this is not valid XML"),
        ('{"shapes": [{"label": "a", "points": [[1]]}]}', "not a LabelMe file"),
        ('{"annotations": [\n,', "line 2"),
        ('{"annotations": [], "x": ' + "[" * 10**5, "nested"),
    ],
    ids=range(10),
)
def test_refusals(tmp_path, text, message):
    with pytest.raises(FormatError, match=message):
        load_truth(made(tmp_path, {"a": text}) / "a")


@pytest.mark.parametrize(
    "line",
    [
        "0 .5 .5 .2 .4 .9 1",
        "0 .5 .5 .2 .4 7",
        "0 .5 .5 .2 .4" + " .45 .4 .98 .55 .6 .9" * 8 + " .5 .5 .1 .9 3",
    ],
)
def test_detections_with_other_columns_are_refused(tmp_path, line):
    with pytest.raises(FormatError, match=r"a\.txt, line 1"):
        load_results(made(tmp_path, {"a.txt": line}))


def test_a_lone_track_is_no_score(tmp_path):
    assert not load_results(made(tmp_path, {"a.txt": "0 .5 .5 .2 .4 1"})).coverage.has_scores


def test_coco_results_keep_their_order(tmp_path):
    entries = [{"image_id": x % 2, "category_id": 1, "bbox": [x, 0, 1, 1], "score": x / 9} for x in (2, 1, 6, 3, 4)]
    first = load_results(made(tmp_path, {"a": entries}) / "a").records[0]
    assert first.detections.boxes[:, 0].tolist() == [2, 6, 4]


@pytest.mark.parametrize(
    "name", ["coco_format_v2", "cvat_format", "labelme_format", "pascalvoc_format", "voc_from_cvat", "yolo_format"]
)
def test_real_formats_agree(corpus, name):
    def objects(truth):
        return sorted(
            (one.image, truth.names[class_id], np.round(box, 2).tolist())
            for one in truth.records
            for class_id, box in zip(one.detections.class_ids, one.detections.boxes, strict=True)
        )

    folder = corpus / "eval/formats-voc100"
    first = load_truth(folder / "coco_format_v1")
    assert len(objects(first)) == 273
    assert objects(load_truth(folder / name, images=first.path)) == objects(first)


def test_real_detections_with_the_score_second(corpus):
    folder = corpus / "eval/formats-voc100/dets"
    found = load_results(folder / "rel_xywh", images=folder / "coco_format/coco_dets.json").records[0].detections
    assert [*found.boxes[0], found.scores[0]] == pytest.approx([162, 96, 351, 341, 0.431418], abs=1e-3)
    with pytest.raises(FormatError, match="--box-format"):
        load_results(folder / "abs_xywh")
    in_pixels = load_results(folder / "abs_xywh", box_format="xywh").records[0].detections
    assert in_pixels.boxes == pytest.approx(found.boxes, abs=1e-3)
