"""Line-scan frames, with a stub proposal network that detects dark connected components."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

from sortline.inference.second_stage import TwoStageDetector
from sortline.io.images import ResizeConfig
from sortline.line.line_scan import LineScanProcessor
from support.belts import MetadataOnlyDetector

WIDTH = 256
LINE_COUNT = 1920


class DarkRegionDetector(MetadataOnlyDetector):
    metadata = replace(MetadataOnlyDetector.metadata, sizing=ResizeConfig(WIDTH, 1))

    @classmethod
    def get_networks(cls, _image):
        def propose_boxes(image):
            left, top, width, height, _ = cv2.connectedComponentsWithStats(np.uint8(image[..., 0] < 60))[2][
                1:
            ].T
            return np.column_stack(
                [left, top, left + width, top + height, np.tile([0.9, 0, np.nan], (len(left), 1))]
            )

        return TwoStageDetector(propose_boxes, cls.metadata.sizing, len(cls.classes))


@pytest.fixture(scope="module")
def scan():
    """The full scan image and the item centers, except that of one item that is far longer than the overlap."""
    rng = np.random.default_rng(0)
    scan_image = cv2.resize(
        rng.integers(150, 220, (LINE_COUNT // 8, WIDTH // 8, 3), np.uint8), (WIDTH, LINE_COUNT)
    )
    scan_image[500:900, 2:12] = 0
    centers = [(x, y + int(rng.integers(30))) for y in range(20, LINE_COUNT - 30, 73) for x in (50, 120, 190)]
    centers.append((230, LINE_COUNT - 5))
    for center in centers:
        cv2.circle(scan_image, center, 18, (0, 0, 0), cv2.FILLED)
    return scan_image, np.array(centers)


def collect_events(processor, frames, frame_indices=None):
    events = [
        event
        for frame_index, frame in enumerate(frames)
        if frame_indices is None or frame_index in frame_indices
        for event in processor.step(
            np.ascontiguousarray(frame), (frame_index + 1) * len(frames[0]) / 1000, frame_index
        )
    ]
    return events + processor.finish()


@pytest.mark.parametrize("lines_per_frame", [16, 96, 320])
@pytest.mark.parametrize("rotation_count", range(4))
def test_line_scan_counts_each_item_once_in_any_direction(scan, lines_per_frame, rotation_count):
    scan_image, centers = scan
    frames = [
        np.rot90(frame, rotation_count) for frame in np.split(scan_image, LINE_COUNT // lines_per_frame)
    ]
    events = collect_events(LineScanProcessor(DarkRegionDetector), frames)
    assert [event["event"] for event in events] == ["item"] * (len(centers) + 1)


def test_line_scan_reports_complete_boxes_and_scan_times(scan):
    """The scan rate is 1,000 lines per second."""
    scan_image, centers = scan
    events = collect_events(
        LineScanProcessor(DarkRegionDetector, region=(20, 0, 210, 96)), np.split(scan_image, 20)
    )
    later_events = [event for event in events if event["frame"]]
    assert len(events) == len(centers) - 1
    assert {tuple(event["velocity"]) for event in later_events} == {(0, -1000)}
    assert {event["xyxy"][3] - event["xyxy"][1] for event in events} == {37}
    for event in later_events:
        assert np.abs(centers - [event["x"], 1000 * event["time"]]).max(axis=1).min() < 1


def test_line_scan_does_not_stitch_across_dropped_frame(scan):
    scan_image, _ = scan
    frames = np.split(scan_image, 20)
    segment_counts = [
        len(collect_events(LineScanProcessor(DarkRegionDetector), segment))
        for segment in (frames[:10], frames[11:])
    ]
    assert len(collect_events(LineScanProcessor(DarkRegionDetector), frames, set(range(20)) - {10})) == sum(
        segment_counts
    )
