"""The exported ONNX detector and its metadata."""

import base64
import json
import math
import os
import re
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import ClassVar

import numpy as np
from PIL import Image

from sortline.errors import SortlineError
from sortline.inference import runtimes
from sortline.inference.image_quality import ImageQualityRange
from sortline.inference.measurement import PixelScale, SizeEstimator, SizeLimits
from sortline.inference.orderliness import Orderliness
from sortline.inference.postprocessing import DecisionThresholds, InferenceFunction, predict_dataset
from sortline.inference.second_stage import StageFusion, TwoStageDetector
from sortline.io import images
from sortline.io.files import check_format_version, is_regular_file
from sortline.io.serialization import from_stored_dict, to_stored_dict
from sortline.structures.dataset import Dataset
from sortline.structures.detections import Detections

MODEL_FORMAT_VERSION = 2
METADATA_KEY = "sortline"
SCORER_KEY = "sortline-anomaly"
DINO_SCORER_KEY = "sortline-anomaly-dinov2"

type ImageLike = np.ndarray | Image.Image | bytes | str | os.PathLike[str]


@dataclass(frozen=True)
class ModelMetadata:
    """What an exported file stores beside its network."""

    model: str
    classes: list[str]
    thresholds: DecisionThresholds
    sizing: images.ResizeConfig
    orderliness: Orderliness | None = None
    # The runtimes that passed validation at export.
    passed: list[str] = field(default_factory=lambda: [runtimes.ONNX])
    fusion: StageFusion | None = None  # None without a crop classifier
    white_level: float | None = None  # of the training images, if they had more than 8 bits
    failed: list[str] = field(default_factory=list)  # the runtimes that failed validation at export
    image_quality: ImageQualityRange | None = None  # the brightness and sharpness of the training frames

    STORED_NAMES: ClassVar = {"image_quality": "picture"}

    @property
    def allowed_runtimes(self) -> set[str]:
        """CUDA runs the ONNX file unchanged, so it is also allowed if the export had no GPU to try it on."""
        return {*self.passed, runtimes.CUDA} - set(self.failed)

    def to_json(self) -> str:
        geometry = {
            "colour": "RGB",
            "pad_to_multiple_of": images.INPUT_SIZE_DIVISOR,
            "pad_with": images.PADDING_GRAY,
        }
        stored = to_stored_dict(self)
        stored |= stored.pop("sizing")._asdict()
        return json.dumps({"format": MODEL_FORMAT_VERSION, **stored, **geometry}, ensure_ascii=False)

    @classmethod
    def from_json(cls, text: str, name: object) -> ModelMetadata:
        stored = json.loads(text)
        check_format_version(stored["format"], MODEL_FORMAT_VERSION, name)
        return cls(
            stored["model"],
            stored["classes"],
            DecisionThresholds.from_dict(stored["thresholds"]),
            images.ResizeConfig(*(stored[name] for name in images.ResizeConfig._fields)),
            stored["orderliness"] and Orderliness(**stored["orderliness"]),
            stored["passed"],
            stored.get("fusion") and from_stored_dict(StageFusion, stored["fusion"]),
            stored.get("white_level"),
            stored.get("failed", []),
            stored.get("picture") and ImageQualityRange(**stored["picture"]),
        )


@dataclass(frozen=True)
class Detection:
    """One result of `Detector.predict`. The last four attributes are None without `mm_per_px`.

    Attributes:
        name: The class name.
        score: The confidence, from 0 to 1, that an item is present and has this class.
        xyxy: Left, top, right and bottom, in pixels of the image after its EXIF orientation is applied.
        angle: The long axis in degrees, counterclockwise from the right, or None if none is predicted.
        uncertain: Whether the item's most probable class has a low probability.
        reject: Whether the line should eject the item, for its class, anomaly score or size.
        anomaly_score: The dissimilarity to the good training items; above 1 the item is rejected. None if it
            was not scored.
        length_mm: The extent perpendicular to the width.
        width_mm: The narrowest gap that the item's contour passes through.
        area_mm2: The area inside the contour.
        truncated: Whether the image border cuts the item, which may then be larger than measured.

    Example:
        >>> detections = sortline.Detector("champion").predict("photo.jpg")
        >>> rejected_boxes = [detection.xyxy for detection in detections if detection.reject]
    """

    name: str
    score: float
    xyxy: tuple[float, float, float, float]
    angle: float | None = None
    uncertain: bool = False
    reject: bool = False
    anomaly_score: float | None = None
    length_mm: float | None = None
    width_mm: float | None = None
    area_mm2: float | None = None
    truncated: bool | None = None


def load_two_stage_detector(
    runtime: str,
    model: bytes,
    metadata_map: Mapping[str, str],
    metadata: ModelMetadata,
    concurrency: int = 1,
    proposal_network: InferenceFunction | None = None,
) -> TwoStageDetector:
    """Load the proposal network and any crop classifier of an exported model, without anomaly scorers.

    Args:
        runtime: Name of the runtime for both networks.
        model: The serialized ONNX graph of the proposal network.
        metadata_map: The ONNX metadata entries, which hold the crop classifier and the INT8 graphs.
        metadata: The parsed `sortline` entry.
        concurrency: Number of threads that will run the detector at once.
        proposal_network: An already loaded network to use instead of `model`.
    """
    proposal_network = proposal_network or runtimes.load_network(
        runtime, model, metadata_map.get(runtimes.INT8_KEY), concurrency
    )
    crop_classifier = None
    if metadata.fusion:
        graph = base64.b64decode(metadata_map[runtimes.CLASSIFIER_KEY])
        crop_classifier = runtimes.load_network(
            runtime, graph, metadata_map.get(runtimes.CLASSIFIER_INT8_KEY), concurrency
        )
    return TwoStageDetector(
        proposal_network, metadata.sizing, len(metadata.classes), crop_classifier, metadata.fusion
    )


def attach_anomaly_scorers(
    detector: TwoStageDetector, runtime: str, metadata_map: Mapping[str, str], concurrency: int = 1
) -> TwoStageDetector:
    """Return `detector` with the anomaly scorers in `metadata_map`.

    Each runs in the precision that its threshold was fitted in, since whitening amplifies rounding errors.
    """

    def load_scorer(key: str, runtime: str) -> InferenceFunction | None:
        return (
            runtimes.load_network(runtime, base64.b64decode(metadata_map[key]), concurrency=concurrency)
            if key in metadata_map
            else None
        )

    full_precision_runtime = runtimes.CUDA if runtime == runtimes.TENSORRT else runtime
    return replace(
        detector,
        anomaly_scorer=load_scorer(SCORER_KEY, full_precision_runtime),
        dino_scorer=load_scorer(DINO_SCORER_KEY, runtimes.ONNX),
    )


class OnnxDetector:
    def __init__(self, file: Path, runtime: str | None = None, concurrency: int = 1) -> None:
        """Load `file` to run `concurrency` frames in parallel.

        If `runtime` is None, the fastest is selected on the first frame.
        """
        if not is_regular_file(file):
            raise SortlineError(
                f"{file} does not exist. Give an exported .onnx file, or an alias such as champion."
            )
        self._model_bytes = file.read_bytes()
        self._concurrency = concurrency
        self._lock = threading.Lock()
        try:
            session = runtimes.create_session(self._model_bytes, concurrency=concurrency)
            self._metadata_map = session.get_modelmeta().custom_metadata_map
            text = self._metadata_map[METADATA_KEY]
        except Exception as error:  # ONNX Runtime's errors share no base class
            if isinstance(error, MemoryError) or re.search("bad_alloc|Failed to allocate", str(error)):
                raise MemoryError(
                    f"not enough memory to load {file}; free some and load or copy it again"
                ) from None
            raise SortlineError(
                f"Cannot load {file}: invalid ONNX file or missing metadata key '{METADATA_KEY}'. "
                "Export or copy it again."
            ) from None
        self.metadata = ModelMetadata.from_json(text, file)
        self.runtime = runtime and runtime.lower()
        self._onnx_proposal_network = runtimes.wrap_session(session)
        self._networks: TwoStageDetector | None = None
        if self.runtime and not runtimes.list_available_runtimes(
            self.metadata.allowed_runtimes & {self.runtime}
        ):
            if runtimes.list_available_runtimes([self.runtime]):
                reason = f"{file} did not pass validation with it"
            else:
                reason = (
                    "it is not installed" if self.runtime in runtimes.ALL_RUNTIMES else "the name is unknown"
                )
            raise SortlineError(
                f"The runtime '{runtime}' cannot be used: {reason}. Usable runtimes: {', '.join(self.usable_runtimes)}."
            )

    @property
    def usable_runtimes(self) -> list[str]:
        return runtimes.list_available_runtimes(self.metadata.allowed_runtimes)

    @property
    def has_anomaly_scorer(self) -> bool:
        """Whether detections have anomaly scores."""
        return SCORER_KEY in self._metadata_map

    @property
    def classes(self) -> list[str]:
        return self.metadata.classes

    def predict(
        self,
        image: ImageLike,
        confidence: float | None = None,
        mm_per_px: PixelScale | None = None,
        size_limits: SizeLimits | None = None,
    ) -> list[Detection]:
        """Detect the items in an image.

        Args:
            image: A path, the bytes of an image file, a Pillow image, or an RGB or grayscale array of shape
                (height, width, 3) or (height, width). OpenCV's arrays are BGR: pass `frame[..., ::-1]`.
            confidence: If None, each item is returned once, with its most probable class, at the model's own
                thresholds. Otherwise every class of an item whose score reaches this confidence threshold is
                returned, as for computing mAP.
            mm_per_px: Millimeters per pixel, as one number or an (x, y) pair. If given, items are measured.
            size_limits: The (minimum, maximum) of `length_mm`, `width_mm` or `area_mm2`, where None is no
                limit. An item outside them is rejected. Requires `mm_per_px`.

        Returns:
            The detections, in descending order of score.

        Raises:
            SortlineError: If `image` cannot be decoded or has an invalid shape, if `mm_per_px` or
                `size_limits` is invalid, or if `size_limits` is given without `mm_per_px`.
            OSError: If `image` is a path that cannot be read.

        Example:
            >>> detector = sortline.Detector("champion")
            >>> limits = {"length_mm": (20, 35), "width_mm": (8, None)}
            >>> for detection in detector.predict("photo.jpg", mm_per_px=0.21, size_limits=limits):
            ...     print(detection.name, detection.score, detection.length_mm, detection.reject)
        """
        size_estimator = SizeEstimator.from_scale(mm_per_px, size_limits)
        rgb_image = load_image(image, self.metadata.white_level)
        predictions = self.detect(rgb_image, confidence)
        names = [self.classes[class_id] for class_id in predictions.class_id.tolist()]
        boxes = list(map(tuple, predictions.xyxy.tolist()))
        columns = (
            names,
            predictions.score.tolist(),
            boxes,
            _replace_nan_with_none(predictions.angle),
            predictions.uncertain.tolist(),
            predictions.reject.tolist(),
            _replace_nan_with_none(predictions.anomaly_score),
        )
        detections = [Detection(*row) for row in zip(*columns, strict=True)]
        if not size_estimator:
            return detections
        return [
            replace(detection, reject=detection.reject or bool(measurement.reasons), **measurement.size)
            for detection, measurement in zip(
                detections, size_estimator.measure_boxes(rgb_image, predictions.xyxy), strict=True
            )
        ]

    def detect(self, image: np.ndarray, confidence: float | None = None) -> Detections:
        thresholds = self.metadata.thresholds
        if confidence is None:
            return self.get_networks(image).detect(image, thresholds)
        candidates = thresholds.flag_candidates(self.predict_candidates(image))
        return candidates[candidates.score >= confidence]

    def predict_candidates(self, image: np.ndarray) -> Detections:
        return self.get_networks(image).predict_candidates(image)

    def predict_dataset_candidates(self, dataset: Dataset) -> list[Detections]:
        """Return each image's candidates, with the class IDs of `dataset`."""
        white_level = self.metadata.white_level
        if white_level:  # as on the line, also if a later batch has raised the source's level
            dataset = dataset.with_images([replace(record, white_level=white_level) for record in dataset])
        return [
            candidates.remap_classes(self.classes, dataset.classes)
            for candidates in predict_dataset(dataset, self.predict_candidates)
        ]

    def get_networks(self, image: np.ndarray) -> TwoStageDetector:
        """Return the loaded networks. The first call loads them, and times the runtimes on `image`."""
        with self._lock:
            if not self._networks:
                load_networks = cache(self._load_networks)
                self.runtime = self.runtime or runtimes.select_fastest_runtime(
                    self.usable_runtimes,
                    lambda name: load_networks(name).predict_candidates,
                    image,
                    self._model_bytes,
                    self._concurrency,
                )
                self._networks = attach_anomaly_scorers(
                    load_networks(self.runtime), self.runtime, self._metadata_map, self._concurrency
                )
                if self.runtime in runtimes.GPU_PROVIDERS:
                    self._networks = self._add_cpu_fallback(self._networks, self.runtime)
            return self._networks

    def _add_cpu_fallback(self, gpu_networks: TwoStageDetector, gpu_runtime: str) -> TwoStageDetector:
        """Fall back to the CPU if the GPU fails later, as when another program takes its memory."""
        cpu_runtime = runtimes.ONNX
        get_cpu_networks = cache(
            lambda: attach_anomaly_scorers(
                self._load_networks(cpu_runtime), cpu_runtime, self._metadata_map, self._concurrency
            )
        )

        def run_network(network_name: str, image: np.ndarray) -> np.ndarray:
            if self.runtime == gpu_runtime:
                with runtimes.suppress_gpu_errors(gpu_runtime):
                    return getattr(gpu_networks, network_name)(image)
                self.runtime = cpu_runtime
            return getattr(get_cpu_networks(), network_name)(image)

        return replace(
            gpu_networks,
            proposal_network=partial(run_network, "proposal_network"),
            crop_classifier=gpu_networks.crop_classifier and partial(run_network, "crop_classifier"),
            anomaly_scorer=gpu_networks.anomaly_scorer and partial(run_network, "anomaly_scorer"),
        )

    def _load_networks(self, runtime: str) -> TwoStageDetector:
        proposal_network = self._onnx_proposal_network if runtime == runtimes.ONNX else None
        return load_two_stage_detector(
            runtime, self._model_bytes, self._metadata_map, self.metadata, self._concurrency, proposal_network
        )


def _replace_nan_with_none(values: np.ndarray) -> list[float | None]:
    return [None if math.isnan(value) else value for value in values.tolist()]


def load_image(image: ImageLike, white_level: float | None = None) -> np.ndarray:
    if isinstance(image, np.ndarray):
        return images.to_rgb(image, white_level)
    if isinstance(image, Image.Image):
        return images.to_upright_rgb(image.copy(), white_level)
    if isinstance(image, bytes):
        return images.decode_image(image, white_level)
    try:
        return images.decode_image(Path(image).read_bytes(), white_level)
    except images.FileReadError as error:
        raise images.FileReadError(f"{image}: {error}.") from None
