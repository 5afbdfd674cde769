from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageDraw

import sortline
from sortline.augment.settings import EedParams
from sortline.errors import SortlineError
from sortline.training.autotune.tuner import AutoTuner, LatencyBenchmarks
from sortline.training.settings import AnchorsParams, TrainParams
from support.helpers import encode_image, make_box_row, make_dataset, write_files


def simulate_frame_latency(plan):
    """Return a simulated latency in seconds.

    The proposal network takes 1 ms at 500 px, or 4 ms if pretrained. Classifying ten items takes 1 ms, or 5
    ms.
    """
    proposal_ms = (plan.long_side / 500) ** 2 * plan.width * (4 if plan.backbone == "mobilenet" else 1)
    classifier_ms = plan.crop_classifier and plan.crop_classifier.item_fraction * (
        5 if plan.crop_classifier.backbone == "mobilenet" else 1
    )
    return (proposal_ms + (classifier_ms or 0)) / 1000


LATENCY_BENCHMARKS = LatencyBenchmarks(simulate_frame_latency, lambda: 0.0005)


def make_label_only_dataset(val_count=20):
    dataset = make_dataset([make_box_row([0, 1] * 5)] * (20 + val_count))
    for image_index, record in enumerate(dataset.photos):
        record.split = "train" if image_index < 20 else "val"
    return dataset


def run_tuner(dataset, monkeypatch, trial=None, train=None, **anchors):
    """Run the tuner without probes, and with `trial` scoring each plan instead of a training run."""
    monkeypatch.setattr(AutoTuner, "_probes", None)
    monkeypatch.setattr(AutoTuner, "_trial", lambda _, plan: trial(plan))
    params = TrainParams(**train or {})
    return AutoTuner(
        dataset,
        AnchorsParams(**anchors),
        params,
        EedParams(),
        LATENCY_BENCHMARKS,
        dataset.select_split("train"),
    ).plan()


@pytest.mark.parametrize(
    ("trial", "expected"),
    [
        (lambda plan: 0.999, ("plain", 512, True)),
        (lambda plan: 0.98, ("mobilenet", 704, True)),
        (lambda plan: 0.8 + 0.005 * (plan.long_side > 704), ("mobilenet", 704, True)),
        (lambda plan: plan.long_side / 2000 + 0.1 * (not plan.paste), ("mobilenet", 992, False)),
    ],
)
def test_plan_requires_perfect_score_for_quick_network_and_clear_gain_for_change(
    monkeypatch, trial, expected
):
    plan = run_tuner(make_label_only_dataset(), monkeypatch, trial)
    assert (plan.backbone, plan.long_side, plan.paste) == expected
    assert plan.crop_classifier.item_fraction == 1


@pytest.mark.parametrize(("val_count", "train"), [(2, {}), (20, {"minutes": 1})])
def test_plan_uses_pretrained_backbone_when_trials_lack_data_or_time(monkeypatch, val_count, train):
    assert run_tuner(make_label_only_dataset(val_count), monkeypatch, train=train).backbone == "mobilenet"


def test_plan_keeps_explicit_settings(monkeypatch):
    plan = run_tuner(
        make_label_only_dataset(),
        monkeypatch,
        lambda plan: 0.5,
        backbone="mobilenet",
        long_side=320,
        grader=0,
    )
    assert (plan.backbone, plan.long_side, plan.crop_classifier) == ("mobilenet", 320, None)
    plan = run_tuner(make_label_only_dataset(2), monkeypatch, train={"pretrained": False})
    assert (plan.backbone, plan.crop_classifier.backbone) == ("plain", "plain")


@pytest.mark.parametrize("model", ["sortnet", "molinet"])
def test_plan_meets_target_frame_rate(monkeypatch, model):
    for fps in (10, 150, 400, 700, 1500):
        plan = run_tuner(
            make_label_only_dataset(2),
            monkeypatch,
            train={"model": model},
            fps=fps / (1 + 3 * (model != "sortnet")),
        )
        assert simulate_frame_latency(plan) <= (1 + 3 * (model != "sortnet")) / fps
        assert plan.crop_classifier or model != "sortnet" or fps > 700
    with pytest.raises(SortlineError, match=rf"anchors\.fps is 1e\+06, but the smallest {model} gives \d+"):
        run_tuner(make_label_only_dataset(2), monkeypatch, train={"model": model}, fps=1e6)


@pytest.mark.parametrize(
    ("fps", "expected"),
    [
        (100, ("mobilenet", "mobilenet", 1)),
        (160, ("plain", "mobilenet", 1)),
        (450, ("plain", "plain", 1)),
        (700, ("plain", "plain", 0.5)),
    ],
)
def test_plan_distills_classifier_before_skipping_items(monkeypatch, fps, expected):
    plan = run_tuner(make_label_only_dataset(2), monkeypatch, fps=fps)
    assert (plan.backbone, plan.crop_classifier.backbone, plan.crop_classifier.item_fraction) == expected


@pytest.mark.parametrize("by_direction", [True, False])
@pytest.mark.integration
def test_plan_disables_rotation_when_orientation_distinguishes_classes(tmp_path, by_direction):
    rng = np.random.default_rng(0)
    files = {}
    for image_index in range(8):
        image = Image.fromarray(rng.integers(0, 60, (160, 400, 3), np.uint8))
        rows = ["image,x1,y1,x2,y2,class"]
        for index, (x, y) in enumerate(np.ndindex(5, 2)):
            left, top, class_id = 80 * x + 20, 80 * y + 20, (index + image_index) % 2
            is_horizontal = class_id if by_direction else rng.integers(2)
            draw = ImageDraw.Draw(image)
            draw.ellipse((left, top, left + 40, top + 40), "tan" if by_direction or class_id else "olive")
            stripe = np.array([left, top] * 2) + ((5, 20, 35, 20) if is_horizontal else (20, 5, 20, 35))
            draw.line(stripe.tolist(), "black", 4)
            rows.append(f"{image_index}.png,{left},{top},{left + 40},{top + 40},{class_id}")
        files |= {f"{image_index}.png": encode_image(image, "PNG"), f"{image_index}.csv": "\n".join(rows)}
    dataset = sortline.read_labels(write_files(tmp_path, files)).dataset
    splits = ["train"] * 5 + ["val"] * 3
    dataset = dataset.with_images(
        [replace(record, split=split) for record, split in zip(dataset.photos, splits, strict=True)]
    )
    tuner = AutoTuner(
        dataset,
        AnchorsParams(),
        TrainParams(),
        EedParams(),
        LATENCY_BENCHMARKS,
        dataset.select_split("train"),
    )
    assert ("RandomRotate90" in tuner.plan().harmful_class_transforms) == by_direction
    assert {measurement.option for measurement in tuner.tried} >= {"none", "RandomRotate90"}
