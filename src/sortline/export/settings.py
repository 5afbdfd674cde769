"""The `export` section of params.yaml."""

from pydantic import Field

from sortline.config import ParamsSection, UnitInterval


class ExportParams(ParamsSection):
    opset: int = Field(17, ge=16, le=20)
    tolerance: UnitInterval = 0.005
    max_loss: UnitInterval | None = 0.01
