"""Splitting an ONNX graph after its last learned layers, so that only they run in FP16.

Box decoding and non-maximum suppression (NMS) work in pixels. FP16 overflows on areas over 256 px squared,
and rounds a box that NMS has offset by up to 16 px.
"""

import onnx
from onnx.utils import Extractor

LEARNED_OP_TYPES = ("Conv", "ConvTranspose", "Gemm")


def split_after_layers(model: bytes) -> tuple[bytes, bytes]:
    """Return the learned layers and the post-processing, whose inputs are the layers' outputs in order."""
    inferred_model = onnx.shape_inference.infer_shapes(model)
    graph = inferred_model.graph
    layer_values: set[str] = set()
    for node in reversed(graph.node):
        if node.op_type in LEARNED_OP_TYPES or layer_values.intersection(node.output):
            layer_values.update(node.input, node.output)
    inputs = [value.name for value in graph.input]
    outputs = [value.name for value in graph.output]
    input_dependent_values = set(inputs)  # each part keeps its own copy of the constants
    postprocessing_values = set(outputs)
    for node in graph.node:
        if input_dependent_values.intersection(node.input):
            input_dependent_values.update(node.output)
        if node.op_type == "Shape" and node.input[0] in layer_values:  # so the feature map stays on the GPU
            layer_values.update(node.output)
        if layer_values.isdisjoint(node.output):
            postprocessing_values.update(node.input)
    boundary_values = sorted(layer_values & input_dependent_values & postprocessing_values)
    extractor = Extractor(inferred_model)
    layers = extractor.extract_model(inputs, boundary_values)
    postprocessing = extractor.extract_model(boundary_values, outputs)
    return layers.SerializeToString(), postprocessing.SerializeToString()
