"""Loading of Ultralytics .pt weights. These pickles can execute code, so only user-specified files are loaded."""

from pathlib import Path
from typing import Any

from ultralytics import YOLO

from sortline.errors import SortlineError
from sortline.io.files import is_regular_file
from sortline.models.network import DetectionNetwork

HEAD_KEY_PREFIX = "model.23."


def load_ultralytics_model(file: Path) -> Any:
    # Ultralytics would download a missing file that has the name of one of its released models.
    if not is_regular_file(file):
        raise SortlineError(f"{file} does not exist. Give an Ultralytics .pt file.")
    try:
        return YOLO(file)
    except Exception as error:  # unpickling can raise anything
        raise SortlineError(f"{file} is not an Ultralytics model ({error}). Give its best.pt.") from None


def copy_matching_weights(network: DetectionNetwork, weights: dict[str, Any]) -> int:
    """Copy each layer of `weights` that matches `network` in name and shapes. Return the parameter count copied."""
    state_dict = network.state_dict()
    renamed = {
        key.replace(HEAD_KEY_PREFIX, "head.detect.", 1)
        if key.startswith(HEAD_KEY_PREFIX)
        else f"body.{key}": tensor
        for key, tensor in weights.items()
    }
    # A convolution and its batch norm are copied together or not at all.
    mismatched = {
        _get_layer_name(key)
        for key, tensor in renamed.items()
        if key not in state_dict or state_dict[key].shape != tensor.shape
    }
    matching = {key: tensor for key, tensor in renamed.items() if _get_layer_name(key) not in mismatched}
    network.load_state_dict(matching, strict=False)
    return sum(parameter.numel() for name, parameter in network.named_parameters() if name in matching)


def _get_layer_name(key: str) -> str:
    return key.rpartition(".")[0].removesuffix(".bn").removesuffix(".conv")


def load_pretrained_weights(network: DetectionNetwork, file: Path) -> int:
    copied_count = copy_matching_weights(network, load_ultralytics_model(file).model.float().state_dict())
    if not copied_count:
        raise SortlineError(
            f"No layer of {file} (train.weights) matches train.model. "
            "Give weights of its base model, or unset train.weights."
        )
    return copied_count
