"""Tests on the public datasets, which are not part of the repository."""

import json
import shutil
from collections import Counter, defaultdict

import numpy as np
import pytest
from sklearn.metrics import cohen_kappa_score

import sortline
from sortline.data.loading.loader import LoadOptions, load_source
from sortline.data.qc.agreement import align_datasets
from sortline.data.splits.assignment import assign_splits
from sortline.io.source import DataSource
from support.helpers import SHARED_DATA_DIRECTORY, requires_real_data

pytestmark = [pytest.mark.integration, requires_real_data]


@pytest.mark.parametrize(
    ("name", "image_count", "object_count"),
    [
        ("pistachio", 423, 3927),
        ("corn", 1262, 4560),
        ("bccd", 364, 4888),
        ("seeds", 33, 1193),
        ("pens", 115, 132),
    ],
)
def test_read_labels_loads_or_reports_every_object_of_real_dataset(name, image_count, object_count):
    result = sortline.read_labels(SHARED_DATA_DIRECTORY / name)
    issue_counts = Counter(issue.kind for issue in result.findings)
    assert len(result.dataset.photos) == image_count
    assert (
        sum(map(len, result.dataset.list_detections()))
        + issue_counts["no area"]
        + issue_counts["doubled box"]
        == object_count
    )


@pytest.mark.parametrize("name", ["coco_format_v2", "cvat_format", "pascalvoc_format", "yolo_format"])
def test_load_source_agrees_within_one_pixel_across_formats(name):
    first = load_source(
        DataSource(SHARED_DATA_DIRECTORY / "formats/same-labels/coco_format_v1"), LoadOptions()
    ).dataset
    second = load_source(
        DataSource(SHARED_DATA_DIRECTORY / "formats/same-labels" / name),
        LoadOptions(),
        reference_dataset=first,
    ).dataset
    record_pairs = align_datasets(first, second)[1]
    assert len(record_pairs) == 100
    for first_labels, second_labels in ((record.objects, other.objects) for record, other in record_pairs):
        distances = np.abs(first_labels.xyxy[:, None] - second_labels.xyxy).max(axis=2) + 99 * (
            first_labels.class_id[:, None] != second_labels.class_id
        )
        assert len(first_labels) == len(second_labels)
        assert distances.min(axis=1).max() <= 1


@pytest.mark.parametrize("name", ["pistachio", "pens", "corn"])
def test_assign_splits_does_not_leak_adjacent_frames(name):
    stats = {}
    dataset = load_source(
        DataSource(SHARED_DATA_DIRECTORY / name), LoadOptions(), stats_by_hash=stats
    ).dataset
    records = assign_splits(dataset, stats, {}, {"train": 0.7, "val": 0.15, "test": 0.15}, None)[0].photos
    assert min(Counter(record.split for record in records).values()) >= 0.08 * len(dataset.photos)
    splits = defaultdict(set)
    for record in records:
        first, second, *_ = record.path.rpartition("/")[2].removesuffix(".jpg").split("_")
        for offset in range(11 if name == "pistachio" else 1):
            splits[first, int(second) + offset].add(record.split)
    assert max(map(len, splits.values())) == 1


def test_agree_recovers_injected_disagreements(tmp_path):
    rng = np.random.default_rng(0)
    dataset = sortline.read_labels(SHARED_DATA_DIRECTORY / "seeds").dataset
    second_directory = shutil.copytree(
        SHARED_DATA_DIRECTORY / "seeds",
        tmp_path / "second",
        ignore=shutil.ignore_patterns("*.png"),
        copy_function=shutil.copyfile,
    )
    expected, rotations, class_pairs = set(), [], []
    for record in dataset.photos:
        document = json.loads((second_directory / record.label_file).read_bytes())
        shapes = []
        for shape, box, angle in zip(
            document["shapes"], record.objects.xyxy, record.objects.angle, strict=True
        ):
            disagreement = rng.choice(["", "only first", "class", "angle"], p=[0.88, 0.04, 0.04, 0.04])
            disagreement = "" if disagreement == "angle" and np.isnan(angle) else disagreement
            expected |= {(record.path, disagreement, *np.round(box.tolist(), 1))} if disagreement else set()
            if disagreement == "only first":
                continue
            rotation = rng.choice([-1, 1]) * (
                rng.uniform(6, 12) if disagreement == "angle" else rng.uniform(0, 4)
            )
            points = np.array(shape["points"]) @ [1, 1j]
            points = (points - points.mean()) * np.exp(1j * np.radians(rotation)) + points.mean()
            label = next(
                name for name in dataset.classes if (name == shape["label"]) != (disagreement == "class")
            )
            shapes.append(
                shape | {"points": np.column_stack([points.real, points.imag]).tolist(), "label": label}
            )
            rotations += [] if np.isnan(angle) else [abs(rotation)]
            class_pairs.append((shape["label"], label))
        (second_directory / record.label_file).write_text(
            json.dumps(document | {"shapes": shapes}), encoding="utf-8"
        )
    result = sortline.agree(SHARED_DATA_DIRECTORY / "seeds", second_directory)
    assert {(row["photo"], row["reason"], *row["xyxy"]) for row in result["worklist"]} == expected
    assert (result["angle_mean"], result["angle_std"]) == pytest.approx(
        (np.mean(rotations), np.std(rotations)), abs=0.005
    )
    assert result["kappa"] == pytest.approx(cohen_kappa_score(*zip(*class_pairs, strict=True)))
