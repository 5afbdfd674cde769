"""The promotion gate's decision about a model version, and its reasons."""

from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from sortline.io.files import read_json, write_json
from sortline.registry.history import format_current_time

PromotionOutcome = Literal["promoted", "awaiting approval", "not promoted", "experiment"]


@dataclass(frozen=True)
class GateCheck:
    passed: bool
    reason: str
    advice: str = ""  # the remedy if the check failed


@dataclass
class PromotionDecision:
    outcome: PromotionOutcome
    reasons: list[str] = field(default_factory=list)
    version: int | None = None
    champion: int | None = None
    warnings: list[str] = field(default_factory=list)  # independent of the outcome
    needs_attention: bool = False  # nothing changes until the user acts
    time: str = field(default_factory=format_current_time)

    @property
    def headline(self) -> str:
        if self.outcome == "experiment":
            if self.champion:
                return f"Version {self.champion} is the champion."
            return "The model on the line is unchanged."
        if self.outcome == "promoted":
            return f"Version {self.version} is the champion."
        champion_status = (
            f"version {self.champion} stays on the line" if self.champion else "there is no champion yet"
        )
        return f"Version {self.version} is {self.outcome}; {champion_status}."

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"headline": self.headline}

    def to_file(self, path: Path) -> None:
        write_json(path, self.to_json())

    @classmethod
    def from_file(cls, path: Path) -> PromotionDecision:
        document = read_json(path)
        return cls(
            **{
                data_field.name: document[data_field.name]
                for data_field in fields(cls)
                if data_field.name in document
            }
        )
