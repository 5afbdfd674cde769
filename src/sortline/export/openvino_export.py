"""OpenVINO IR export, and INT8 post-training quantization with NNCF."""

import contextlib
import io
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import openvino

from sortline.inference.runtimes import get_openvino_core

WEIGHTED_OP_TYPES = ("Convolution", "GroupConvolution", "MatMul")


def save_model(graph: Any, xml_path: Path, metadata_json: str) -> tuple[bytes, bytes]:
    """Save `graph` with `metadata_json` as OpenVINO IR, and return the contents of the .xml and .bin files."""
    # OpenVINO and NNCF name nodes with a process-wide counter. Renaming them makes the files reproducible.
    graph = openvino.Model(graph.get_results(), graph.get_parameters(), "sortline")
    for index, node in enumerate(graph.get_ordered_ops()):
        node.set_friendly_name(f"{node.get_type_name()}_{index}")
    graph.set_rt_info(metadata_json, "sortline")
    xml_path.parent.mkdir(parents=True, exist_ok=True)
    openvino.save_model(graph, xml_path, compress_to_fp16=False)
    return xml_path.read_bytes(), xml_path.with_suffix(".bin").read_bytes()


def quantize_model(model: bytes, calibration_images: Sequence[np.ndarray]) -> Any:
    """Quantize the ONNX `model` to INT8, calibrating the activation ranges on preprocessed training images."""
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # NNCF makes it probe for CUDA
    import nncf

    nncf.set_log_level(logging.ERROR)
    graph = get_openvino_core().read_model(model)
    # Full 8-bit weights overflow on a CPU without VNNI, and the file must be accurate on any CPU.
    advanced = nncf.AdvancedQuantizationParameters(overflow_fix=nncf.OverflowFix.ENABLE)
    # Depthwise layers have the largest quantization error, and OpenVINO runs them no faster as INT8.
    ignored_scope = nncf.Scope(
        names=_find_postprocessing_nodes(graph), types=["GroupConvolution"], validate=False
    )
    with contextlib.redirect_stdout(io.StringIO()):
        return nncf.quantize(
            graph,
            nncf.Dataset([_add_min_max_pixels(image)[None] for image in calibration_images]),
            preset=nncf.QuantizationPreset.MIXED,
            subset_size=len(calibration_images),
            ignored_scope=ignored_scope,
            advanced_parameters=advanced,
        )


def _add_min_max_pixels(image: np.ndarray) -> np.ndarray:
    """Return a copy of `image` with a 0 and a 255 pixel, so that the input is never clipped or rescaled."""
    image = image.copy()
    image[-1, -2:] = [[0], [255]]
    return image


def _find_postprocessing_nodes(graph: Any) -> list[str]:
    """Return the names of the nodes after the last weighted layers.

    They are not quantized, because pixel coordinates and scores cannot use the same 8-bit range.
    """
    network_nodes: set[str] = set()
    for node in reversed(graph.get_ordered_ops()):
        if node.get_type_name() in WEIGHTED_OP_TYPES or node.get_friendly_name() in network_nodes:
            network_nodes.add(node.get_friendly_name())
            network_nodes.update(value.get_node().get_friendly_name() for value in node.input_values())
    return [
        node.get_friendly_name() for node in graph.get_ops() if node.get_friendly_name() not in network_nodes
    ]
