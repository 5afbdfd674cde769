"""MoLi-Net, for herbs: YOLO11n with DSConv, MobileAttn and LightAttn."""

from sortline.models.backbones.yolo import DOWNSAMPLING_CHANNELS, LayersByIndex, YoloBody, build_yolo11_layers
from sortline.models.detectors.yolo import build_yolo11_head
from sortline.models.heads.ultralytics_head import build_yolo_network
from sortline.models.layers.light_attn import LightAttn
from sortline.models.layers.mobile_attn import MobileAttn
from sortline.models.layers.separable_conv import build_separable_conv
from sortline.models.network import DetectionNetwork, ModelSpec


def build_molinet(spec: ModelSpec, _pretrained: bool | str) -> DetectionNetwork:
    layers = build_yolo11_layers()
    after: LayersByIndex = {}
    if spec.switches["dsconv"]:
        layers |= {
            index: build_separable_conv(*channels, stride=2)
            for index, channels in DOWNSAMPLING_CHANNELS.items()
            if index > 1
        }
    if spec.switches["mobile_attn"]:
        after[4] = MobileAttn(128)
    if spec.switches["light_attn"]:
        after[16] = LightAttn(64)
    return build_yolo_network(YoloBody(layers, after), build_yolo11_head(spec))
