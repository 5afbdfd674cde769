"""Train the detector, resuming an interrupted run if its inputs are unchanged."""

from sortline.augment.bank import read_cutout_bank
from sortline.io.files import compute_sha256, path_exists, read_json, write_json
from sortline.models.checkpoint import save_checkpoint
from sortline.models.network import ModelSpec
from sortline.models.variants import MODEL_VARIANTS
from sortline.pipeline import paths
from sortline.pipeline.workspace import Workspace
from sortline.structures.plan import TrainingPlan
from sortline.system.logs import is_ddp_worker
from sortline.training.detector import train_detector
from sortline.training.resume import ResumeFile

INPUT_PATHS = (
    paths.CODE_FINGERPRINTS / "train",
    paths.PRETRAINED_HASH,
    paths.SPLIT_DATASET,
    paths.TRAINING_PLAN,
)


def run(workspace: Workspace) -> None:
    params = workspace.params
    dataset = workspace.load_dataset(paths.SPLIT_DATASET)
    plan = TrainingPlan.from_dict(read_json(workspace / paths.TRAINING_PLAN))
    switches = MODEL_VARIANTS[params.train.model].switches | params.train.switches
    input_files = [workspace / path for path in INPUT_PATHS] + sorted(
        (workspace / paths.CUTOUT_BANK).glob("*.parquet")
    )
    input_hashes = [compute_sha256(file.read_bytes()) for file in input_files if path_exists(file)]
    resume_file = ResumeFile(
        workspace / paths.RESUME_CHECKPOINT,
        compute_sha256(repr([input_hashes, params.train, params.eed]).encode()),
    )
    checkpoint, training_curve = train_detector(
        ModelSpec(params.train.model, dataset.classes, plan, switches),
        dataset,
        read_cutout_bank(workspace / paths.CUTOUT_BANK),
        params.eed,
        workspace.train_params,
        resume_file,
    )
    if is_ddp_worker():
        return
    save_checkpoint(workspace / paths.CHECKPOINT, checkpoint)
    write_json(workspace / paths.TRAINING_CURVE, training_curve)
    resume_file.remove_all()
