"""The `evaluate` section of params.yaml."""

from typing import Literal

from pydantic import Field, model_validator

from sortline.config import NameList, ParamsSection, PositiveFloat, UnitInterval
from sortline.inference.orderliness import Orderliness


class OrderlinessParams(ParamsSection):
    reference: str | None = None
    direction: float | None = Field(None, ge=-360, le=360)
    limits: tuple[PositiveFloat, PositiveFloat] | None = None
    rule: Literal["axis", "position"] = "axis"

    @model_validator(mode="after")
    def _check_combination(self) -> OrderlinessParams:
        if self.reference and self.direction is not None:
            raise ValueError(
                "set reference or direction, and the other to null; "
                f"got reference={self.reference!r} and direction={self.direction:g}"
            )
        if self.limits and self.limits[0] >= self.limits[1]:
            raise ValueError(f"put the lower limit first, got limits={list(self.limits)}")
        return self

    def to_orderliness(self) -> Orderliness | None:
        """Return the orderliness rule, or None if neither `reference` nor `direction` is set."""
        return Orderliness(**self.model_dump()) if self.reference or self.direction is not None else None


class EvaluateParams(ParamsSection):
    reject: NameList = []
    max_passed: float | None = Field(None, gt=0, lt=1)
    max_flagged: float | None = Field(0.01, gt=0, lt=0.5)
    dinov2: bool = True
    uncertain_below: UnitInterval = 0.8
    resamples: int = Field(1000, ge=100, le=100_000)
    orderliness: OrderlinessParams = OrderlinessParams()

    @model_validator(mode="after")
    def _check_reject_classes(self) -> EvaluateParams:
        if self.max_passed and not self.reject:
            raise ValueError(f"max_passed={self.max_passed} needs the classes to reject, in evaluate.reject")
        return self
