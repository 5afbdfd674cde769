"""The `register` and `retrain` sections of params.yaml, and the location of the registry."""

from pydantic import Field

from sortline.config import ParamsSection, PositiveFloat, UnitInterval

TRACKING_URI_ENV_VAR = "MLFLOW_TRACKING_URI"
DATABASE_FILENAME, ARTIFACTS_DIRECTORY = "mlflow.db", "mlartifacts"  # in the project, without a server


class RegisterParams(ParamsSection):
    name: str = Field("sortline", pattern=r"^[^/:%@]+$")
    approval: bool = False
    min_map50: UnitInterval = 0.1
    min_class_ap50: dict[str, UnitInterval] = {}
    min_slice_map50: UnitInterval = 0
    max_latency_ms: PositiveFloat | None = None
    margin: UnitInterval = 0.02


class RetrainParams(ParamsSection):
    webhook: str | None = Field(None, pattern="^https?://")
    unlabelled: str | None = None
