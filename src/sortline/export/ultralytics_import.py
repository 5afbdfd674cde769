"""Conversion of a user's Ultralytics detector to a Sortline ONNX model."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from sortline.errors import SortlineError
from sortline.export.onnx_export import embed_metadata, export_detector_to_onnx
from sortline.inference.detector import ModelMetadata
from sortline.inference.postprocessing import DecisionThresholds
from sortline.io.images import ResizeConfig
from sortline.models.network import to_float_nchw
from sortline.models.postprocessing import DetectorWithPostprocessing
from sortline.models.ultralytics_weights import load_ultralytics_model
from sortline.structures.class_names import normalize_name

# Ultralytics' defaults, so that the imported model behaves as it did there.
CONFIDENCE_THRESHOLD = 0.25
MAX_DETECTIONS = 300
DEFAULT_IMAGE_SIZE_PX = 640
NMS_IOU_THRESHOLD = 0.7  # for imported models only


class _UltralyticsAdapter(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        outputs = self.model(to_float_nchw(images)).transpose(1, 2)
        center = outputs[..., :2]
        size = outputs[..., 2:4]
        return torch.cat([center - size / 2, center + size / 2], dim=-1), outputs[..., 4:]


def convert_ultralytics_to_onnx(file: Path, opset: int, class_name_map: Mapping[str, str]) -> bytes:
    loaded = load_ultralytics_model(file)
    if loaded.task != "detect":
        raise SortlineError(f"{file} is a {loaded.task} model. Only detection models can be imported.")
    model = loaded.model.float().eval()
    head = model.model[-1]
    # Export the one-to-many branch of an NMS-free model, because it gives a score for every class.
    head.end2end = False
    head.export = True
    head.dynamic = True
    head.format = "onnx"
    size = loaded.overrides.get("imgsz", DEFAULT_IMAGE_SIZE_PX)
    normalized_name_map = {normalize_name(old): new for old, new in class_name_map.items()}
    class_names = [
        normalized_name_map.get(normalize_name(str(name)), str(name))
        for _, name in sorted(loaded.names.items())
    ]
    image_size = size if isinstance(size, int) else max(size)
    metadata = ModelMetadata(
        file.name,
        class_names,
        DecisionThresholds([CONFIDENCE_THRESHOLD] * len(class_names), per_class=True),
        ResizeConfig(image_size),
    )
    return embed_metadata(
        export_detector_to_onnx(
            DetectorWithPostprocessing(_UltralyticsAdapter(model), MAX_DETECTIONS, NMS_IOU_THRESHOLD), opset
        ),
        metadata,
        {},
    )
