"""Camera and detector stubs for the tests of `sortline.line`."""

from dataclasses import replace

import numpy as np

from sortline.data.synthetic import herbs
from sortline.inference.detector import ModelMetadata
from sortline.inference.postprocessing import DecisionThresholds
from sortline.inference.second_stage import StageFusion, TwoStageDetector
from sortline.io.images import ResizeConfig
from sortline.line.sources.base import Frame
from sortline.ops.boxes import box_sizes, clip_boxes
from sortline.structures.detections import Detections

FRAME_SIZE = 400
_SENSOR_NOISE = (
    np.random.default_rng(0).integers(198, 203, (FRAME_SIZE + 200, FRAME_SIZE, 1), np.uint8).repeat(3, axis=2)
)


class MetadataOnlyDetector:
    """A detector stub that has only metadata."""

    classes = herbs.CLASSES
    metadata = ModelMetadata("", classes, DecisionThresholds([0.5] * 5), ResizeConfig(640))
    has_anomaly_scorer = False


class TwoStageStubDetector(MetadataOnlyDetector):
    """A stub whose crop classifier agrees with its proposal network. Every item scores `anomaly_score`."""

    metadata = replace(MetadataOnlyDetector.metadata, fusion=StageFusion(32, 1, 0, 0))
    has_anomaly_scorer = True
    anomaly_score = 0.2

    def get_networks(self, _image):
        def make_constant_network(*row):
            return lambda crops: np.tile(np.float32(row), (len(crops) if crops.ndim == 4 else 1, 1))

        crop_classifier = make_constant_network(*[0] * 9)
        return TwoStageDetector(
            None,
            self.metadata.sizing,
            5,
            crop_classifier,
            self.metadata.fusion,
            make_constant_network(self.anomaly_score, 9),
        )


def make_belt_frame(frame_index):
    """Return a gray frame with sensor noise."""
    return _SENSOR_NOISE[frame_index % 200 :][:FRAME_SIZE].copy()


def make_boxes_at(corners, class_id=0):
    """Return detections of 40 px squares with these top-left `corners`, clipped to the frame."""
    boxes = clip_boxes(np.hstack([corners, corners + 40]).astype(float), FRAME_SIZE, FRAME_SIZE)
    return Detections.from_arrays(boxes, [class_id] * len(boxes), [0.9] * len(boxes))[
        box_sizes(boxes).min(axis=1) > 10
    ]


def simulate_belt(processor, initial_corners, x_offsets, first=0):
    """Move boxes from `initial_corners` by each of `x_offsets`, one per frame at 50 FPS from frame `first`.

    Returns the events, and the number of frames that required the proposal network.
    """
    events = []
    inference_count = 0
    for frame_index, x_offset in enumerate(x_offsets, first):
        frame = Frame(frame_index, frame_index / 50, make_belt_frame(frame_index))
        is_due = processor.needs_finder(frame)
        inference_count += is_due
        events += processor.advance(
            frame, make_boxes_at(np.array(initial_corners) + [x_offset, 0]) if is_due else None
        )
    return events, inference_count
