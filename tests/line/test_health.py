"""Health alarms on a synthetic belt, with ground-truth boxes instead of network predictions."""

from dataclasses import replace
from functools import partial

import cv2
import numpy as np
import pytest

import sortline
from sortline.data.synthetic.belt import BeltVideo
from sortline.data.synthetic.writing import write_demo_dataset
from sortline.inference.detector import ModelMetadata
from sortline.inference.image_quality import fit_image_quality_range
from sortline.line.belt import AreaScanProcessor
from sortline.line.frames import open_frame_source
from sortline.line.health import FreezeCheck
from sortline.line.inspection import InspectionRules
from support.belts import MetadataOnlyDetector
from support.cameras import write_h264

FPS = 15
CORRUPTED_INDICES = range(45, 75)
CORRUPTIONS = {
    "black": ("dark", np.zeros_like),
    "dim": ("dark", partial(cv2.convertScaleAbs, alpha=0.45)),
    "glare": ("bright", partial(cv2.convertScaleAbs, alpha=2)),
    "hazy": ("blurred", lambda image: cv2.convertScaleAbs(cv2.blur(image, (9, 9)), alpha=0.7, beta=50)),
}


@pytest.fixture(scope="module")
def frames():
    video = BeltVideo(100, 0, impurities=False)
    return [video.render_frame(frame_index) for frame_index in range(len(video))]


@pytest.fixture(scope="module", params=["with image quality range", "format 1"])
def model(request, tmp_path_factory):
    model = MetadataOnlyDetector()
    if request.param != "format 1":
        write_demo_dataset(directory := tmp_path_factory.mktemp("herbs"), "herbs", 8)
        quality_range = fit_image_quality_range(
            sortline.read_labels(directory).dataset, model.metadata.sizing
        )
        model.metadata = ModelMetadata.from_json(
            replace(model.metadata, image_quality=quality_range).to_json(), ""
        )
    return model


def collect_events(processor, frames):
    return [
        event
        for frame_index, (image, detections) in enumerate(frames)
        for event in processor.step_with(image, detections, frame_index / FPS, frame_index)
    ]


def assert_alarm(events, state):
    raised, cleared = (event for event in events if event["event"] == "health")
    assert (raised["state"], cleared["state"]) == (state, "ok")
    assert 0 <= raised["frame"] - CORRUPTED_INDICES.start < FPS
    assert 0 <= cleared["frame"] - CORRUPTED_INDICES.stop < FPS


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_health_raises_alarm_and_marks_items_uncertain_when_image_is_degraded(model, frames, corruption):
    state, corrupt_image = CORRUPTIONS[corruption]
    corrupted_frames = [
        (corrupt_image(image) if frame_index in CORRUPTED_INDICES else image, detections)
        for frame_index, (image, detections) in enumerate(frames)
    ]
    events = collect_events(
        AreaScanProcessor(model, rules=InspectionRules(reject_uncertain=corruption == "hazy")),
        corrupted_frames,
    )
    assert_alarm(events, state)
    items = [event for event in events if event["event"] == "item"]
    assert {item["uncertain"] for item in items if item["frame"] < CORRUPTED_INDICES.start} == {False}
    assert {(item["uncertain"], item["reject"]) for item in items if item["frame"] in CORRUPTED_INDICES} == {
        (True, corruption == "hazy")
    }


def test_health_distinguishes_frozen_camera_from_stopped_belt(model, frames):
    frozen = [
        frames[CORRUPTED_INDICES.start - 1 if frame_index in CORRUPTED_INDICES else frame_index]
        for frame_index in range(len(frames))
    ]
    assert_alarm(collect_events(AreaScanProcessor(model), frozen), "frozen")
    noise = np.random.default_rng(0).integers(0, 3, (len(frames) + 384, 640, 3), np.uint8)
    stopped = [
        (cv2.add(image, noise[frame_index : frame_index + 384]), detections)
        for frame_index, (image, detections) in enumerate(frozen)
    ]
    assert not [
        event for event in collect_events(AreaScanProcessor(model), stopped) if event["event"] == "health"
    ]


def test_freeze_check_ignores_stopped_belt_when_codec_removes_noise(frames, tmp_path):
    rng = np.random.default_rng(0)
    resized_images = [cv2.resize(image, (320, 192)) for image, _ in frames[40:50]]
    static_images = [
        cv2.add(resized_images[-1], rng.integers(0, 2, resized_images[0].shape, np.uint8)) for _ in range(90)
    ]
    check = FreezeCheck()
    repeat_count = 0
    previous_image = None
    for frame in open_frame_source(
        str(write_h264(tmp_path / "a.mp4", resized_images + static_images, preset="veryfast", g="50")),
        None,
        0,
    ):
        check.update(frame.image, frame.time)
        assert not check.is_frozen
        repeat_count += np.array_equal(frame.image, previous_image)
        previous_image = frame.image
    assert repeat_count > 30
