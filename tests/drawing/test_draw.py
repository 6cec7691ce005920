import itertools
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import pytest

from detpost.core.detections import Detections
from detpost.drawing import captions, fonts
from detpost.drawing.colors import class_color, text_color
from detpost.drawing.draw import draw
from detpost.drawing.placing import CaptionPlacer
from detpost.drawing.style import Style, check_style
from detpost.errors import UsageError

NAMES = {0: "person", 1: "bicycle", 2: "car"}


def blank(width=320, height=240):
    return np.full((height, width, 3), 128, np.uint8)


def painted(write_image, class_id):
    return (write_image == class_color(class_id)[::-1]).all(axis=2)


def one_box(name="person", box=(60, 80, 260, 200)):
    return Detections.of([box], [0.9], [0], {0: name})


def crowd(count=40):
    random = np.random.default_rng(1)
    corners = random.uniform(0, 200, (count, 2))
    scores = random.integers(1, 5, count) / 5
    return Detections.of(np.hstack([corners, corners + 50]), scores, random.integers(0, 30, count), NAMES)


@pytest.fixture
def system_fonts(monkeypatch):
    """Replace the machine's fonts by a list that starts empty."""
    caches = fonts._font_for, captions._small_text, captions._small_score
    found = []
    monkeypatch.setattr(fonts, "_announced", set())
    monkeypatch.setattr(fonts, "_system_fonts", lambda: found)
    for cache in caches:
        cache.cache_clear()
    yield found
    for cache in caches:
        cache.cache_clear()


def test_the_input_is_left_alone():
    pixels = blank()
    assert painted(draw(pixels, one_box()), 0).any()
    assert not np.shares_memory(draw(pixels, Detections.empty()), pixels)
    assert np.array_equal(pixels, blank())


def test_the_line_lies_just_inside_the_box():
    expected = np.zeros((240, 320), bool)
    expected[80:200, 60:260] = True
    expected[83:197, 63:257] = False
    assert np.array_equal(painted(draw(blank(), one_box(), Style(line_width=3, captions=False)), 0), expected)


@pytest.mark.parametrize("class_id", range(20))
def test_lines_stand_out_on_a_dark_scene(class_id):
    found, night = Detections.of([(60, 80, 260, 200)], [0.9], [class_id]), blank() // 8
    across = draw(night, found, Style(captions=False))[140, 50:70]
    by_day = draw(blank(), found, Style(captions=False))
    assert painted(across[None], class_id).sum() == 2 * painted(by_day[140:141, 50:70], class_id).sum()
    assert (across @ (0.114, 0.587, 0.299)).max() > 110
    as_asked = draw(night, found, Style(line_width=1, captions=False))
    assert (as_asked[140, 50:70] != 16).any(axis=1).sum() == 1


def test_the_strongest_box_and_caption_lie_on_top():
    boxes = [[60, 80, 260, 200]] * 12 + [[70, 10, 100, 230]]
    detections = Detections.of(boxes, np.linspace(0.9, 0.3, 13), range(13), NAMES)
    alone = draw(blank(), detections[0])
    covered = (alone != blank()).any(axis=2)
    assert np.array_equal(draw(blank(), detections)[covered], alone[covered])


def test_row_order_and_threads_change_nothing():
    detections = crowd()
    orders = [np.random.default_rng(seed).permutation(len(detections)) for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        images = list(pool.map(lambda order: draw(blank(), detections[order], Style(font_size=17)), orders))
    assert all(np.array_equal(write_image, draw(blank(), detections, Style(font_size=17))) for write_image in images)


def caption_areas(monkeypatch, pixels, detections, *style):
    """Draw, and return the image and each caption's slices of it, by its box's rank."""
    areas, take = {}, CaptionPlacer.take

    def watched(placer, index, x, y, width, height):
        assert 0 <= x <= pixels.shape[1] - width and 0 <= y <= pixels.shape[0] - height
        areas[index] = np.s_[y : y + height, x : x + width]
        take(placer, index, x, y, width, height)

    with monkeypatch.context() as patch:
        patch.setattr(CaptionPlacer, "take", watched)
        return draw(pixels, detections, *style), areas


def ranked(boxes, class_ids):
    return Detections.of(boxes, np.linspace(0.9, 0.3, len(boxes)), class_ids, NAMES)


@pytest.mark.parametrize("box", [(60, 80, 260, 200), (0, 0, 320, 240), (150, 110, 170, 130)])
def test_boxes_in_one_place_all_get_a_clear_caption(monkeypatch, box):
    _, areas = caption_areas(monkeypatch, blank(), ranked([box] * 4, range(4)))
    covered = np.zeros((240, 320), int)
    for area in areas.values():
        covered[area] += 1
    assert len(areas) == 4 and covered.max() == 1


def test_a_stronger_line_does_not_cut_a_caption(monkeypatch):
    fence = [(left, 0, left + 30, 240) for left in range(0, 280, 40)]
    image, areas = caption_areas(monkeypatch, blank(), ranked([*fence, (100, 100, 220, 160)], [0] * 7 + [2]))
    assert painted(image, 2)[areas[7]].any() and not painted(image, 0)[areas[7]].any()


@pytest.mark.parametrize("small_is_stronger", [False, True])
def test_a_caption_spares_a_small_object(small_is_stronger):
    boxes = [(60, 80, 260, 200), (70, 64, 84, 78)][:: -1 if small_is_stronger else 1]
    assert (draw(blank(), ranked(boxes, [0, 2]))[65:77, 71:83] == 128).all()


def car_park():
    return [(x, y, x + 14, y + 14) for x in range(80, 560, 16) for y in range(80, 400, 16)]


@pytest.mark.parametrize("style", [Style(), Style(scores=False), Style(font_size=14)])
def test_a_crowd_stays_in_view_and_each_class_is_named(monkeypatch, style):
    boxes = car_park()
    class_ids = [2] * len(boxes)
    class_ids[310] = 1
    _, areas = caption_areas(monkeypatch, blank(640, 480), ranked(boxes, class_ids), style)
    covered = np.zeros((480, 640), int)
    for area in areas.values():
        covered[area] += 1
    assert {0, 310} < areas.keys() and len(areas) > 15
    assert covered.max() == 1 and covered[80:398, 80:558].mean() < 0.02


def test_work_for_each_box_does_not_grow_with_the_crowd(monkeypatch):
    sums, real = [], cv2.sumElems
    monkeypatch.setattr(cv2, "sumElems", lambda area: sums.append(area.size) or real(area))
    draw(blank(640, 480), crowd(1000))
    assert 0 < len(sums) <= 16 * 1000 and max(sums) < 300


def test_further_labels_follow_the_best():
    both = Detections(one_box().boxes, np.array([[0, 2, -1]]), np.array([[0.9, 0.4, 0]]), NAMES)
    first, second = draw(blank(), one_box()), draw(blank(), both)
    width = painted(first, 0)[79].sum() - 4
    assert np.array_equal(first[:, : 60 + width], second[:, : 60 + width])
    assert painted(second, 0)[79].sum() > width + 25


def test_scores_can_be_left_out():
    widths = [painted(draw(blank(), one_box(), Style(scores=scores)), 0)[79].sum() for scores in (False, True)]
    assert 0 < widths[0] < widths[1]


@pytest.mark.parametrize("box", [(0, 0, 320, 240), (315, 0, 320, 4), (315, 236, 320, 240), (-50, -50, 9, 9)])
def test_captions_stay_whole_at_the_edges(box):
    def text_pixels(write_image):
        return ((write_image != 128).any(axis=2) & ~painted(write_image, 0)).sum()

    assert text_pixels(draw(blank(), one_box(box=box))) == text_pixels(draw(blank(), one_box())) > 50


@pytest.mark.parametrize("size", [(1, 1), (3, 200), (200, 3), (16, 16), (64, 64)])
@pytest.mark.parametrize("name", ["cat", "long " * 5000, "line\nbreak\0\udce9"], ids=["short", "long", "control"])
@pytest.mark.parametrize("style", [Style(), Style(line_width=50, font_size=100), Style(font_size=1)])
def test_any_caption_fits_any_image(size, name, style):
    write_image = draw(blank(*size), one_box(name, (0, 0, *size)), style)
    assert write_image.shape == blank(*size).shape and (write_image != 128).any()


def test_a_long_name_is_cut_and_keeps_its_score():
    short, long = (captions.caption_mask([(name, " 90%")], 14, None, 200) for name in ("cat", "long name " * 7))
    assert 170 < long.shape[1] <= 200
    assert np.array_equal(long[:, -25:], short[:, -25:])


def test_lines_and_text_grow_with_the_image():
    def measure(side):
        drawn = (draw(blank(side, side), one_box(box=np.array([1, 1, 3, 3]) * side // 4)) != 128).any(axis=2)
        return drawn[side // 2].sum() // 2, drawn[: side // 4].any(axis=1).sum()

    (small_line, small_text), (large_line, large_text) = measure(640), measure(1920)
    assert large_line == 3 * small_line and large_text >= 2 * small_text


def test_neighbouring_classes_differ_clearly():
    colors = np.array([[class_color(class_id) for class_id in range(100)]], np.float32)
    lab = cv2.cvtColor(colors / 255, cv2.COLOR_RGB2LAB)[0]
    assert np.linalg.norm(lab[1:] - lab[:-1], axis=1).min() > 25
    assert min(np.linalg.norm(a - b) for a, b in itertools.combinations(lab[:20], 2)) > 15
    assert len(np.unique(colors[0], axis=0)) == 100


def test_text_contrasts_with_its_background():
    assert [text_color((grey,) * 3)[0] for grey in (0, 0x76, 0x77, 255)] == [255, 255, 0, 0]
    assert text_color((0, 0, 255)) == (255, 255, 255) and text_color((0, 255, 0)) == (0, 0, 0)


def test_european_names_need_no_system_font(system_fonts, caplog):
    images = [draw(blank(), one_box(name)).tobytes() for name in "éüßłőşơжΩ"]
    assert len(set(images)) == len(images) and not caplog.records


def test_missing_glyphs_are_announced_once_and_leave_a_mark(system_fonts, caplog):
    for name in "猫", "犬":
        assert captions.caption_mask([(name, "")], 16, None, 200).any()
    assert ["--font" in record.message and "猫" in record.message for record in caplog.records] == [True]


def test_a_system_font_is_used_only_if_it_has_the_glyph(system_fonts, monkeypatch):
    lacking, having = fonts._BUILT_IN.with_stem("Roboto-Thin"), fonts._BUILT_IN.with_stem("Roboto-Bold")
    monkeypatch.setattr(fonts, "_has_glyph", lambda path, character: character.isascii() or path == having)
    system_fonts += [lacking, having]
    assert fonts._runs("cat", None) == [("cat", fonts._BUILT_IN)]
    assert fonts._runs("猫 cat", None) == [("猫 cat", having)]


def test_the_users_font_comes_first(tmp_path):
    font = Path(shutil.copy(fonts._BUILT_IN.with_stem("Roboto-Thin"), tmp_path / "курсив.ttf"))
    assert not np.array_equal(draw(blank(), one_box(), Style(font=font)), draw(blank(), one_box()))


def test_bad_styles_are_usage_errors(tmp_path):
    (tmp_path / "text.ttf").write_text("not a font")
    for style, message in [
        (Style(font=tmp_path / "text.ttf"), "text.ttf: not a"),
        (Style(font=tmp_path / "gone.ttf"), "gone.ttf"),
        (Style(font=tmp_path), "cannot use the font"),
        (Style(line_width=0), "--line-width"),
        (Style(font_size=10**6), "--font-size"),
    ]:
        with pytest.raises(UsageError, match=message):
            check_style(style)
