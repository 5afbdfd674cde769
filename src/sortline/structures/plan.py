"""The input sizes, architecture and training settings that the `anchors` stage selects."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

from sortline.io.images import ResizeConfig
from sortline.io.serialization import from_stored_dict


@dataclass(frozen=True)
class CropClassifierPlan:
    crop_size: int  # pixels
    backbone: str
    width: float = 1
    item_fraction: float = 1  # fraction of the items that can be classified at `anchors.fps`

    STORED_NAMES: ClassVar = {"crop_size": "side", "item_fraction": "share"}


@dataclass(frozen=True)
class TrainingPlan:
    long_side: int
    crop: int
    strides: list[int]
    anchors: list[list[float]]  # width and height at the model's input, smallest first
    mean_best_iou: float
    max_detections: int  # per image
    oriented: list[int] = field(default_factory=list)  # the classes whose axis is predicted
    scale: float | None = None  # see `ResizeConfig`
    wide_crop: int | None = None  # crop size for some steps, if a few objects are too long for `crop`
    half_scale: bool = False  # for very long objects: compute stride 32 from the half-size image
    tile: int | None = None  # see `ResizeConfig`
    overlap: int = 0
    backbone: str = "mobilenet"  # a name in `sortnet.BACKBONES`
    width: float = 1  # width multiplier: the fraction of backbone channels to keep
    crop_classifier: CropClassifierPlan | None = None
    # False if the `anchors.fps` budget excludes anomaly scoring, or its slower DINOv2 network.
    anomaly_score: bool = True
    dinov2: bool = True
    paste: bool = True
    has_belt_images: bool = True  # False if all images come from class directories
    # Names of the albumentations transforms that degrade classification or localization.
    harmful_class_transforms: list[str] = field(default_factory=list)
    harmful_box_transforms: list[str] = field(default_factory=list)
    # Factors that match single-object images to the size and brightness of items on the line.
    single_object_zoom: float = 1
    single_object_gain: float = 1

    STORED_NAMES: ClassVar = {
        "crop_classifier": "grader",
        "has_belt_images": "knows_belt",
        "harmful_class_transforms": "harm_classes",
        "harmful_box_transforms": "harm_boxes",
    }

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> TrainingPlan:
        values = {
            key: value for key, value in stored.items() if key not in ("few_labels", "shrink")
        }  # format 1
        if values.get("grader"):
            values["grader"] = from_stored_dict(CropClassifierPlan, values["grader"])
        return from_stored_dict(cls, values)

    @property
    def sizing(self) -> ResizeConfig:
        return ResizeConfig(self.long_side, self.scale, self.tile, self.overlap)
