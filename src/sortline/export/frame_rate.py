"""Timing untrained networks on this machine, for a frame-rate target."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import numpy as np

from sortline.export import openvino_export
from sortline.export.onnx_export import export_crop_network_to_onnx, export_detector_to_onnx
from sortline.inference import runtimes
from sortline.inference.latency import measure_min_latencies
from sortline.inference.postprocessing import DecisionThresholds, InferenceFunction
from sortline.inference.second_stage import CROP_BATCH_SIZE, SCORER_CROP_SIZE, StageFusion, TwoStageDetector
from sortline.io.images import preprocess_first_tile
from sortline.models.anomaly.scorer import Features
from sortline.models.factory import create_crop_classifier, create_model
from sortline.models.network import ModelSpec
from sortline.models.postprocessing import add_postprocessing
from sortline.ops.crops import crop_square
from sortline.structures.plan import CropClassifierPlan, TrainingPlan

# A trained proposal network has more boxes to sort than an untrained one,
# and the usual pass is slower than the best.
HEADROOM = 1.2
SURE_FROM = 0.9


class NetworkTimer:
    """Each time is that of the fastest runtime. INT8 counts only if the export will try it."""

    def __init__(
        self,
        spec: Callable[[TrainingPlan], ModelSpec],
        frame: np.ndarray,
        xyxy: np.ndarray,
        opset: int,
        int8: bool,
    ) -> None:
        """`xyxy` holds the items in `frame`."""
        self._spec = spec
        self._frame = frame
        self._xyxy = xyxy
        self._opset = opset
        self._int8 = int8 and bool(runtimes.list_available_runtimes([runtimes.INT8]))
        self._finders: dict[str, list[InferenceFunction]] = {}
        self._graders = cache(self._start_graders)

    def frame(self, plan: TrainingPlan) -> float:
        """From the frame to its detections, without anomaly scores.

        The whole is timed, since its parts push each other out of the cache, and so take longer than each does alone.
        """
        finders = self._start_finders(replace(plan, crop_classifier=None, max_detections=1))
        graders = (
            self._graders(replace(plan.crop_classifier, item_fraction=1))
            if plan.crop_classifier
            else [None] * len(finders)
        )
        fusion = (
            StageFusion(plan.crop_classifier.crop_size, box_weight=0, skip_confidence=SURE_FROM)
            if plan.crop_classifier
            else None
        )
        detects = [
            partial(
                TwoStageDetector(
                    self._finding_the_items(finder, plan), plan.sizing, 2, grader, fusion
                ).detect,
                thresholds=DecisionThresholds([0.5, 0.5]),
            )
            for finder, grader in zip(finders, graders, strict=True)
        ]
        return HEADROOM * min(measure_min_latencies(detects, self._frame))

    def scorer(self) -> float:
        """For one item."""
        model = export_crop_network_to_onnx(
            Features(SCORER_CROP_SIZE, pretrained=False), SCORER_CROP_SIZE, self._opset
        )
        crops = np.stack([self._crop(SCORER_CROP_SIZE)] * CROP_BATCH_SIZE)
        return HEADROOM * min(measure_min_latencies(_exact_runs(model), crops)) / CROP_BATCH_SIZE

    def _finding_the_items(self, finder: InferenceFunction, plan: TrainingPlan) -> InferenceFunction:
        """It runs `finder`, but gives the rows of a trained one, with the plan's share of the items in doubt."""
        count = len(self._xyxy)
        in_doubt = np.arange(count) < count * (
            plan.crop_classifier.item_fraction if plan.crop_classifier else 0
        )
        second_score = np.where(in_doubt, 0.4, 0.01)
        xyxy = self._xyxy * plan.sizing.compute_scale_factor(*self._frame.shape[1::-1])
        rows = np.concatenate(
            [
                np.column_stack([xyxy, score, np.full((count, 2), (class_id, np.nan))])
                for class_id, score in enumerate((1 - second_score, second_score))
            ]
        ).astype(np.float32)

        def run(image: np.ndarray) -> np.ndarray:
            finder(image)
            return rows.copy()

        return run

    def _start_finders(self, plan: TrainingPlan) -> list[InferenceFunction]:
        spec = self._spec(plan)
        if repr(spec) not in self._finders:
            model = export_detector_to_onnx(add_postprocessing(create_model(spec).eval(), spec), self._opset)
            self._finders[repr(spec)] = self._runs(model, preprocess_first_tile(self._frame, plan.sizing))
        return self._finders[repr(spec)]

    def _start_graders(self, grader: CropClassifierPlan) -> list[InferenceFunction]:
        model = export_crop_network_to_onnx(
            create_crop_classifier(grader, num_classes=2).eval(), grader.crop_size, self._opset
        )
        return self._runs(model, self._crop(grader.crop_size))

    def _crop(self, side: int) -> np.ndarray:
        return crop_square(self._frame, self._xyxy[0], side)

    def _runs(self, model: bytes, image: np.ndarray) -> list[InferenceFunction]:
        runs = _exact_runs(model)
        if self._int8:
            runs.append(runtimes.OpenVinoNetwork(openvino_export.quantize_model(model, [image])))
        return runs


def _exact_runs(model: bytes) -> list[InferenceFunction]:
    return [
        runtimes.load_network(name, model)
        for name in runtimes.list_available_runtimes(runtimes.FULL_PRECISION_RUNTIMES)
    ]
