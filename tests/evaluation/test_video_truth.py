import json

import pytest

import detpost


def write_run(folder, frames, every=1):
    """A cat that moves by its own width in each frame, so that only the right frame's label fits."""
    folder.mkdir()
    rows = [
        {"image": "clip.mp4", "frame": frame, "width": 200, "height": 100}
        | {"detections": [{"box": [20 * frame, 0, 20 * frame + 20, 50], "class_id": 0, "label": "cat", "score": 0.9}]}
        for frame in range(0, frames, every)
    ]
    (folder / "detections.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "run.json").write_text(json.dumps({"format": 1, "settings": {"every": every}}))
    return folder


@pytest.mark.parametrize(("every", "start"), [(1, 0), (3, 0), (1, 1), (3, 1)])
def test_a_videos_records_meet_labels_named_like_frames(tmp_path, every, start):
    (tmp_path / "cvat/obj_train_data").mkdir(parents=True)
    (tmp_path / "cvat/obj.names").write_text("cat\n")
    for frame in range(9):
        label = tmp_path / f"cvat/obj_train_data/frame_{frame + start:06d}.txt"
        label.write_text(f"0 {frame / 10 + 0.05} 0.25 0.1 0.5\n")
    scores = detpost.evaluate(write_run(tmp_path / "run", 9, every), tmp_path / "cvat").to_dict()
    assert (scores["coco"]["AP"], scores["images"]) == (pytest.approx(1), 9 // every)
    assert any("count from 1" in warning for warning in scores["warnings"]) == bool(start)


def test_a_video_meets_its_own_export_from_either_side(tmp_path):
    run = write_run(tmp_path / "run", 3)
    detpost.export(run, to="yolo", out=tmp_path / "labels")
    detpost.export(run, to="coco", dataset=True, out=tmp_path / "truth.json")
    for results, truth in ((run, "labels"), (tmp_path / "labels", "truth.json")):
        assert detpost.evaluate(results, tmp_path / truth).coco["AP"] == pytest.approx(1)


def test_labels_of_another_video_are_refused_with_the_names_that_would_do(tmp_path):
    (tmp_path / "labels").mkdir()
    (tmp_path / "labels/other_000000.txt").write_text("0 0.05 0.25 0.1 0.5\n")
    with pytest.raises(detpost.DetpostError, match="clip/frame_000012"):
        detpost.evaluate(write_run(tmp_path / "run", 3), tmp_path / "labels")
