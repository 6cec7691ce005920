"""What hand-written scripts save. Every form holds the same three boxes."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import detpost
from detpost.errors import FormatError, UsageError
from tests import graphs
from tests.formats.loading import load_results
from tests.formats.test_truth import made

NAMES = ["cat", "traffic light"]
ROWS = [("a.jpg", [0, 20, 60, 40], 0.9, 0), ("a.jpg", [100, 50, 180, 90], 0.45, 1), ("b.jpg", [50, 5, 70, 25], 0.3, 0)]
IMAGES = dict.fromkeys(["photos/a.jpg", "photos/b.jpg", "photos/none.jpg"])


def values():
    for index, (image, (left, top, right, bottom), score, class_id) in enumerate(ROWS):
        yield {
            "i": index,
            "image": image,
            "stem": image[0],
            "id": class_id,
            "name": NAMES[class_id],
            "l": left,
            "t": top,
            "r": right,
            "b": bottom,
            "w": right - left,
            "h": bottom - top,
            "cx": (left + right) / 2,
            "cy": (top + bottom) / 2,
            "box": [left, top, right, bottom],
            "s": score,
            "pct": round(100 * score),
            "comma": str(score).replace(".", ","),
            "fractions": [left / 200, top / 100, right / 200, bottom / 100],
        }


def table(header, line):
    return header + "\n" + "".join(line.format(**row) + "\n" for row in values())


def keyed(entry):
    return {image: [entry(row) for row in values() if row["image"] == image] for image in ("a.jpg", "b.jpg")}


def texts(line):
    return {f"r/{image[0]}.txt": "\n".join(lines) for image, lines in keyed(lambda row: line.format(**row)).items()}


def plain(row):
    return {"box": row["box"], "score": row["s"], "class": row["name"]}


def ultralytics(row, box="box"):
    corners = dict(zip(("x1", "y1", "x2", "y2"), row[box], strict=True))
    return {"name": row["name"], "class": row["id"], "confidence": row["s"], "box": corners}


USUAL = table("image,x1,y1,x2,y2,score,class", "{image},{l},{t},{r},{b},{s},{name}")
FORMS = {
    "usual": USUAL,
    "appended with its header, under a title": "Results\n\n" + USUAL.replace("b.jpg", USUAL.split()[0] + "\nb.jpg"),
    "pandas": table(
        ",xmin,ymin,xmax,ymax,confidence,class,name,path", "{i},{l},{t},{r},{b},{s},{id}.0,{name},/d/{image}"
    ),
    "pandas' concat, with images as the index": table(
        ",,xmin,ymin,xmax,ymax,confidence,class", "{image},{i},{l},{t},{r},{b},{s},{id}"
    ),
    "images under any name": table("bild,x1,y1,x2,y2,score,class", "{image},{l},{t},{r},{b},{s},{id}"),
    "pandas' split JSON": {
        "columns": ["image", "cx", "cy", "w", "h", "score", "class"],
        "data": [[row[key] for key in ("image", "cx", "cy", "w", "h", "s", "id")] for row in values()],
    },
    "Excel": table(
        "Datei;File Name;Label;Conf;Left;Top;Right;Bottom", r"x;C:\d\{image};{name};{comma};{l},0;{t};{r};{b}"
    ),
    "tabs and ids": table("img\tcls\tprob\tx0\ty0\tx1\ty1", "{stem}\t{id}\t{s}\t{l}\t{t}\t{r}\t{b}"),
    "spaces": table("# file class_id score x1 y1 x2 y2", "{image}  {id} {s} {l} {t} {r} {b}"),
    "y first": table("name, ymin, xmin, ymax, xmax, score, label", "{image}, {t}, {l}, {b}, {r}, {pct}%, {name}"),
    "percentages": table("image,x,y,w,h,confidence (%),class", "{image},{l},{t},{w},{h},{pct},{id}"),
    "centres": table("image,x_center,y_center,width,height,conf,class", "{image},{cx},{cy},{w},{h},{s},{id}"),
    "the box's size": table("image,x1,y1,x2,y2,width,height,score,class", "{image},{l},{t},{r},{b},{w},{h},{s},{id}"),
    "printed tensors": table("image,box,score,class", '{image},"tensor({box})",np.float32({s}),tensor({id}.)'),
    "percent of the image": "image,left %,top %,right %,bottom %,score,class,error\n"
    "a.jpg,0,20,30,40,.9,0,1.5\na.jpg,50,50,90,90,.45,1,2\nb.jpg,25,5,35,25,.3,0,0\n",
    "fractions": table("image,xyxy,score,class", '{image},"{fractions}",{s},{id}'),
    "Ultralytics' CSV": table(
        "image,name,class,confidence,box",
        """{image},{name},{id},{s},"{{'x1': {l}, 'y1': {t}, 'x2': {r}, 'y2': {b}}}\"""",
    ),
    "keyed": keyed(plain),
    "keyed, with notes": {"model": "m.onnx"}
    | keyed(lambda row: {"xyxy": row["box"], "conf": row["s"], "cls": row["id"]}),
    "keyed arrays": keyed(lambda row: [*row["box"], row["s"], float(row["id"])]),
    "keyed to_json() text": {image: json.dumps(found) for image, found in keyed(ultralytics).items()},
    "rows": [plain(row) | {"image": row["image"]} for row in values()],
    "rows under any key": {"found": [plain(row) | {"image": row["image"]} for row in values()], "seconds": 3},
    "rows by index": {row["i"]: plain(row) | {"image": row["image"]} for row in values()},
    "rows as lines": "".join(json.dumps({"image": row["image"]} | plain(row)) + "\n" for row in values()),
    "images": {"results": [{"file": image, "detections": found} for image, found in keyed(plain).items()]},
    "images as lines": "\n".join(
        json.dumps({"image": image, "width": 200, "height": 100, "detections": found})
        for image, found in keyed(plain).items()
    ),
    "parallel lists": {
        image: {key: [row[own] for row in found] for key, own in (("boxes", "box"), ("scores", "s"), ("labels", "id"))}
        for image, found in keyed(dict).items()
    },
    "pandas' JSON": {
        key: {str(row["i"]): row[own] for row in values()}
        for key, own in zip(USUAL.split()[0].split(","), ["image", *"ltrbs", "name"], strict=True)
    },
}
FILES = {name: {"r": content} for name, content in FORMS.items()} | {
    "to_json() files": {f"r/{image}.json": found for image, found in keyed(ultralytics).items()},
    "normalised": {
        f"r/{image[0]}.json": found for image, found in keyed(lambda r: ultralytics(r, "fractions")).items()
    },
    "text": texts("{name} {s} {l} {t} {r} {b}"),
    "text with ids": texts("{id} {s} {l} {t} {r} {b}"),
    "text, score last": texts("{id} {l} {t} {r} {b} {s}"),
    "text, box first": texts("{l},{t},{r},{b},{s},{id}"),
    "text, id before score": texts("{l} {t} {r} {b} {id} {s}"),
    "name before score": {"r": keyed(lambda row: [*row["box"], row["name"], row["s"]])},
    "id before score": {"r": keyed(lambda row: [*row["box"], row["id"], row["s"]])},
    "id first": {"r": keyed(lambda row: [row["id"], *row["box"], row["s"]])},
    "box in brackets": {"r": keyed(lambda row: [row["id"], row["s"], row["box"]])},
    "box as two points": {"r": keyed(lambda row: [[row["box"][:2], row["box"][2:]], row["s"], row["name"]])},
    "batch index first": {"r": keyed(lambda row: [0, *row["box"], row["id"], row["s"]])},
    "rows with their image": {"r": [[row["image"], row["name"], row["s"], *row["box"]] for row in values()]},
    "no header": {"r": USUAL.partition("\n")[2]},
    "no header, id and score first": {"r": table("", "{image};{id};{s};{l};{t};{r};{b}").lstrip()},
    "printed": {"r": table("", "{image}: {name} ({s}) {box}").lstrip()},
}


def assert_right(results):
    found = [
        (record.image, box, score, label)
        for record in results.records
        for box, score, label in zip(
            record.detections.boxes.round(6).tolist(), record.detections.scores, record.detections.labels, strict=True
        )
    ]
    assert found == [(image, box, pytest.approx(score), NAMES[class_id]) for image, box, score, class_id in ROWS]
    assert {(record.width, record.height) for record in results.records} == {(200, 100)}


@pytest.mark.parametrize("form", FILES)
def test_forms(tmp_path, form):
    made(tmp_path, IMAGES | FILES[form])
    assert_right(load_results(tmp_path / "r", images=tmp_path / "photos", names=NAMES))


@pytest.mark.parametrize(
    ("box_format", "files"),
    [
        ("xyxy", {"r": keyed(lambda row: {"bbox": row["box"], "score": row["s"], "class": row["id"]})}),
        ("xywh", {"r": table("image,bbox,score,class", "{image},{l} {t} {w} {h},{s},{id}")}),
        ("xywh", {"r": keyed(lambda row: plain(row) | {"box": [row[key] for key in "ltwh"]})}),
        ("cxcywh", texts("{id} {s} {cx} {cy} {w} {h}")),
    ],
)
def test_an_open_box_format_is_asked_for(tmp_path, box_format, files):
    made(tmp_path, IMAGES | files)
    with pytest.raises(FormatError, match="--box-format"):
        load_results(tmp_path / "r")
    assert_right(load_results(tmp_path / "r", images=tmp_path / "photos", names=NAMES, box_format=box_format))


def test_named_corners_are_not_overruled(tmp_path):
    made(tmp_path, IMAGES | {"r": USUAL})
    assert_right(load_results(tmp_path / "r", images=tmp_path / "photos", box_format="xywh"))
    with pytest.raises(UsageError, match="xyxy"):
        load_results(tmp_path / "r", box_format="corners")


def test_x_and_y_may_be_centres(tmp_path, caplog):
    made(tmp_path, IMAGES | {"r": table("image,x,y,w,h,score,class", "{image},{cx},{cy},{w},{h},{s},{name}")})
    load_results(tmp_path / "r")
    assert "for centres, pass --box-format" in caplog.text
    assert_right(load_results(tmp_path / "r", images=tmp_path / "photos", box_format="cxcywh"))
    made(tmp_path, {"r": "image,x,y,w,h\na.jpg,20,50,40,30\nb.jpg,90,15,40,30\n"})
    with pytest.raises(FormatError, match="look like centres"):
        load_results(tmp_path / "r")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (USUAL + "Total,150,75,310,155,1.65,1\n", "line 5: 'Total' is no file name"),
        ("// mine\n" + json.dumps(FORMS["pandas' split JSON"]), "no known format|no header"),
        (USUAL + "c.jpg,1,2,3\n", "line 5: expected the header's 7 columns"),
        (USUAL + "c,d.jpg,1,2,3,4,.5,cat\n", "line 5: expected the header's 7 columns"),
        (USUAL + "c.jpg,1,2,nan,4,.5,cat\n", "line 5: x2 must be a finite number"),
        (USUAL + "c.jpg,1,2,3,4,,cat\n", "line 5: the score"),
        (USUAL + "c.jpg,1,2,3,4,.5,\n", "line 5: this box has no class"),
        (USUAL + ",1,2,3,4,.5,cat\n", "line 5: this row names no image"),
        (USUAL + 'c.jpg,1,2,"1,234",4,.5,cat\n', "line 5: x2"),
        (FORMS["Excel"].replace("180", "1.180"), "line 3: Right is 1.180"),
        ("10,20,30,40,0.5,cat\n", "no header"),
        ("a.jpg,10,20,30,40,0.5,1\na.jpg,11,20,30,40,0.6,1\nb.jpg,10,20,30,40,N/A,1\n", "line 3: the score"),
        ("a.jpg,10,20,30,40,0.5,cat\nb.jpg,10,20,30,0.5,cat\n", "line 2: expected 6 values"),
        ("a.jpg,10,20,30,40,0.5,cat\nTotal,10,20,30,40,0.5,1\n", "line 2: this row names no image"),
        ({"a.jpg": [[10.5, 20.5, 30.5, 40.5, 50.5, 60.5]]}, "cannot tell the box"),
        (table("image,x1,y1,x2,y2,score,class", "{image},{l},{t},{r},{b},{id},{s}"), "order of the columns"),
        (table("image,x1,y1,x2,y2,score,conf", "{image},{l},{t},{r},{b},{s},{s}"), "could be the score"),
        (table("image,x1,y1,x2,y2,x1", "{image},{l},{t},{r},{b},{s}"), "two columns"),
        (table("image,x1,y1,x2,y2,class,name", "{image},{l},{t},{r},{b},0,{name}"), "class 0 is called both"),
        ({"a.jpg": [{"box": [1, 2, 3], "score": 0.5}]}, r"a\.jpg, entry 1: expected a box of four"),
        ({"a.jpg": [{"where": [1, 2, 3, 4], "score": 0.5}]}, "found the keys where, score"),
        ({"a.jpg": {"dog": [[1, 2, 3, 4]]}}, "found the keys dog"),
        ({"a.jpg": [{"box": [1, 2, 3, 4], "score": 0.5}, {"box": [1, 2, 3, 4]}]}, "entry 2: this box has other"),
        ({"a.jpg": {"boxes": [[1, 2, 3, 4]], "scores": [0.5, 0.4]}}, "differ in length"),
        (list(keyed(plain).values()), "name no images"),
        ([{"box": [1, 2, 3, 4], "image": "a.jpg"}, {"box": [1, 2, 3, 4]}], 'entry 2: this box has no "image"'),
        ('{"a.jpg": [\n{"box": [1, 2', "line 2: this is not valid JSON"),
    ],
)
def test_refusals(tmp_path, content, message):
    with pytest.raises(FormatError, match=message):
        load_results(made(tmp_path, {"r": content}) / "r")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (USUAL.replace("score", "certainty"), 'no "score" (not read: certainty)'),
        (USUAL.replace("class", "kind"), 'no "class" (not read: kind)'),
        (USUAL * 2, "repeats 3 rows"),
        (USUAL.replace("0.9", "3.5"), "logits"),
        (FORMS["percentages"], "taken for percentages"),
        (USUAL + "c.jpg,250,2,200,4,.5,cat\n", "1 box with a negative size"),
    ],
)
def test_doubts_are_told(tmp_path, caplog, content, words):
    load_results(made(tmp_path, {"r": content}) / "r")
    assert words in caplog.text


@pytest.mark.parametrize(
    "row", ["none.jpg", "none.jpg,,,,,,", "none.jpg,NaN,NaN,NaN,NaN,NaN,None", "none.jpg,0,0,0,0,0,-1"]
)
def test_a_table_that_lists_one_empty_image_lists_all(tmp_path, row):
    made(tmp_path, {"r": f"{USUAL}{row}\n", "bare": USUAL})
    results = load_results(tmp_path / "r")
    assert [(one.image, len(one.detections)) for one in results.records][-1] == ("none.jpg", 0)
    assert results.coverage.lists_empty and not load_results(tmp_path / "bare").coverage.lists_empty
    assert detpost.compare(tmp_path / "r", tmp_path / "bare").same


def test_an_image_s_own_table_may_be_only_a_header(tmp_path):
    header = "xmin,ymin,xmax,ymax,confidence,class\n"
    made(tmp_path, {"a.csv": header + "1,2,30,40,0.5,0\n", "none.csv": header})
    assert [(one.image, len(one.detections)) for one in load_results(tmp_path).records] == [("a", 1), ("none", 0)]


def test_frames_and_sizes(tmp_path):
    made(
        tmp_path, {"r": "video,frame,width,height,x1,y1,x2,y2\nv.mp4,3,200,100,.1,.2,.3,.4\nv.mp4,4,200,100,0,0,1,1\n"}
    )
    first, second = load_results(tmp_path / "r").records
    assert (first.title, first.width, second.title) == ("v.mp4#3", 200, "v.mp4#4")
    assert first.detections.boxes[0] == pytest.approx([20, 20, 60, 40])


def test_a_folder_of_whole_results_is_not_merged(tmp_path):
    with pytest.raises(FormatError, match=r"both have a\.jpg"):
        load_results(made(tmp_path, {"fp32.csv": USUAL, "int8.csv": USUAL}))


def test_export_and_draw(cli, tmp_path):
    made(tmp_path, IMAGES | {"r.csv": FORMS["pandas"], "names.csv": USUAL})
    assert "--images" in cli("export", "r.csv", "--to", "voc", "-o", "voc").err
    assert "--images" in cli("draw", "r.csv").err
    assert cli("export", "r.csv", "--to", "yolo", "-o", "set", "--images", "photos", "--conf", 0.5).status == 0
    assert Path("set/labels/a.txt").read_text() == "0 0.150000 0.300000 0.300000 0.200000\n"
    assert "belongs to" in cli("export", "set/labels", "--to", "yolo", "-o", "set", "--images", "photos").err
    assert "belongs to" in cli("export", "r.csv", "--to", "csv", "-o", "r.csv", "--overwrite").err
    assert "pass --names" in cli("export", "names.csv", "--to", "coco", "-o", "a.json").err
    detpost.export("names.csv", "coco", "b.json", names=["dog", *NAMES[::-1]])
    assert [entry["category_id"] for entry in json.loads(Path("b.json").read_text())] == [2, 1, 2]
    assert detpost.draw("r.csv", images="photos", classes="traffic light").images == 2
    drawn = np.asarray(Image.open("drawn/images/a.jpg")).max(2)
    assert drawn[70, 98:103].max() > 100 and drawn[38:42, 10:50].max() < 30


def test_a_script_s_table_against_its_model(cli, model, write_image):
    write_image("photos/a.png"), write_image("photos/b.png")
    columns = detpost.detect("photos", model=model, out="run", no_images=True).to_table()
    assert set(columns["label"]) <= set(graphs.NAMES)
    rows = zip(*(columns[name] for name in ("image", "label", "score", "left", "top", "right", "bottom")), strict=True)
    lines = (f'photos/{image},{label.title()},{score},"{box}"\n' for image, label, score, *box in rows)
    Path("r.csv").write_text("file,label,conf,bbox\n" + "".join(lines))
    assert "--box-format" in cli("diff", "run", "r.csv").err
    assert cli("diff", "run", "r.csv", "--box-format", "xyxy").status == 0
    cli("export", "run", "--to", "voc", "-o", "truth")
    assert cli("eval", "r.csv", "--truth", "truth", "--box-format", "xyxy", "--min-ap", 0.99).status == 0
    tried = "inspect", model, "--try", "photos", "--json", "--like"
    assert cli(*tried, "r.csv", "--box-format", "xyxy").out == cli(*tried, "run").out != ""
