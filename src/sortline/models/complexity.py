"""Model complexity at inference: parameter count and GFLOPs."""

from typing import TypedDict

import torch
from torch.utils.flop_counter import FlopCounterMode

from sortline.io.images import INPUT_SIZE_DIVISOR
from sortline.models.crop_classifier import CropClassifier
from sortline.models.factory import create_model
from sortline.models.network import DetectionNetwork, ModelSpec
from sortline.models.variants import MODEL_VARIANTS, AblationRow
from sortline.structures.plan import TrainingPlan


class ModelComplexity(TypedDict):
    parameters: int
    gflops: float
    classes: int
    side: int
    published_parameters: int | None
    published_gflops: float | None


def count_parameters(network: DetectionNetwork | CropClassifier | None) -> int:
    def count_module_parameters(module: torch.nn.Module) -> int:
        return sum(parameter.numel() for parameter in module.parameters())

    if isinstance(network, DetectionNetwork):
        return count_module_parameters(network) - sum(
            map(count_module_parameters, network.head.get_training_only_modules())
        )
    return count_module_parameters(network) if network else 0


def compute_gflops(network: DetectionNetwork | CropClassifier, width: int, height: int) -> float:
    """Return GFLOPs as the papers count them: 2 × the multiply-adds of convolutions and matrix products."""
    shape = (1, *(size + -size % INPUT_SIZE_DIVISOR for size in (height, width)), 3)
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        network.eval()(torch.zeros(shape, dtype=torch.uint8))
    return counter.get_total_flops() / 1e9


def measure_model_complexity(model_name: str, row: AblationRow | None = None) -> ModelComplexity:
    """Measure a model at its paper's class count and input size, and return that with the published values."""
    variant = MODEL_VARIANTS[model_name]
    row = row or variant.published_row or AblationRow({})
    plan = TrainingPlan(variant.image_size, variant.image_size, [8], [[32, 32]] * 9, 1, 100)
    network = create_model(ModelSpec(model_name, [""] * variant.num_classes, plan, row.switches))
    return {
        "parameters": count_parameters(network),
        "gflops": round(compute_gflops(network, variant.image_size, variant.image_size), 2),
        "classes": variant.num_classes,
        "side": variant.image_size,
        "published_parameters": None if row.parameter_count is None else round(row.parameter_count),
        "published_gflops": row.gflops,
    }
