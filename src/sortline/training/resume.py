"""The saved state from which an interrupted run resumes, and ends with identical weights."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar

from safetensors import safe_open
from safetensors.torch import save
from torch import nn
from torch.optim import Optimizer

from sortline.io.files import path_exists, write_bytes
from sortline.io.serialization import from_stored_dict, to_stored_dict
from sortline.models.checkpoint import get_cpu_state_dict


@dataclass
class TrainingState:
    step: int = 0
    seconds: float = 0.0
    progress: float = 0.0  # from 0 to 1
    plateau_step: int | None = None  # the step at which validation mAP stopped improving
    losses: dict[str, float] = field(default_factory=dict)  # summed since the last point of the curve
    curve: list[dict[str, float]] = field(default_factory=list)
    # Sampling weights: classes with a low validation AP are sampled more often.
    class_weights: list[float] = field(default_factory=list)

    STORED_NAMES: ClassVar = {"plateau_step": "levelled_at"}


@dataclass(frozen=True)
class ResumeFile:
    path: Path
    fingerprint: str  # of the data, settings and code; a state with another fingerprint is never restored

    def with_name_suffix(self, name: str) -> ResumeFile:
        """Return the resume file of the network `name` in the same run."""
        return replace(self, path=self.path.with_stem(f"{self.path.stem}-{name}"))

    def remove_all(self) -> None:
        for path in self.path.parent.glob(f"{self.path.stem}*{self.path.suffix}"):
            path.unlink()

    def save_state(self, state: TrainingState, weights: nn.Module, optimizer: Optimizer) -> None:
        tensors = {f"weights/{name}": tensor for name, tensor in get_cpu_state_dict(weights).items()}
        for index, moments in optimizer.state_dict()["state"].items():
            tensors |= {f"{index}/{name}": tensor.cpu().contiguous() for name, tensor in moments.items()}
        write_bytes(
            self.path, save(tensors, {"inputs": self.fingerprint, "state": json.dumps(to_stored_dict(state))})
        )

    def restore_state(self, weights: nn.Module, optimizer: Optimizer) -> TrainingState:
        if not path_exists(self.path):
            return TrainingState()
        with safe_open(self.path, "pt") as file:
            if file.metadata()["inputs"] != self.fingerprint:
                return TrainingState()
            state = from_stored_dict(TrainingState, json.loads(file.metadata()["state"]))
            groups: dict[str, dict] = {}
            for key in file.keys():  # noqa: SIM118 (not a dict)
                group, _, name = key.partition("/")
                # Copied, since Windows cannot replace a file that is still memory-mapped.
                groups.setdefault(group, {})[name] = file.get_tensor(key).clone()
        weights.load_state_dict(groups.pop("weights"))
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        for index, moments in groups.items():
            # The fused optimizer reads memory in order, so moments need their parameter's memory layout.
            parameter = parameters[int(index)]
            moments |= {
                name: parameter.detach().clone().copy_(moment)
                for name, moment in moments.items()
                if moment.shape == parameter.shape
            }
        optimizer.load_state_dict(
            optimizer.state_dict() | {"state": {int(index): moments for index, moments in groups.items()}}
        )
        return state
