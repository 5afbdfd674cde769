"""The anomaly score: its threshold on synthetic features, and a project with only good items."""

import cv2
import numpy as np
import pytest
import torch

import sortline
from sortline.evaluation.anomalies import compute_auroc
from sortline.io import images
from sortline.io.files import read_json
from sortline.models.anomaly.mahalanobis import FeatureGroup, LabeledFeatures, MahalanobisScorer
from sortline.pipeline import paths
from sortline.project.init import init_project
from support.helpers import run_command, run_stages, write_files

MIXING = torch.randn(12, 12, generator=torch.Generator().manual_seed(0))
FEATURE_GROUPS = [FeatureGroup([4, 4], 0.02), FeatureGroup([4], 0.02, weight=2)]
NO_DEFECTS = torch.zeros(0, 12)
SHORT_RUN_SETTINGS = ("train.steps=60", "anchors.grader=0", "anchors.measure=false", "export.max_loss=null")


def sample_features(count):
    """Return correlated features, with tails that are heavier than a Gaussian's."""
    return torch.randn(count, 12) @ MIXING * (1 + 0.2 * torch.randn(count, 1))


def label_as_one_class(features):
    return LabeledFeatures(features, torch.zeros(len(features)))


def test_scorer_flags_features_between_two_classes():
    torch.manual_seed(0)
    class_id = torch.arange(400) % 2
    class_offset = 8 * MIXING.sum(dim=0)
    train, val = (sample_features(400) + class_id[:, None] * class_offset for _ in range(2))
    scorer = MahalanobisScorer(FEATURE_GROUPS, LabeledFeatures(train, class_id), val, NO_DEFECTS, 0.01)
    assert (scorer(sample_features(100) + class_offset / 2) > 2).all()


@pytest.mark.parametrize("val_count", [12, 100, 1000])
@pytest.mark.parametrize("flag_rate", [0.01, 0.05])
def test_scorer_flags_configured_rate_for_any_validation_size(val_count, flag_rate):
    torch.manual_seed(0)
    scores = [
        MahalanobisScorer(
            FEATURE_GROUPS,
            label_as_one_class(sample_features(400)),
            sample_features(val_count),
            NO_DEFECTS,
            flag_rate,
        )(sample_features(2000))
        for _ in range(40)
    ]
    assert 0.4 * flag_rate < (torch.cat(scores) > 1).float().mean() < 1.5 * flag_rate
    assert torch.cat(scores).min() >= 0


def test_scorer_auroc_improves_with_few_labeled_defects():
    torch.manual_seed(0)
    shift = 0.6 * MIXING.sum(dim=0)
    train, val, good, bad = (
        sample_features(400),
        sample_features(200),
        sample_features(500),
        sample_features(500) + shift,
    )
    without_defects, with_defects = (
        MahalanobisScorer(FEATURE_GROUPS, label_as_one_class(train), val, defects, 0.01)
        for defects in (NO_DEFECTS, sample_features(10) + shift)
    )
    before, after = (
        compute_auroc(scorer(good).numpy(), scorer(bad).numpy()) for scorer in (without_defects, with_defects)
    )
    assert after > before + 0.05


def make_bean_image(seed, color=(150, 120, 70), has_hole=False):
    rng = np.random.default_rng(seed)
    image = np.full((128, 128, 3), 215, np.uint8)
    center = rng.integers(56, 72, 2).tolist()
    axes = (rng.integers(26, 31), rng.integers(17, 21))
    tint = (color * rng.uniform(0.92, 1.08, 3)).tolist()
    cv2.ellipse(image, center, axes, rng.uniform(0, 180), 0, 360, tint, -1, cv2.LINE_AA)
    if has_hole:
        cv2.circle(image, (center[0] + 7, center[1] - 7), 5, (30, 25, 20), -1)
    return (image + rng.normal(0, 3, image.shape)).clip(0, 255).astype(np.uint8)


def make_good_beans_project(directory, *settings):
    write_files(
        directory / "photos/good",
        {f"{seed}.png": images.encode_png(make_bean_image(seed)) for seed in range(80)},
    )
    rows = [
        f"good/{seed}.png,{'train' if seed < 40 else 'val' if seed < 70 else 'test'}" for seed in range(80)
    ]
    write_files(directory, {"split.csv": "\n".join(["image,split", *rows])})
    settings = [
        *SHORT_RUN_SETTINGS,
        "scan.settle_seconds=0",
        f"split.file={directory / 'split.csv'}",
        *settings,
    ]
    init_project(directory / "project", directory / "photos", settings=settings)
    return directory / "project"


@pytest.mark.integration
def test_pipeline_rejects_unseen_defects_when_trained_on_one_class_directory(tmp_path):
    project = make_good_beans_project(tmp_path)
    run_stages(project)
    detector = sortline.Detector(project / paths.CHAMPION, "onnx")
    good = [item for seed in range(100, 130) for item in detector.predict(make_bean_image(seed))]
    assert len(good) >= 30
    assert sum(item.reject for item in good) <= 2
    for anomalous_image in (make_bean_image(1, color=(220, 30, 30)), make_bean_image(2, has_hole=True)):
        item = detector.predict(anomalous_image)[0]
        assert item.anomaly_score > 1
        assert item.reject

    results = read_json(project / paths.EVALUATION_RESULTS)
    assert results["anomalies"]["good_flagged"]["of"] == 10
    scores = [item["anomaly_score"] for item in results["unusual"]]
    assert scores == sorted(scores, reverse=True)
    assert "most unusual items" in (project / paths.REPORT).read_text("utf-8")

    image_directory = write_files(
        tmp_path / "new", {"hole.png": images.encode_png(make_bean_image(2, has_hole=True))}
    )
    run_command(
        "sortline", "predict", "champion", image_directory / "hole.png", "--output", "found.json", cwd=project
    )
    annotation = read_json(project / "found.json")["annotations"][0]
    assert (annotation["anomaly_score"], annotation["reject"]) == (
        pytest.approx(item.anomaly_score, abs=0.01),
        True,
    )


@pytest.mark.integration
def test_pipeline_warns_and_uses_plain_backbone_when_offline(tmp_path):
    project = make_good_beans_project(tmp_path)
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "empty")}
    stderr = run_command("sortline", "stage", "scan", cwd=project, env=offline).stderr
    assert "could not be downloaded from https://huggingface.co/timm/mobilenetv3" in stderr
    run_stages(project, "ingest", "export")
    assert read_json(project / paths.TRAINING_PLAN)["backbone"] == "plain"
    assert (
        sortline.Detector(project / paths.DETECTOR, "onnx")
        .predict(make_bean_image(1, color=(220, 30, 30)))[0]
        .reject
    )
