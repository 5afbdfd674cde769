from dataclasses import replace

import numpy as np
import pytest

from sortline.evaluation.average_precision import (
    average_over_classes,
    compute_average_precision,
    compute_weighted_ap,
)
from sortline.evaluation.intervals import Bootstrap, compute_paired_difference
from sortline.evaluation.matching import compute_error_costs, count_errors, match_detections
from sortline.evaluation.summary import summarize_evaluation
from sortline.evaluation.suspects import rank_suspect_labels
from sortline.evaluation.thresholds import lower_reject_thresholds, select_confidence_threshold
from sortline.inference.items import ItemPredictions
from sortline.inference.postprocessing import DecisionThresholds
from sortline.structures.detections import Detections
from support.helpers import compute_reference_map, make_box_row, make_dataset


def simulate_detections(rng, scene_count, copy_count=1, skill=0.0):
    """Return labels and detections for scenes of varying difficulty. Copies of a scene have the same errors."""
    labels, detections = [], []
    for _ in range(scene_count):
        truth = make_box_row(rng.integers(2, size=8))
        ease = rng.normal(1 + skill, 0.8)
        boxes = truth.xyxy + rng.normal(0, 3.5, (8, 4))
        correct = Detections.from_arrays(boxes, truth.class_id, 1 / (1 + np.exp(-rng.normal(ease, 1, 8))))
        misclassified = Detections.from_arrays(
            boxes, 1 - truth.class_id, 1 / (1 + np.exp(-rng.normal(-ease, 1, 8)))
        )
        labels += [truth] * copy_count
        detections += [Detections.merge([correct[rng.random(8) < 0.95], misclassified])] * copy_count
    return labels, detections


def test_average_precision_counts_recall_points_when_one_of_ten_is_detected():
    result = compute_average_precision([make_box_row([0] * 10)], [make_box_row([0])], 2)
    assert result.map50 == pytest.approx(11 / 101)  # the class without objects is excluded from the mean


def test_average_precision_is_zero_when_there_are_no_detections():
    assert compute_average_precision([make_box_row([0])], [Detections.from_arrays()], 1).map50_95 == 0


def test_average_precision_counts_all_500_detections_of_one_image():
    assert compute_average_precision(
        [make_box_row([0] * 500)], [make_box_row([0] * 500)], 1
    ).map50_95 == pytest.approx(1)


def test_average_precision_matches_pycocotools_when_labels_are_ignored():
    rng = np.random.default_rng(0)
    labels, detections = simulate_detections(rng, 30)
    labels = [replace(objects, ignored=rng.random(8) < 0.1) for objects in labels]
    result = compute_average_precision(labels, detections, 2)
    assert (result.map50, result.map50_95) == pytest.approx(
        compute_reference_map(labels, detections, "ab"), abs=1e-6
    )


def test_weighted_ap_equals_ap_of_resampled_images():
    rng = np.random.default_rng(1)
    labels, detections = simulate_detections(rng, 12)
    counts = rng.integers(0, 3, 12)
    resampled = np.repeat(np.arange(12), counts)
    expected = compute_average_precision(
        [labels[index] for index in resampled], [detections[index] for index in resampled], 2
    ).ap50_95
    rankings = compute_average_precision(labels, detections, 2).ranked_matches
    assert [
        compute_weighted_ap(ranking, counts[None].astype(float)).mean() for ranking in rankings
    ] == pytest.approx(expected)


@pytest.mark.integration
def test_bootstrap_interval_has_nominal_coverage_when_images_are_duplicated():
    rng = np.random.default_rng(2)
    truth = compute_average_precision(*simulate_detections(rng, 4000), 2)
    covered = []
    for trial in range(150):
        bootstrap = Bootstrap(np.repeat(np.arange(25), 2).tolist(), 200, trial)
        resampled = bootstrap.resample_average_precision(
            compute_average_precision(*simulate_detections(rng, 25, copy_count=2), 2)
        )
        intervals = [bootstrap.compute_interval(average_over_classes(ap)) for ap in resampled]
        covered.append(
            [
                low <= value <= high
                for (low, high), value in zip(intervals, (truth.map50, truth.map50_95), strict=True)
            ]
        )
    assert all(0.9 <= coverage <= 0.98 for coverage in np.mean(covered, axis=0)), np.mean(covered, axis=0)


def test_ratio_interval_is_none_when_group_count_is_below_minimum():
    assert Bootstrap([0, 0, 1, 2, 2]).compute_ratio_interval(np.ones(5), np.ones(5)) is None


@pytest.mark.integration
def test_paired_difference_detects_small_consistent_gain():
    labels, detections = simulate_detections(np.random.default_rng(3), 40)
    improved = [
        Detections.merge([objects, replace(truth[:1], score=np.float32([0.999]))]) if index % 2 else objects
        for index, (truth, objects) in enumerate(
            zip(labels, [objects[1:] for objects in detections], strict=True)
        )
    ]
    candidate = compute_average_precision(labels, improved, 2)
    baseline = compute_average_precision(labels, [objects[1:] for objects in detections], 2)
    bootstrap = Bootstrap(range(40))
    assert compute_paired_difference(candidate, baseline, bootstrap).map50_interval[0] > 0
    assert compute_paired_difference(candidate, candidate, bootstrap).map50_interval == (0, 0)


def test_error_analysis_reports_count_and_cost_of_each_kind():
    labels = make_box_row([0, 0, 0, 0, 1, 0], ignored=[False] * 5 + [True])
    boxes = [
        labels.xyxy[0],
        labels.xyxy[0] + 2,
        labels.xyxy[1],
        labels.xyxy[2] + [0, 30, 0, 30],
        (0, 500, 50, 550),
        labels.xyxy[4],
        labels.xyxy[5],
    ]
    detections = Detections.from_arrays(boxes, [0, 0, 1, 0, 0, 1, 0], [0.5, 0.4, 0.9, 0.8, 0.7, 0.3, 0.99])
    kinds = ["wrong class", "poor box", "duplicate", "background", "missed"]
    assert count_errors([match_detections(labels, detections)]) == dict.fromkeys(kinds, 1)
    costs = compute_error_costs([labels], [detections], 2)
    assert costs["duplicate"] == 0  # it ranks below every true positive
    # Without the false positive, the class's only true positive (of four labels) ranks second, not third.
    assert costs["background"] == pytest.approx(26 / 101 * (1 / 2 - 1 / 3) / 2)
    assert min(costs["wrong class"], costs["poor box"], costs["missed"]) > 0


def test_objectness_threshold_favors_recall_and_ignores_classes():
    labels = make_box_row([0] * 60)
    misclassified = replace(labels, class_id=labels.class_id + 1, score=np.float32([0.9] * 50 + [0.3] * 10))
    false_positives = Detections.from_arrays(
        labels.xyxy + [0, 99, 0, 99], labels.class_id, [0.35] * 15 + [0.1] * 45
    )
    assert (
        0.1
        < select_confidence_threshold([labels], [Detections.merge([misclassified, false_positives])], 2)
        <= 0.3
    )


def test_escape_target_lowers_thresholds_and_is_not_demonstrated_by_small_sample():
    rng = np.random.default_rng(4)
    labels = [make_box_row([0, 1] * 3) for _ in range(20)]
    detections = []
    for objects in labels:
        defect = (0.3 + 0.4 * objects.class_id + rng.normal(0, 0.25, 6)).clip(0.02, 0.98)
        probabilities = np.column_stack([1 - defect, defect])
        detections.append(
            ItemPredictions(
                objects.xyxy, objects.angle, rng.uniform(0.4, 1, 6), probabilities, objects.anomaly_score
            ).to_candidates()
        )
    initial = DecisionThresholds([0.5] * 2, [1])
    lowered = lower_reject_thresholds(initial, labels, detections, 0.1)
    before, after = (
        summarize_evaluation(make_dataset(labels), detections, thresholds, [1], 0.1, 200)["line"]
        for thresholds in (initial, lowered)
    )
    assert before["defects_passed"]["share"] > 0.1 >= after["defects_passed"]["share"]
    assert after["good_thrown_out"]["share"] > before["good_thrown_out"]["share"]
    perfect = summarize_evaluation(make_dataset(labels), labels, lowered, [1], 0.01, 200)["line"][
        "defects_passed"
    ]
    assert (perfect["share"], perfect["target"]) == (0, "not demonstrated")


def test_summary_separates_detection_rate_from_classification_accuracy():
    labels = make_box_row([0, 0, 1, 1])
    probabilities = np.array([(0.9, 0.1), (0.4, 0.6), (0.1, 0.9)])
    detections = ItemPredictions(
        labels.xyxy[:3], labels.angle[:3], np.ones(3), probabilities, labels.anomaly_score[:3]
    ).to_candidates()
    summary = summarize_evaluation(
        make_dataset([labels]),
        [detections],
        DecisionThresholds([0.5] * 2, uncertain_below=0.8),
        [],
        None,
        100,
    )
    expected = {"found": 3 / 4, "named_right": 2 / 3, "uncertain": 1 / 3, "boxes_per_object": 3 / 4}
    assert summary["items"] == pytest.approx(expected)


def test_slice_metrics_isolate_failing_batch_and_brightness():
    dataset = make_dataset([make_box_row([0, 1])] * 4)
    for index, record in enumerate(dataset.photos):
        record.path, record.brightness = (
            (f"night/{index}.jpg", 20) if index < 2 else (f"day/{index}.jpg", 200)
        )
    detections = [Detections.from_arrays()] * 2 + dataset.list_detections()[2:]
    slices = {
        row["slice"]: row["map50"]
        for row in summarize_evaluation(dataset, detections, DecisionThresholds([0.5] * 2), [], None, 100)[
            "slices"
        ]
    }
    assert (slices["night"], slices["day"], slices["grey 20 to 20"], slices["grey 200 to 200"]) == (
        0,
        1,
        0,
        1,
    )


def test_rank_suspect_labels_puts_confident_disagreements_first():
    detections = make_box_row([0, 1, 0, 0], score=[0.9, 0.9, 0.01, 0.8])
    ranked = rank_suspect_labels(make_dataset([make_box_row([0, 0, 0])]), [detections])
    assert [(suspect.reason, suspect.index) for suspect in ranked[:3]] == [
        ("other class", 1),
        ("not labelled", -1),
        ("no object here", 2),
    ]
    assert ranked[3].error_score < 0
