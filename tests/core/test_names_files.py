import pytest

from detpost.core.labels import read_names
from detpost.errors import FormatError

PETS = ("cat", "guinea pig", "猫")
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(30)) + "names: *a30"


@pytest.mark.parametrize(
    ("suffix", "text", "names"),
    [
        ("txt", "\ufeffcat\r\nguinea pig \r\n猫\r\n\r\n\r\n", PETS),
        ("names", "0 cat\n1  guinea pig\n\n2\t猫", PETS),
        ("txt", "2: 猫\n0: cat\n1: guinea pig", PETS),
        (
            "pbtxt",
            'item {\n name: "/m/01"\n id: 1\n display_name: "cat" }\nitem { id: 3 name: \'{x}\' }',
            ("", "cat", "", "{x}"),
        ),
        ("pbtxt", 'item { id: 0 name: "\\347\\214\\253" keypoints { id: 5 label: "ear" } } # id: 9', ("猫",)),
        ("txt", "0 cat\n2 dog", ("cat", "", "dog")),
        ("txt", "30 km/h\n50 km/h", ("30 km/h", "50 km/h")),
        ("txt", "0\n1\n16:9", ("0", "1", "16:9")),
        ("txt", "c # sharp\n#2", ("c # sharp", "#2")),
        ("yaml", "path: C:\\data\nnc: 3\nnames: ['cat', guinea pig, 猫]  # pets", PETS),
        ("YML", "names:\n  1: guinea pig\n  0: cat\n  2: 猫\ndownload: |\n  import x", PETS),
        ("yaml", "names: [no, on, 007, null, 1.10]", ("no", "on", "007", "null", "1.10")),
        ("yaml", "names:\n  0: 1\n  1: 0", ("1", "0")),
        ("json", '["cat", "guinea pig", "猫"]', PETS),
        ("json", '{"1": "guinea pig", "0": "cat", "2": "猫"}', PETS),
        ("json", '{"猫": 2, "cat": 0, "guinea pig": 1}', PETS),
        ("json", '{"7": 0, "9": 1}', ("7", "9")),
        ("json", '{"names": 0, "labels": 1}', ("names", "labels")),
        ("json", '{"names": ["cat", "guinea pig", "猫"]}', PETS),
        ("json", '{"d_model": 256, "id2label": {"0": "cat"}}', ("cat",)),
        ("json", '{"categories": [{"id": 2, "name": "dog"}, {"id": 1, "name": "cat"}]}', ("", "cat", "dog")),
    ],
)
def test_names_as_people_save_them(tmp_path, suffix, text, names):
    path = tmp_path / f"classes.{suffix}"
    path.write_bytes(text.encode())
    assert read_names(path) == names


@pytest.mark.parametrize(
    ("suffix", "text", "message"),
    [
        ("txt", "\n \n", "holds no names"),
        ("txt", "0 cat\n1 dog\n1 fox", "line 3: class 1 is named twice"),
        ("txt", "0 cat\n1 dog\nfox", "line 3: 'fox' is not an id and a name"),
        ("txt", "999999999: cat", "class ids must be"),
        ("yaml", "nc: 3\nnames: [cat, dog]", "line 2: there are 2 names, but nc is 3"),
        ("yaml", "names:\n  0: cat\n  0: dog", "line 3: '0' is given twice"),
        ("yaml", "nc: 1\nnames:\n\t- cat", "line 3: this is not valid YAML"),
        ("yaml", "nc: 1", "expected a list of names"),
        ("yaml", "", "expected a list of names"),
        ("yaml", "names: &a [*a]", "not valid YAML"),
        pytest.param("yaml", BOMB, "expected a list of names", id="aliases"),
        pytest.param("yaml", "names: " + "[" * 100_000, "line 1: .*nest", id="endless-yaml"),
        pytest.param("yaml", "names: " + "[" * 30 + "]" * 30, "line 1: this is nested", id="deep-yaml"),
        pytest.param("json", "[" * 100_000, "nested too deeply", id="deep-json"),
        ("json", '["cat",\n"dog"', "line 2: this is not valid JSON"),
        ("json", '{"0": "cat", "0": "dog"}', "given twice"),
        ("json", '{"cat": 0, "dog": 0}', "class 0 is named twice"),
        ("json", '["cat", null]', "expected a list of names"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, suffix, text, message):
    path = tmp_path / f"classes.{suffix}"
    path.write_text(text)
    with pytest.raises(FormatError, match=rf"classes\.{suffix}.*{message}"):
        read_names(path)


def test_an_empty_line_between_names_is_told(tmp_path, caplog):
    (tmp_path / "a.txt").write_text("cat\n\ndog\n")
    assert read_names(tmp_path / "a.txt") == ("cat", "", "dog")
    assert "line 2: an empty line" in caplog.text


@pytest.mark.parametrize(
    "item",
    [
        'item { id: 2 name: "/m/02" display_name: “dog” }',
        'item { id: 2 name: "/m/02" display_name: "dog }',
        'item { id: 2 name: "/m/02" display_name "dog" }',
        'item { id: 2 name: "dog" id: 3 name: "fox" }',
        'id: 2 name: "dog"',
        "item { id: 2 name: 'dog's bowl' }",
    ],
)
def test_no_field_of_a_label_map_is_passed_over(tmp_path, item):
    (tmp_path / "map.pbtxt").write_text(f'item {{ id: 1 name: "cat" }}\n{item}\n', "utf-8")
    with pytest.raises(FormatError, match="line 2"):
        read_names(tmp_path / "map.pbtxt")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "id,name\n0,cat\n1,café\n"),
        ("a.csv", "0; cat\n1; café"),
        ("a.json", '[" cat ", "cafe\\u0301"]'),
        (
            "a.pbtxt",
            'item: { id: 0, name: "cat"; ancestor_ids: [4, 5] }\nitem {id: 1 name: "café" keypoints { id: 0 }}',
        ),
    ],
)
def test_names_lose_headings_and_stray_spaces(tmp_path, name, text):
    (tmp_path / name).write_text(text, "utf-8")
    assert read_names(tmp_path / name) == ("cat", "café")
