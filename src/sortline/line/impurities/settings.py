"""Settings of impurity detection, and the JSON file that `sortline fit-impurities` writes."""

import json
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path

from sortline.errors import SortlineError, format_choice_hint
from sortline.io.files import check_format_version, decode_text, write_json

SETTINGS_FORMAT_VERSION = 2
IMPURITY_STEPS = (
    "background", "shadows", "fusion", "morphology", "screening", "boundary", "staged-nms", "sb-iou",
    "hits", "adaptive", "looks",
)  # fmt: skip


@dataclass(frozen=True)
class ImpuritySettings:
    """Lengths and areas are in pixels of the full-size frame. Field names are JSON keys."""

    threshold: float = 7.0  # in standard deviations of the background
    coarse_weight: float = 0.5
    fine_weight: float = 0.5
    shadow: float = 0.5  # maximum fraction of the brightness that a shadow removes
    shrink: int = 2  # downscaling factor of the frame
    min_area: float = 80
    max_area: float = 60_000
    max_aspect: float = 25
    min_fill: float = 0.04
    min_rotated_fill: float = 0.2
    min_edge: float = 0.15  # see `compute_edge_sharpness`
    hits: int = 3  # detections that confirm a foreground track
    # A detection explains its foreground only if its score is at least base_score + caution × (1 − class precision),
    base_score: float = 0.0
    caution: float = 0.0
    max_oddness: float = 1.4  # and its anomaly score is at most this
    precision: dict[str, float] = field(default_factory=dict)
    without: tuple[str, ...] = ()  # disabled steps, from `IMPURITY_STEPS`

    def __post_init__(self) -> None:
        for step in self.without:
            if step not in IMPURITY_STEPS:
                raise SortlineError(
                    f"The impurity module has no step '{step}'. {format_choice_hint(str(step), IMPURITY_STEPS)}"
                )
        numeric_names = [setting.name for setting in fields(self) if setting.type in (int, float)]
        numeric_values = {name: getattr(self, name) for name in numeric_names}
        for name, value in (numeric_values | dict(self.precision)).items():
            if not isinstance(value, int | float) or not 0 <= value < 1e12:
                raise SortlineError(f"The impurity setting {name} must be a number from 0 up, not {value!r}.")
        if self.shrink < 1 or self.shadow >= 1:
            raise SortlineError(
                "The impurity setting shrink must be at least 1, and shadow must be under 1, "
                f"got shrink={self.shrink!r} and shadow={self.shadow!r}."
            )

    def is_step_enabled(self, step: str) -> bool:
        return step not in self.without

    def explains_foreground(self, class_name: str, score: float, anomaly_score: float) -> bool:
        min_score = self.base_score + self.caution * (
            1 - self.precision.get(class_name, 1)
        ) * self.is_step_enabled("adaptive")
        return score >= min_score and not self.is_anomalous(anomaly_score)

    def is_anomalous(self, anomaly_score: float) -> bool:
        """Return whether `anomaly_score` indicates a foreign object rather than a defective item."""
        return anomaly_score > self.max_oddness and self.is_step_enabled("looks")

    def save(self, path: Path) -> None:
        write_json(path, {"format": SETTINGS_FORMAT_VERSION, **asdict(self)})

    @classmethod
    def load(cls, path: Path) -> ImpuritySettings:
        try:
            stored = dict(json.loads(decode_text(path.read_bytes(), str(path))))
            version = stored.pop("format", SETTINGS_FORMAT_VERSION)
            check_format_version(version, SETTINGS_FORMAT_VERSION, path)
            if version == 1:  # `max_oddness` and `palette` configured the color and size check of format 1
                stored.pop("max_oddness", None)
                stored["without"] = [step for step in stored.get("without", ()) if step != "palette"]
            valid_names = [setting.name for setting in fields(cls)]
            for name in stored.keys() - valid_names:
                raise SortlineError(
                    f"{path}: '{name}' is not a setting. {format_choice_hint(name, valid_names)}"
                )
            return cls(without=tuple(stored.pop("without", ())), **stored)
        except (ValueError, TypeError) as error:
            raise SortlineError(
                f"{path} is not a valid file of `sortline fit-impurities` ({error}). Correct it."
            ) from None
