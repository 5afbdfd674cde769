"""Impurity detection, with ground-truth boxes instead of network predictions."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from sortline.data.synthetic import herbs
from sortline.data.synthetic.belt import BeltVideo
from sortline.errors import SortlineError
from sortline.line.belt import AreaScanProcessor
from sortline.line.impurities.detector import TrackedItem
from sortline.line.impurities.fitting import DetectedFrame, fit_settings, score_clip
from sortline.line.impurities.settings import IMPURITY_STEPS, ImpuritySettings
from sortline.structures.detections import Detections
from sortline.structures.region import Region
from support.belts import MetadataOnlyDetector, TwoStageStubDetector, make_belt_frame


def iter_video_frames(video):
    for frame_index in range(len(video)):
        image, labels = video.render_frame(frame_index)
        is_impurity = labels.class_id == len(herbs.CLASSES)
        yield image, labels[~is_impurity], labels[is_impurity]


@pytest.mark.parametrize(("seed", "impurities"), [(0, True), (1, True), (2, False)])
def test_processor_matches_true_counts_on_synthetic_belt(seed, impurities):
    video = BeltVideo(120, seed, impurities)
    processor = AreaScanProcessor(MetadataOnlyDetector, impurities=ImpuritySettings())
    events = [
        event
        for image, detections, _ in iter_video_frames(video)
        for event in processor.step_with(image, detections, None, None)
    ]
    assert Counter(event.get("class", "impurity") for event in events) == video.class_counts
    assert bool(video.class_counts["impurity"]) == impurities


def test_processor_does_not_count_ejected_object_when_its_score_rises():
    processor = AreaScanProcessor(MetadataOnlyDetector, impurities=ImpuritySettings(base_score=0.6))
    events = []
    for left in range(-100, 360, 10):
        image = make_belt_frame(left)
        box = (max(left, 0), 100, max(left + 40, 0), 140)
        image[100:140, box[0] : box[2]] = (150, 30, 30)
        detections = Detections.from_arrays([box], [0], [0.9 if left > 230 else 0.55])
        events += processor.step_with(image, detections[[left >= 0]], None, None)
    assert [event["event"] for event in events] == ["impurity"]


def move_red_square(detector, min_x):
    """Return (event type, reject) pairs for one red square, which is detected once its left edge reaches `min_x`."""
    processor = AreaScanProcessor(detector, impurities=ImpuritySettings())
    events = []
    for left in range(-100, 400, 10):
        image = make_belt_frame(left)
        box = (max(left, 0), 100, max(left + 40, 0), 140)
        image[100:140, box[0] : box[2]] = (150, 30, 30)
        events += processor.step_with(
            image, Detections.from_arrays([box], [0], [0.9])[[min_x <= left < 360]], None, None
        )
    return [(event["event"], event["reject"]) for event in events]


@pytest.mark.parametrize(
    ("anomaly_score", "min_x", "expected"),
    [
        (0.2, 0, [("item", False)]),
        (1.2, 0, [("item", True)]),
        (3, 0, [("impurity", True)]),
        (3, 150, [("impurity", True)]),
        (3, 999, [("impurity", True)]),
        (0.2, 999, []),
    ],
    ids=["good", "defective", "foreign", "detected late", "never detected", "normal foreground region"],
)
def test_processor_emits_at_most_one_event_per_object_by_anomaly_score(anomaly_score, min_x, expected):
    detector = TwoStageStubDetector()
    detector.anomaly_score = anomaly_score
    assert move_red_square(detector, min_x) == expected


def test_load_settings_drops_color_check_when_format_is_1(tmp_path):
    stored = '{"format": 1, "threshold": 5, "max_oddness": 0.7, "without": ["palette", "hits"]}'
    (tmp_path / "old.json").write_text(stored, encoding="utf-8")
    assert ImpuritySettings.load(tmp_path / "old.json") == ImpuritySettings(threshold=5, without=("hits",))


@pytest.fixture(scope="module")
def misclassified_clip():
    """A clip and its region, in which every impurity is detected as bark with a lower confidence."""
    clip = []
    for image, detections, impurity_labels in iter_video_frames(BeltVideo(100, 3)):
        tracked_items = [TrackedItem(box, "bark", 0.9) for box in detections.xyxy] + [
            TrackedItem(box, "bark", 0.55) for box in impurity_labels.xyxy
        ]
        clip.append(DetectedFrame(image, tracked_items, None, impurity_labels))
    return clip[:50], Region(herbs.WIDTH_PX, herbs.HEIGHT_PX)


@pytest.mark.integration
def test_fit_settings_improves_f1_when_detector_misclassifies_impurities(misclassified_clip, tmp_path):
    assert score_clip(*misclassified_clip, ImpuritySettings()).f1 < 0.2
    settings, counts = fit_settings(*misclassified_clip, ImpuritySettings())
    assert counts.f1 > 0.8
    settings.save(tmp_path / "fitted.json")
    assert ImpuritySettings.load(tmp_path / "fitted.json") == settings


@pytest.mark.parametrize(("score", "is_reported"), [(0.5, False), (2, True)])
def test_score_clip_filters_foreground_by_anomaly_score(misclassified_clip, score, is_reported):
    clip, region = misclassified_clip
    clip = [frame._replace(scorer=lambda _: np.array([[score, 3]])) for frame in clip]
    assert (score_clip(clip, region, ImpuritySettings(base_score=0.7)).true_positives > 0) == is_reported


@pytest.mark.parametrize("step", IMPURITY_STEPS)
def test_score_clip_finds_impurities_when_one_step_is_disabled(misclassified_clip, step):
    settings = replace(ImpuritySettings(base_score=0.7), without=(step,))
    assert score_clip(*misclassified_clip, settings).true_positives > 0


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"treshold": 3}', "Did you mean 'threshold'"),
        ('{"hits": "3"}', "must be a number"),
        ('{"format": 3}', "Upgrade"),
        ("[1", "Correct it"),
    ],
)
def test_load_settings_rejects_invalid_file(tmp_path, text, message):
    (tmp_path / "bad.json").write_text(text, encoding="utf-8")
    with pytest.raises(SortlineError, match=message):
        ImpuritySettings.load(tmp_path / "bad.json")
