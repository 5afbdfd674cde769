"""The default step count, the learning rate schedule and the optimizers."""

import math
from typing import Any

import torch
from timm.optim.muon import zeropower_via_newtonschulz

from sortline.models.recipe import DEFAULT_LEARNING_RATES, TrainingRecipe
from sortline.structures.dataset import Dataset
from sortline.training.settings import TrainParams

WARMUP_FRACTION = 0.05  # of the run
DECAY_START_FRACTION = 0.3  # of the run
FINAL_LR_FACTOR = 0.01  # of the learning rate


def compute_default_steps(train: Dataset) -> int:
    """Return the default number of training steps, which grows with the object and class counts."""
    dataset_complexity = sum(train.count_objects_by_class().values()) * max(1, len(train.classes) / 3)
    return min(max(10 * round(4 * math.sqrt(dataset_complexity)), 800), 8000)


def get_lr_factor(schedule: str, progress: float) -> float:
    """Return the learning rate multiplier at `progress` (0 to 1): linear warmup, then `schedule`'s decay."""
    decays = {
        "linear": (1 - progress) / (1 - DECAY_START_FRACTION),
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
        "step": FINAL_LR_FACTOR ** (math.floor(10 * progress) / 9),
    }
    return max(min(progress / WARMUP_FRACTION, 1, decays[schedule]), FINAL_LR_FACTOR)


def create_optimizer(network: Any, recipe: TrainingRecipe, params: TrainParams) -> torch.optim.Optimizer:
    name = params.optimizer or recipe.optimizer
    learning_rate = params.learning_rate or DEFAULT_LEARNING_RATES[name]
    trainable = [parameter for parameter in network.parameters() if parameter.requires_grad]
    # A depthwise layer has one input channel, so Muon has nothing to orthogonalize in it.
    orthogonal = {
        weight
        for weight in network.body.parameters()
        if name == "muon" and weight.ndim > 1 and weight.shape[1] > 1
    }
    groups: list[dict[str, Any]] = [
        {"params": [weight for weight in trainable if weight.ndim > 1 and weight not in orthogonal]},
        {"params": [weight for weight in trainable if weight.ndim <= 1], "weight_decay": 0.0},
        {"params": [weight for weight in trainable if weight in orthogonal], "orthogonal": True},
    ]
    if name == "sgd":
        return torch.optim.SGD(
            groups,
            learning_rate,
            params.momentum,
            weight_decay=params.weight_decay,
            nesterov=params.momentum > 0,
        )
    optimizer_class = {"muon": Muon, "adamw": torch.optim.AdamW, "adam": torch.optim.Adam}[name]
    return optimizer_class(
        groups, learning_rate, (params.momentum, 0.999), weight_decay=params.weight_decay, fused=True
    )


NEWTON_SCHULZ_COEFFICIENTS = [(3.4445, -4.775, 2.0315)]
NEWTON_SCHULZ_STEPS = 5


class Muon(torch.optim.AdamW):
    """Muon (Jordan et al. 2024) for the parameter groups marked `orthogonal`, and AdamW for the others.

    With its orthogonalized updates, a small network trains from scratch in a fraction of AdamW's steps. This
    version computes in float32: those in PyTorch and timm use bfloat16, which most CPUs only emulate.
    """

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in (group for group in self.param_groups if group.get("orthogonal")):
            learning_rate = group["lr"]
            momentum = group["betas"][0]
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                moments = self.state[weight]
                if not moments:
                    moments |= {"step": torch.zeros(()), "exp_avg": torch.zeros_like(weight)}
                nesterov = weight.grad.lerp(moments["exp_avg"].lerp_(weight.grad, 1 - momentum), momentum)
                update = zeropower_via_newtonschulz(
                    nesterov.flatten(1), NEWTON_SCHULZ_STEPS, NEWTON_SCHULZ_COEFFICIENTS, dtype=torch.float32
                )
                # Matches the update's RMS to AdamW's (Liu et al. 2025).
                scale = 0.2 * math.sqrt(max(update.shape))
                weight.mul_(1 - learning_rate * group["weight_decay"]).sub_(
                    update.reshape_as(weight), alpha=learning_rate * scale
                )
                weight.grad = None  # so that AdamW skips it
        super().step(closure)
