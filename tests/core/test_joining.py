import pytest

from detpost.core.joining import canonical_label, join_images, join_labels


@pytest.mark.parametrize(
    ("left", "right", "pairs"),
    [
        ("a/x.jpg b/x.jpg", r"C:\d\b\x.jpg C:\d\a\x.jpg", {"a/x.jpg": r"C:\d\a\x.jpg", "b/x.jpg": r"C:\d\b\x.jpg"}),
        ("x.jpg a/x.jpg", "r/x.jpg r/a/x.jpg", {"x.jpg": "r/x.jpg", "a/x.jpg": "r/a/x.jpg"}),
        ("a/x.jpg b/x.jpg", "a/x.jpg c/x.jpg", {"a/x.jpg": "a/x.jpg"}),
        ("a/x.jpg b/x.jpg", "x.jpg", {}),
        ("a.jpg a.png b.JPG", "labels/a.txt labels/b.txt", {"b.JPG": "labels/b.txt"}),
        ("shot.001 v.mp4#1 i.2.png", "shot.002 v.mp4#2 i.2", {"i.2.png": "i.2"}),
        ("", "a.jpg", {}),
        ("397133 0 5", "v/000000397133.jpg 00.png 50.jpg", {"397133": "v/000000397133.jpg", "0": "00.png"}),
        ("7", "a/07.jpg b/007.jpg", {}),
    ],
)
def test_images_join_alike_from_either_side(left, right, pairs):
    assert join_images(left.split(), right.split()) == pairs
    assert join_images(right.split()[::-1], left.split()) == {b: a for a, b in pairs.items()}


def test_spellings():
    same = [
        ("Motorbike", "motorcycle"),
        ("tv/monitor", "TV"),
        ("potted-plant", "pottedplant"),
        ("hair_dryer", "hair drier"),
    ]
    assert all(canonical_label(a) == canonical_label(b) for a, b in same)
    assert len(set(map(canonical_label, ["A", "A-", "5", "-5", "1-2", "12"]))) == 6


def test_the_exact_name_wins_and_a_tie_stays_unjoined():
    assert join_labels({0: "sofa", 1: "Couch", 2: "TV"}, {5: "couch", 6: "sofa", 7: "tvmonitor"}) == {0: 6, 2: 7}
