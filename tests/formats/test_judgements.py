"""The readers' and the joiners' heuristics, each just on either side of its decision."""

import pytest

import detpost
from tests.formats.loading import load_results, load_truth
from tests.formats.test_other_tools import coco, cvat, records, studio
from tests.formats.test_truth import made


@pytest.mark.parametrize(
    ("leaving", "inside", "is_second"),
    [(3, 0, True), (3, 9, True), (2, 0, False), (3, 10, False)],
)
def test_the_score_is_taken_for_second_only_if_enough_boxes_leave_the_image(tmp_path, leaving, inside, is_second):
    lines = "0 .95 .4 .3 .2 .25\n" * leaving + "0 .5 .5 .4 .2 .25\n" * inside
    found = load_results(made(tmp_path, {"a.txt": lines})).records[0].detections
    assert found.scores[0] == (0.95 if is_second else 0.25)


@pytest.mark.parametrize(("size", "image_size"), [("200,100", (200, 100)), ("40,20", (0, 0)), ("41,21", (0, 0))])
def test_a_size_beside_corners_is_the_image_s_unless_it_is_the_box_s(tmp_path, size, image_size):
    table = f"image,x1,y1,x2,y2,width,height,score,class\na.jpg,20,20,60,40,{size},0.9,cat\n"
    (record,) = load_results(made(tmp_path, {"r": table}) / "r").records
    assert (record.width, record.height) == image_size


@pytest.mark.parametrize(
    ("image_id", "file_name", "first_id"), [("a", "a.jpg", 1), ("b", "a.jpg", 0), (139, "000139.jpg", 0)]
)
def test_categories_count_from_one_only_in_ultralytics_own_layout(tmp_path, image_id, file_name, first_id):
    entry = {"image_id": image_id, "file_name": file_name, "category_id": 1, "bbox": [1, 2, 3, 4], "score": 0.5}
    assert detpost.count(made(tmp_path, {"r": [entry]}) / "r") == {str(1 - first_id): 1}


@pytest.mark.parametrize(("score", "right"), [('<attribute name="score">0.9</attribute>', 60), ("", 90)])
def test_a_cvat_box_keeps_its_edges_away_from_its_polygon_only_if_a_model_made_it(tmp_path, score, right):
    box = f'<box label="cat" group_id="1" xtl="20" ytl="20" xbr="60" ybr="40">{score}</box>'
    polygon = '<polygon label="cat" group_id="1" points="70,20;90,20;90,40"/>'
    (image,) = load_truth(made(tmp_path, {"t": cvat(("", box + polygon))}) / "t").records
    assert image.detections.boxes.tolist() == [[20, 20, right, 40]]


@pytest.mark.parametrize(("starred", "label"), [(True, "cat"), (False, "dog")])
def test_label_studio_s_starred_annotation_counts_or_else_the_last(tmp_path, starred, label):
    def annotation(name):
        value = {"x": 10, "y": 20, "width": 20, "height": 20, "rectanglelabels": [name]}
        return studio({"value": value})["annotations"][0]

    task = studio(annotations=[annotation("cat") | {"ground_truth": starred}, annotation("dog")])
    assert load_truth(made(tmp_path, {"t": [task]}) / "t").records[0].detections.labels == [label]


@pytest.mark.parametrize("first_category", [0, 1])
def test_two_coco_files_share_their_ids_unless_one_has_boxes_of_0(tmp_path, first_category):
    shifted = coco({1: "0", 2: "1"}) | {"info": {"category_id_offset": 1}}
    entries = coco({first_category: "", first_category + 1: ""})["annotations"]
    made(tmp_path, {"t": shifted, "r": [entry | {"score": 0.9} for entry in entries]})
    assert detpost.evaluate(tmp_path / "r", tmp_path / "t").coco["AP"] == pytest.approx(1)


@pytest.mark.parametrize("encoding", ["utf-8", "gbk"])
def test_a_path_in_a_local_code_page_does_not_cost_a_voc_file(tmp_path, encoding):
    box = "<bndbox><xmin>1</xmin><ymin>2</ymin><xmax>3</xmax><ymax>4</ymax></bndbox>"
    text = f"<annotation><path>D:/图片/a.jpg</path><object><name>cat</name>{box}</object></annotation>"
    (tmp_path / "a.xml").write_bytes(text.encode(encoding))
    assert detpost.count(tmp_path / "a.xml") == {"cat": 1}


def test_python_s_nan_and_a_name_that_is_not_utf_8_are_read(tmp_path):
    document = coco({1: "cat", 2: "dog"})
    document["images"][0]["file_name"] = "\udcff.jpg"
    document["annotations"][0]["area"] = float("nan")
    (image,) = load_truth(made(tmp_path, {"t": document}) / "t").records
    assert (image.image, image.detections.labels) == ("\udcff.jpg", ["cat", "dog"])


def test_a_class_of_a_run_is_one_however_its_accents_are_stored(tmp_path):
    text = records(["café", "dog"]) + records(["cafe\u0301", "dog"], ["b.jpg"])
    assert load_results(made(tmp_path, {"r": text}) / "r").names == {0: "café", 1: "dog"}


def test_ground_truth_beside_a_file_of_results_is_not_taken_for_them(tmp_path):
    made(tmp_path, {"truth.json": coco({1: "cat", 2: "dog"}), "a.json": [{"box": [1, 2, 3, 4], "score": 0.5}]})
    with pytest.raises(detpost.DetpostError, match="name the file itself"):
        load_results(tmp_path)
