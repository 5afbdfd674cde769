"""Checkpoint saving and loading: safetensors weights and a JSON config, without pickle."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from safetensors.torch import load_file, save
from torch import Tensor, nn

from sortline.inference.second_stage import StageFusion, TwoStageDetector
from sortline.io.files import check_format_version, read_json, write_bytes, write_json
from sortline.io.serialization import from_stored_dict, to_stored_dict
from sortline.models.crop_classifier import CropClassifier
from sortline.models.factory import create_crop_classifier, create_model
from sortline.models.network import DetectionNetwork, ModelSpec
from sortline.models.postprocessing import DetectorWithPostprocessing, ScoreCalibration, add_postprocessing
from sortline.structures.plan import TrainingPlan

CHECKPOINT_FORMAT_VERSION = 2
CHECKPOINT_WEIGHTS_FILENAME = "weights.safetensors"
CLASSIFIER_KEY_PREFIX = "grader."


@dataclass(frozen=True)
class Checkpoint:
    spec: ModelSpec
    proposal_network: DetectionNetwork
    calibration: ScoreCalibration = field(default_factory=ScoreCalibration)
    crop_classifier: CropClassifier | None = None
    fusion: StageFusion | None = None

    @property
    def detector_with_postprocessing(self) -> DetectorWithPostprocessing:
        return add_postprocessing(self.proposal_network, self.spec, self.calibration)

    def build_two_stage_detector(self) -> TwoStageDetector:
        """Return a `TwoStageDetector` that runs the networks in PyTorch."""
        run_classifier = self.crop_classifier.run_inference if self.crop_classifier else None
        return TwoStageDetector(
            self.detector_with_postprocessing.run_inference,
            self.spec.plan.sizing,
            len(self.spec.classes),
            run_classifier,
            self.fusion,
        )


def get_cpu_state_dict(module: nn.Module, prefix: str = "") -> dict[str, Tensor]:
    return {prefix + name: tensor.detach().cpu().contiguous() for name, tensor in module.state_dict().items()}


def save_checkpoint(directory: Path, checkpoint: Checkpoint) -> None:
    weights = get_cpu_state_dict(checkpoint.proposal_network)
    if checkpoint.crop_classifier:
        weights |= get_cpu_state_dict(checkpoint.crop_classifier, CLASSIFIER_KEY_PREFIX)
    write_bytes(directory / CHECKPOINT_WEIGHTS_FILENAME, save(weights))
    fitted_params = {
        "calibration": to_stored_dict(checkpoint.calibration),
        "fusion": to_stored_dict(checkpoint.fusion) if checkpoint.fusion else None,
    }
    write_json(
        directory / "model.json",
        {"format": CHECKPOINT_FORMAT_VERSION, **to_stored_dict(checkpoint.spec), **fitted_params},
    )


def load_checkpoint(directory: Path) -> Checkpoint:
    """Load the checkpoint in `directory` in eval mode. Format 1 has no calibration and no crop classifier."""
    config = read_json(directory / "model.json")
    check_format_version(config["format"], CHECKPOINT_FORMAT_VERSION, directory)
    spec = ModelSpec(
        config["model"], config["classes"], TrainingPlan.from_dict(config["plan"]), config["switches"]
    )
    weights = load_file(directory / CHECKPOINT_WEIGHTS_FILENAME)
    classifier_keys = [name for name in weights if name.startswith(CLASSIFIER_KEY_PREFIX)]
    classifier_weights = {
        name.removeprefix(CLASSIFIER_KEY_PREFIX): weights.pop(name) for name in classifier_keys
    }
    proposal_network = create_model(spec).eval()
    proposal_network.load_state_dict(weights)
    checkpoint = Checkpoint(spec, proposal_network, ScoreCalibration(**config.get("calibration", {})))
    if not (spec.plan.crop_classifier and classifier_weights):
        return checkpoint
    crop_classifier = create_crop_classifier(spec.plan.crop_classifier, len(spec.classes)).eval()
    crop_classifier.load_state_dict(classifier_weights)
    return replace(
        checkpoint, crop_classifier=crop_classifier, fusion=from_stored_dict(StageFusion, config["fusion"])
    )
