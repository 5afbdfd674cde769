import json

import numpy as np
import pytest
from PIL import Image

import sortline
from sortline.errors import SortlineError
from sortline.evaluation.matching import match_detections
from sortline.io.video import VideoWriter
from sortline.suggest import video_frames
from sortline.suggest.clustering import cluster_embeddings, embed_crops
from sortline.suggest.features import extract_color_features
from sortline.suggest.foreground import has_static_background
from sortline.suggest.proposals import propose_boxes
from support.helpers import run_command


def test_suggest_creates_labeled_source_from_video_when_offline(demo_directory, tmp_path):
    ground_truth = sortline.read_labels(demo_directory).dataset
    with VideoWriter(tmp_path / "line.avi", 30) as video:
        for record in ground_truth.photos:
            video.write_frame(ground_truth.load_image(record))
    offline_env = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "empty")}
    arguments = ["suggest", "line.avi", "--output", "frames", "--count", 8, "--json"]
    result = run_command("sortline", *arguments, cwd=tmp_path, env=offline_env)
    assert "could not be downloaded" in result.stderr
    assert "camera moves" not in result.stderr
    assert json.loads(result.stdout)["photos"] == len(ground_truth.photos)

    proposals = sortline.read_labels(tmp_path / "frames").dataset
    assert (proposals.classes, len(proposals.photos)) == (["item"], 8)
    assert all(record.is_model_labeled for record in proposals.photos)
    match_results = [
        match_detections(ground_truth.photos[int(record.path[-10:-4])].objects, record.objects)
        for record in proposals.photos
    ]
    match_count = sum((result.matched_indices >= 0).sum() for result in match_results)
    assert match_count >= 0.85 * sum(len(result.labels) for result in match_results)
    assert match_count >= 0.85 * sum(len(result.detections) for result in match_results)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["photo.png"], "--output"),
        (["gone.mp4", "--output", "frames"], "does not exist"),
        (["notes.mp4", "--output", "frames"], "not a video"),
        (["photo.png", "--output", "notes.mp4"], "is a file"),
    ],
)
def test_suggest_reports_invalid_input(tmp_path, arguments, cause):
    Image.new("RGB", (64, 64)).save(tmp_path / "photo.png")
    (tmp_path / "notes.mp4").write_bytes(b"no video")
    assert cause in run_command("sortline", "suggest", *arguments, cwd=tmp_path, expect_success=False).stderr


@pytest.mark.parametrize("frame_count", [1, 5])
def test_propose_boxes_raises_when_belt_is_empty(frame_count):
    with pytest.raises(SortlineError, match="No items were found"):
        propose_boxes([np.full((90, 120, 3), 80, np.uint8)] * frame_count, extract_color_features)


@pytest.mark.parametrize("camera_moves", [False, True])
def test_has_static_background_detects_camera_motion(camera_moves):
    rng = np.random.default_rng(0)
    scene = rng.integers(0, 255, (60, 60, 3), np.uint8)
    is_item = rng.random((12, 20, 20)) < 0.1
    corners = rng.integers(0, 40, (12, 2)) * camera_moves
    frames = np.array([scene[top : top + 20, left : left + 20] for top, left in corners])
    frames[is_item] = (200, 170, 120)
    features = extract_color_features(frames.repeat(4, axis=1).repeat(4, axis=2), 20, 20)
    assert has_static_background(features, is_item.astype(float)) != camera_moves


def test_extract_frames_subsamples_evenly_when_video_is_long(tmp_path, monkeypatch):
    monkeypatch.setattr(video_frames, "MAX_FRAME_COUNT", 10)
    with VideoWriter(tmp_path / "long.avi", 30) as video:
        for _ in range(70):
            video.write_frame(np.zeros((16, 16, 3), np.uint8))
    assert video_frames.extract_frames(tmp_path / "long.avi", tmp_path) == []
    assert sorted(int(path.stem[-6:]) for path in tmp_path.glob("*.jpg")) == list(range(0, 70, 8))


def test_cluster_embeddings_separates_distinct_colors():
    rng = np.random.default_rng(0)
    class_ids = rng.integers(0, 3, 60)
    colors = np.array([(200, 40, 40), (40, 200, 40), (200, 200, 200)])[class_ids] + rng.integers(
        -5, 6, (60, 3)
    )
    clusters = cluster_embeddings(
        embed_crops((np.full((98, 98, 3), color, np.uint8) for color in colors), extract_color_features)
    )
    assert len(set(zip(clusters.cluster_id, class_ids, strict=True))) == len(set(clusters.cluster_id)) < 10
    assert (np.diff(clusters.cluster_id[np.argsort(clusters.rank)]) >= 0).all()
    assert cluster_embeddings(np.ones((1, 4))).cluster_id.tolist() == [0]
