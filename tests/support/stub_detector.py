"""An exported detector that needs no training. It detects 20 px red balls on a light belt."""

import onnx

from sortline.export.onnx_export import embed_metadata
from sortline.inference.detector import ModelMetadata
from sortline.inference.postprocessing import DecisionThresholds
from sortline.io.images import ResizeConfig

# Outputs a 22 px box at each local minimum of the smoothed green channel.
STUB_DETECTOR_GRAPH = """
<ir_version: 8, opset_import: ["" : 17]>
balls (uint8[1, height, width, 3] image) => (float[rows, 7] detections)
<int64[1] green = {1}, float level = {100}, int64[2] x_and_y = {3, 2},
 float[2, 7] spread = {1, 0, 1, 0, 0, 0, 0, 0, 1, 0, 1, 0, 0, 0}, float[7] offsets = {-11, -11, 11, 11, 0.9, 1, 0}>
{
    channel = Gather<axis = 3>(image, green)
    plane = Transpose<perm = [0, 3, 1, 2]>(channel)
    values = Cast<to = 1>(plane)
    smooth_x = AveragePool<kernel_shape = [1, 19], pads = [0, 9, 0, 9]>(values)
    smooth = AveragePool<kernel_shape = [19, 1], pads = [9, 0, 9, 0]>(smooth_x)
    negative = Neg(smooth)
    best_nearby = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(negative)
    is_best = Equal(negative, best_nearby)
    is_dark = Less(smooth, level)
    is_ball = And(is_best, is_dark)
    indices = NonZero(is_ball)
    positions = Gather(indices, x_and_y)
    columns = Cast<to = 1>(positions)
    detections = Gemm<transA = 1>(columns, spread, offsets)
}
"""


def write_stub_detector(directory):
    metadata = ModelMetadata(
        "balls", ["none", "ball"], DecisionThresholds([0.5, 0.5]), ResizeConfig(400, scale=1)
    )
    model = onnx.parser.parse_model(STUB_DETECTOR_GRAPH).SerializeToString()
    (directory / "balls.onnx").write_bytes(embed_metadata(model, metadata, {}))
    return directory / "balls.onnx"
