"""The `scan`, `ingest`, `qc` and `split` sections of params.yaml."""

import re
from pathlib import Path
from typing import Literal

from pydantic import (
    Field,
    field_validator,
)

from sortline.config import NameList, ParamsSection, PositiveFloat, UnitInterval

DEMO_SOURCE = "datasets/demo"
DEMO_SCENES = {DEMO_SOURCE: "walnuts"} | {
    f"{DEMO_SOURCE}-{name}": name for name in ("strands", "cocoons", "herbs")
}


class ScanParams(ParamsSection):
    settle_seconds: float = Field(2, ge=0, le=3600)


class IngestParams(ParamsSection):
    source: str = DEMO_SOURCE
    sixth_column: Literal["auto", "degrees", "radians", "confidence", "id"] = "auto"
    rename: dict[str, str] = {}
    ignore: NameList = []

    @property
    def demo_scene(self) -> str | None:
        return DEMO_SCENES.get(Path(self.source).as_posix())


class QcParams(ParamsSection):
    second_labels: str | None = None
    corrections: str = "datasets/corrections"
    directed_angles: bool = False
    reconcile_degrees: PositiveFloat = 5
    min_found_by_both: UnitInterval = 0.8
    min_kappa: UnitInterval = 0.6
    max_angle_mean: PositiveFloat = 10
    max_set_aside: UnitInterval = 0.1
    keep_empty_photos: bool = False


class SplitParams(ParamsSection):
    """The split ratio: `val` and `test` are fractions of the images, and train gets the rest."""

    file: str | None = None
    group: str | None = None
    val: float = Field(0.15, gt=0, lt=0.5)
    test: float = Field(0.15, gt=0, lt=0.5)

    @field_validator("group")
    @classmethod
    def _validate_group_pattern(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise ValueError(f"it is not a regular expression ({error})") from None
        return pattern
