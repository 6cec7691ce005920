import pytest

from detpost.core.joining import canonical_label, join_frames, join_images, join_labels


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


@pytest.mark.parametrize(
    ("titles", "keys", "pairs"),
    [
        ("v.mp4#0 v.mp4#2", "d/frame_000000.PNG d/frame_000001.PNG d/frame_000002.PNG", {0: 0, 1: 2}),
        ("a.mp4#7 b.mp4#7", "labels/b_000007 labels/a_000007", {0: 1, 1: 0}),
        ("a.mp4#7 a.avi#7", "a.avi_000007 a.mp4_000007", {0: 1, 1: 0}),
        ("x/v.mp4#3 y/v.mp4#3", "y/v_000003.txt x/v_000003.txt", {0: 1, 1: 0}),
        ("a.mp4#0 b.mp4#0", "b/obj_train_data/frame_000000 a/obj_train_data/frame_000000", {0: 1, 1: 0}),
        ("cam_1.mp4#4 cam_2.mp4#4", "cam_2-frame4.jpg cam_1_frame_0004.jpg", {0: 1, 1: 0}),
        ("v.mp4#0 v.mp4#1", "v/img1/000000.jpg v/img1/000001.jpg", {0: 0, 1: 1}),
        ("a.mp4#0 b.mp4#0", "frame_000000", {}),
        ("v.mp4#0", "a/frame_000000 b/frame_000000", {}),
        ("v.mp4#12", "IMG_0012.jpg other_000012.jpg v12.jpg", {}),
        ("v.mp4#139", "000000000139.jpg 000139.jpg 397133.jpg", {}),
        ("v.mp4#0", "frame_0.jpg frame_00.png", {}),
        ("photo#3", "photo_3.jpg", {}),
    ],
)
def test_frames_join_the_images_named_after_them(titles, keys, pairs):
    titles, keys = titles.split(), keys.split()
    assert join_frames(titles, keys) == ({titles[ours]: keys[theirs] for ours, theirs in pairs.items()}, [])


@pytest.mark.parametrize(("last", "every", "start"), [(5, 1, 1), (4, 1, 0), (6, 2, 1), (5, 2, 0)])
def test_frames_count_from_one_only_where_they_must_and_the_doubt_is_told(last, every, start):
    titles = [f"v.mp4#{frame}" for frame in range(0, 5, every)]
    pairs, (warning,) = join_frames(titles, [f"frame_{number}.png" for number in range(1, last + 1)], every)
    assert pairs["v.mp4#2"] == f"frame_{2 + start}.png" and f"count from {start}" in warning
