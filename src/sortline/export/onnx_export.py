"""ONNX export. The graph maps a uint8 image of any size to detections, and the metadata holds the rest."""

import io
import logging
import tempfile
import warnings
from pathlib import Path

import onnx
import torch
from onnxruntime.quantization import quantize_dynamic

from sortline.inference.detector import METADATA_KEY, ModelMetadata
from sortline.models.checkpoint import Checkpoint
from sortline.models.postprocessing import DetectorWithPostprocessing


def export_checkpoint_to_onnx(checkpoint: Checkpoint, opset: int) -> tuple[bytes, bytes | None]:
    """Return the serialized ONNX models of the proposal network and the crop classifier (None if absent)."""
    proposal_onnx = export_detector_to_onnx(checkpoint.detector_with_postprocessing, opset)
    if not (checkpoint.crop_classifier and checkpoint.fusion):
        return proposal_onnx, None
    return proposal_onnx, export_crop_network_to_onnx(
        checkpoint.crop_classifier, checkpoint.fusion.crop_size, opset
    )


def export_detector_to_onnx(detector: DetectorWithPostprocessing, opset: int) -> bytes:
    dynamic_axes = {"image": {1: "height", 2: "width"}, "detections": {0: "count"}}
    return _export_module(detector, _make_dummy_input(64, 96), "detections", dynamic_axes, opset)


def export_crop_network_to_onnx(
    network: torch.nn.Module, crop_size: int, opset: int, dynamic_batch: bool = True
) -> bytes:
    """Export a crop classifier or an anomaly scorer as a serialized ONNX model.

    With `dynamic_batch=False` the batch size is fixed at 1, which avoids shape computations at run time.
    """
    dynamic_axes = {"image": {0: "count"}, "answers": {0: "count"}} if dynamic_batch else {}
    return _export_module(network, _make_dummy_input(crop_size, crop_size), "answers", dynamic_axes, opset)


def _make_dummy_input(height: int, width: int) -> torch.Tensor:
    return torch.full((1, height, width, 3), 128, dtype=torch.uint8)


def _export_module(
    network: torch.nn.Module,
    example_input: torch.Tensor,
    output_name: str,
    dynamic_axes: dict[str, dict[int, str]],
    opset: int,
) -> bytes:
    buffer = io.BytesIO()
    # With torch 2.16, `dynamo=True` takes 25 times as long, cannot export the proposal network in opset 17, which
    # older OpenVINO and TensorRT need, and produces a graph that drops rows of the network's output.
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            network,
            (example_input,),
            buffer,  # type: ignore[arg-type]
            dynamo=False,
            opset_version=opset,
            input_names=["image"],
            output_names=[output_name],
            dynamic_axes=dynamic_axes,
        )
    return buffer.getvalue()


def quantize_matmuls(model: bytes) -> bytes:
    """Apply dynamic INT8 quantization to the MatMul nodes of the transformer `model`.

    The weights use 7 bits (`reduce_range`) to prevent accumulator overflow on a CPU without VNNI.
    """
    with tempfile.TemporaryDirectory() as directory:
        output_path = Path(directory, "int8.onnx")
        # It recommends preprocessing, which has no benefit here, through the root logger.
        root_filter = logging.Filter("sortline")
        logging.root.addFilter(root_filter)
        try:
            quantize_dynamic(
                onnx.load_from_string(model), output_path, ["MatMul"], per_channel=True, reduce_range=True
            )
        finally:
            logging.root.removeFilter(root_filter)
        return output_path.read_bytes()


def append_head(model: bytes, head: torch.nn.Module, in_features: int, opset: int) -> bytes:
    """Append `head` to the ONNX `model`, whose output has shape (1, `in_features`)."""
    head_model = onnx.load_from_string(_export_module(head, torch.zeros(1, in_features), "scores", {}, opset))
    head_model = onnx.compose.add_prefix(head_model, "head/")
    merged = onnx.compose.merge_models(onnx.load_from_string(model), head_model, [("answers", "head/image")])
    return bytes(merged.SerializeToString())


def embed_metadata(model: bytes, metadata: ModelMetadata, extra_entries: dict[str, str]) -> bytes:
    graph = onnx.load_from_string(model)
    onnx.helper.set_model_props(graph, {METADATA_KEY: metadata.to_json(), **extra_entries})
    return bytes(graph.SerializeToString())
