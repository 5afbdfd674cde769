"""The `eed` section of params.yaml."""

from typing import Literal

from pydantic import Field

from sortline.config import ParamsSection


class EedParams(ParamsSection):
    mode: Literal["ours", "paper", "none"] = "ours"
    paste: int = Field(6, ge=0, le=100)
    strangers: float = Field(1.5, ge=0, le=20)
    rotate: bool = True
    backgrounds: str | None = None
    scenes: int = Field(1800, ge=1, le=100_000)
