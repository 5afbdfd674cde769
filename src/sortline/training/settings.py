"""The `anchors` and `train` sections of params.yaml."""

from typing import Annotated, Any, Literal

from pydantic import Field, ValidationInfo, field_validator, model_validator

from sortline.config import ParamsSection, PositiveFloat, PositiveInt, UnitInterval
from sortline.errors import format_choice_hint
from sortline.models.recipe import TrainingRecipe
from sortline.models.variants import ATTENTION_NAMES, MODEL_VARIANTS, ArchitectureFlags


class AnchorsParams(ParamsSection):
    count: int = Field(9, ge=1, le=30)
    long_side: int | None = Field(None, ge=32, le=16384)
    crop: int | None = Field(None, ge=64, le=16384, multiple_of=32)
    backbone: Literal["plain", "mobilenet"] | None = None
    width: float = Field(1, ge=0.1, le=1)
    grader: int | None = Field(None, ge=0, le=512, multiple_of=32)
    fps: PositiveFloat | None = None
    measure: bool = True


class TrainParams(ParamsSection):
    model: Literal[tuple(MODEL_VARIANTS)] = "sortnet"  # type: ignore[valid-type]
    switches: dict[str, Annotated[bool | str, Field(union_mode="left_to_right")]] = {}
    pretrained: bool | str = Field(True, union_mode="left_to_right")
    weights: str | None = None
    steps: PositiveInt | None = None
    epochs: PositiveInt | None = None
    minutes: PositiveFloat | None = None
    batch: int | None = Field(None, ge=2, le=1024)
    optimizer: Literal["muon", "adamw", "adam", "sgd"] | None = None
    learning_rate: PositiveFloat | None = None
    schedule: Literal["linear", "cosine", "step"] = "linear"
    momentum: float = Field(0.9, ge=0, lt=1)
    weight_decay: UnitInterval = 0.05
    mosaic: UnitInterval = 0
    augment: dict[str, dict[str, Any] | None] = {}
    seed: int = Field(0, ge=0, lt=2**32)
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    devices: PositiveInt = 1
    nodes: PositiveInt = 1

    @field_validator("switches")
    @classmethod
    def _check_switches(cls, switches: ArchitectureFlags, info: ValidationInfo) -> ArchitectureFlags:
        model = info.data.get("model", "sortnet")
        valid_switches = MODEL_VARIANTS[model].switches
        for name, value in switches.items():
            if name not in valid_switches:
                hint = format_choice_hint(name, valid_switches) if valid_switches else "It has none"
                raise ValueError(f"{model} has no switch '{name}'. {hint}")
            choices = ATTENTION_NAMES if name == "attention" else (True, False)
            if value not in choices:
                raise ValueError(
                    f"{name} must be one of {', '.join(map(str, choices)).lower()}, got {value!r}"
                )
        return switches

    @model_validator(mode="after")
    def _check_combination(self) -> TrainParams:
        if self.steps and self.epochs:
            raise ValueError(
                f"set steps or epochs, and the other to null; got steps={self.steps} and epochs={self.epochs}"
            )
        batch_size = self.batch or TrainingRecipe.batch_size
        process_count = self.devices * self.nodes
        if batch_size % process_count or batch_size < 2 * process_count:
            raise ValueError(
                "batch must be a multiple of devices × nodes, with at least 2 for each; "
                f"got batch={batch_size}, devices={self.devices} and nodes={self.nodes}"
            )
        return self
