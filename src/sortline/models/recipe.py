"""Per-model defaults of the training hyperparameters."""

from dataclasses import dataclass

DEFAULT_LEARNING_RATES = {"muon": 0.015, "adamw": 0.003, "adam": 0.003, "sgd": 0.003}


@dataclass(frozen=True)
class TrainingRecipe:
    optimizer: str = "adamw"
    batch_size: int = 8
    step_multiplier: float = 1  # training steps, as a multiple of `training.optim.compute_default_steps`
