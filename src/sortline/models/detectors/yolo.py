"""Ultralytics' nano detectors: the base models of the papers, and the baselines for comparison."""

from ultralytics.nn.modules import Detect, v10Detect

from sortline.models.backbones.yolo import (
    OUTPUT_CHANNELS,
    YoloBody,
    build_yolo11_layers,
    build_yolo26_layers,
    build_yolov10_layers,
)
from sortline.models.heads.ultralytics_head import YoloHead, build_yolo_network
from sortline.models.network import DetectionNetwork, ModelSpec


def build_yolo11_head(spec: ModelSpec) -> YoloHead:
    return YoloHead(Detect(len(spec.classes), ch=OUTPUT_CHANNELS))


def build_yolo11n(spec: ModelSpec, _pretrained: bool | str) -> DetectionNetwork:
    return build_yolo_network(YoloBody(build_yolo11_layers()), build_yolo11_head(spec))


def build_yolo26n(spec: ModelSpec, _pretrained: bool | str) -> DetectionNetwork:
    return build_yolo_network(
        YoloBody(build_yolo26_layers()),
        YoloHead(Detect(len(spec.classes), 1, end2end=True, ch=OUTPUT_CHANNELS)),
    )


def build_yolov10n(spec: ModelSpec, _pretrained: bool | str) -> DetectionNetwork:
    return build_yolo_network(
        YoloBody(build_yolov10_layers()), YoloHead(v10Detect(len(spec.classes), OUTPUT_CHANNELS))
    )
