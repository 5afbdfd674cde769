"""Tracking and counting, with ground-truth boxes instead of network predictions."""

from dataclasses import replace

import numpy as np
import pytest

import sortline
from sortline.data.synthetic import herbs
from sortline.errors import SortlineError
from sortline.inference.postprocessing import DecisionThresholds
from sortline.inference.second_stage import StageFusion, TwoStageDetector
from sortline.line.belt import AreaScanProcessor
from sortline.line.inspection import InspectionRules
from sortline.structures.detections import Detections
from support.belts import (
    MetadataOnlyDetector,
    TwoStageStubDetector,
    make_belt_frame,
    make_boxes_at,
    simulate_belt,
)


def move_boxes(processor, origins, step, frame_count, get_class_id=lambda frame_index: 0, dropped_indices=()):
    """Return the events for 40 px boxes that start at `origins` and move by `step` pixels per frame, at 10 fps."""
    events = []
    for frame_index in sorted(set(range(frame_count)) - set(dropped_indices)):
        detections = make_boxes_at(
            np.array(origins) + frame_index * np.array(step), get_class_id(frame_index)
        )
        events += processor.step_with(make_belt_frame(frame_index), detections, frame_index / 10, frame_index)
    return events


@pytest.mark.parametrize("step", [(12, 0), (-12, 0), (0, 12), (0, -12), (55, 0)])
def test_processor_counts_touching_items_once_at_any_velocity(step):
    direction = np.sign(step)
    offsets = [(0, 0), (40, 0), (40, 40), (80, 15), (200, -90), (330, 60)]
    origins = [
        180 - direction * (170 + longitudinal) + direction[::-1] * lateral
        for longitudinal, lateral in offsets
    ]
    processor = AreaScanProcessor(MetadataOnlyDetector)
    events = move_boxes(processor, origins, step, 60)
    assert (
        len({event["id"] for event in events})
        == len(events)
        == processor.summary()["counts"]["root slice"]
        == 6
    )
    assert [event["velocity"] for event in events] == [
        pytest.approx(np.multiply(step, 10), rel=0.1, abs=1)
    ] * 6
    assert all(
        0 <= (np.array([event["x"], event["y"]]) - 200) @ direction < np.abs(step).max() for event in events
    )


def test_processor_counts_item_once_when_missed_jittering_or_duplicated():
    processor = AreaScanProcessor(MetadataOnlyDetector)
    for frame_index, left in enumerate([100, 115, 130, None, None, None, 183, 178, 183, 177, 184, 195, 210]):
        boxes = [] if left is None else [(left, 100, left + 40, 140)]
        boxes += [(left - 12, 100, left + 28, 140)] if frame_index > 5 else []
        processor.step_with(
            make_belt_frame(frame_index), Detections.from_arrays(boxes, [0] * len(boxes)), None, None
        )
    assert processor.counts.total() == 1


def test_processor_counts_all_items_when_frames_are_dropped():
    assert (
        len(
            move_boxes(
                AreaScanProcessor(MetadataOnlyDetector),
                [(0, 100), (-60, 200)],
                (15, 0),
                30,
                dropped_indices=range(10, 16),
            )
        )
        == 2
    )


def test_processor_ignores_stationary_items_and_items_past_line():
    assert move_boxes(AreaScanProcessor(MetadataOnlyDetector), [(180, 100)], (0, 0), 30) == []
    assert move_boxes(AreaScanProcessor(MetadataOnlyDetector), [(220, 100)], (10, 0), 30) == []


def test_processor_uses_configured_region_and_counting_line():
    (event,) = move_boxes(
        AreaScanProcessor(MetadataOnlyDetector, (100, 0, 300, 200), line=0.75),
        [(400, 50), (400, 300)],
        (-10, 0),
        40,
    )
    assert (event["x"], event["y"]) == (150, 70)
    with pytest.raises(SortlineError, match="in pixels"):
        move_boxes(AreaScanProcessor(MetadataOnlyDetector, (0.1, 0.1, 0.9, 0.9)), [(0, 0)], (0, 0), 1)


@pytest.mark.parametrize(("decisive", "expected_class"), [((), "root slice"), (["Berry"], "berry")])
def test_processor_uses_majority_class_unless_decisive_class_is_detected(decisive, expected_class):
    (event,) = move_boxes(
        AreaScanProcessor(MetadataOnlyDetector, rules=InspectionRules(decisive)),
        [(0, 100)],
        (10, 0),
        30,
        lambda frame_index: int(frame_index == 7),
    )
    assert event["class"] == expected_class


def test_processor_classifies_few_views_and_rejects_when_defect_classes_sum_highest():
    classified_crops = []

    def classify_crop(crop):
        classified_crops.append(crop)
        return np.log([[1, 1, 1, 1, 0.4, 0.3, 0.28, 0.01, 0.01]])

    class AmbiguousDetector(MetadataOnlyDetector):
        thresholds = DecisionThresholds([0.5] * 5, reject=[1, 2], uncertain_below=0.8)
        metadata = replace(
            MetadataOnlyDetector.metadata, thresholds=thresholds, fusion=StageFusion(32, 0, 1, 0)
        )

        @classmethod
        def get_networks(cls, _image):
            return TwoStageDetector(None, cls.metadata.sizing, 5, classify_crop, cls.metadata.fusion)

    (event,) = move_boxes(AreaScanProcessor(AmbiguousDetector), [(-30, 100)], (4, 0), 100, lambda _: 3)
    assert (event["class"], event["uncertain"], event["reject"]) == (herbs.CLASSES[0], True, True)
    assert 3 <= len(classified_crops) <= 6


def test_processor_reports_orderliness_on_change_and_each_second():
    processor = AreaScanProcessor(
        MetadataOnlyDetector, rules=InspectionRules(orderliness=sortline.Orderliness(direction=0))
    )
    strands = [
        Detections.from_arrays([(10, 10, 60, 30)], [0], angle=[5 if frame_index < 15 else 50])
        for frame_index in range(20)
    ]
    events = [
        event
        for frame_index, detections in enumerate(strands)
        for event in processor.step_with(
            make_belt_frame(frame_index), detections, frame_index / 10, frame_index
        )
    ]
    assert [(event["frame"], event["grade"]) for event in events] == [
        (0, "Excellent"),
        (10, "Excellent"),
        (15, "Poor"),
    ]
    assert processor.summary()["orderliness"] == {"Excellent": 15, "Good": 0, "Poor": 5}


def make_origins(count, seed=0):
    """Return (count, 2) top-left corners, to the left of the frame and at random heights."""
    return np.column_stack(
        [-50 - 45 * np.arange(count), np.random.default_rng(seed).integers(-5, 365, count)]
    )


def filter_events(event_type, events):
    return [event for event in events if event["event"] == event_type]


@pytest.mark.integration
@pytest.mark.parametrize("every_frame", [True, False])
@pytest.mark.parametrize("line", [0.5, 0.75])
@pytest.mark.parametrize(
    "origins", [make_origins(23), make_origins(23) * [1, 0] + [0, 100]], ids=["loose", "one lane"]
)
def test_processor_counts_each_item_once_when_belt_stops_and_reverses(origins, line, every_frame):
    displacements = [*range(0, 900, 6), *[900] * 30, *range(900, 120, -6), *range(120, 1500, 6)]
    events, _ = simulate_belt(
        AreaScanProcessor(TwoStageStubDetector(), line=line, every_frame=every_frame), origins, displacements
    )
    assert [round(event["y"] - 20) for event in filter_events("item", events)] == pytest.approx(
        origins[:, 1], abs=3
    )
    assert ["backed up" in event["message"] for event in filter_events("notice", events)] == [True]
    assert not filter_events("health", events)


@pytest.mark.integration
def test_processor_counts_new_items_when_reversed_items_were_removed():
    processor = AreaScanProcessor(TwoStageStubDetector())
    simulate_belt(processor, make_origins(6) * [1, 0] + [0, 50], [*range(0, 800, 10), *range(800, 0, -10)])
    simulate_belt(processor, make_origins(4) * [1, 0] + [0, 250], range(0, 800, 10), first=160)
    simulate_belt(processor, make_origins(5) * [1, 0] + [0, 50], range(0, 800, 10), first=240)
    assert processor.counts.total() == 15


@pytest.mark.integration
def test_frame_skipping_reduces_inference_and_preserves_events():
    displacements = np.cumsum(3 + np.sin(np.arange(600) / 40))
    (expected_events, _), (events_with_skipping, inference_count) = (
        simulate_belt(
            AreaScanProcessor(TwoStageStubDetector(), every_frame=every_frame),
            make_origins(30),
            displacements,
        )
        for every_frame in (True, False)
    )
    assert inference_count < len(displacements) / 3
    assert len(events_with_skipping) == len(expected_events) == 30
    for event, expected_event in zip(events_with_skipping, expected_events, strict=True):
        assert event["frame"] == pytest.approx(expected_event["frame"], abs=1)
        assert event["x"] - displacements[event["frame"]] == pytest.approx(
            expected_event["x"] - displacements[expected_event["frame"]], abs=2
        )


@pytest.mark.integration
def test_processor_rejects_anomalous_item_and_raises_alarm_when_many_are_anomalous():
    detector = TwoStageStubDetector()
    processor = AreaScanProcessor(detector)
    detector.anomaly_score = 1.5
    events, _ = simulate_belt(processor, make_origins(20), range(0, 1400, 10))
    assert [event["state"] for event in filter_events("health", events)] == ["unfamiliar"]
    first, *_, last = filter_events("item", events)
    assert (first["anomaly_score"], first["reasons"], first["uncertain"]) == (1.5, ["anomaly"], False)
    assert (last["anomaly_score"], last["reject"], last["uncertain"]) == (1.5, False, True)
    detector.anomaly_score = 0.2
    events, _ = simulate_belt(processor, make_origins(20), range(0, 1400, 10), first=140)
    assert [event["state"] for event in filter_events("health", events)] == ["ok"]


def test_processor_raises_alarm_when_frames_do_not_overlap():
    processor = AreaScanProcessor(MetadataOnlyDetector)
    corners = np.random.default_rng(0).integers(0, 360, (20, 8, 2))
    events = [
        event
        for frame_index in range(20)
        for event in processor.step_with(
            make_belt_frame(frame_index), make_boxes_at(corners[frame_index]), frame_index / 30, frame_index
        )
    ]
    (alarm,) = filter_events("health", events)
    assert alarm["state"] == "no-overlap"
    assert "--line-scan" in alarm["message"]


def test_processor_refuses_new_model_without_decisive_class():
    class OtherClassesDetector(MetadataOnlyDetector):
        classes = ("nut", "shell")

    processor = AreaScanProcessor(MetadataOnlyDetector, rules=InspectionRules(["berry"]))
    with pytest.raises(SortlineError, match="'berry', which is not a class"):
        processor.use(OtherClassesDetector)
    assert processor.detector is MetadataOnlyDetector
