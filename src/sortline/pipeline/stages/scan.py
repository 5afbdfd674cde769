"""List what the other stages depend on: the user's files and each stage's code, by content hash."""

import logging
import os
from pathlib import Path

from sortline.data.loading.listing import hash_stable_files
from sortline.data.qc.edit_sources import EDITS_DIRECTORY_NAME, ExternalCorrectionsSource, read_edit_files
from sortline.data.qc.tags import list_excluded_images, list_resolved_boxes, read_tags
from sortline.errors import SortlineError, TransientError
from sortline.io.files import compute_sha256, is_regular_file, path_exists, write_bytes, write_json
from sortline.io.source import DataSource, is_image_file
from sortline.models.hub import MOBILENET_V3, fetch_timm_weights
from sortline.pipeline import paths
from sortline.pipeline.fingerprints import compute_code_fingerprint
from sortline.pipeline.workspace import MISSING_BACKBONE_MARKER, Workspace

logger = logging.getLogger(__name__)

DEBOUNCE_ENV_VAR = "SORTLINE_SETTLE_SECONDS"


def run(workspace: Workspace) -> None:
    params = workspace.params
    _check_augment(workspace)
    source = workspace.resolve_path(params.ingest.source)
    settle = max(params.scan.settle_seconds, float(os.environ.get(DEBOUNCE_ENV_VAR, 0)))
    second = params.qc.second_labels
    if params.ingest.demo_scene and _ensure_demo(source, params.ingest.demo_scene):
        second = second or f"{Path(params.ingest.source).as_posix()}-second"
    for setting, typed in (
        ("ingest.source", params.ingest.source),
        ("qc.second_labels", second),
        ("split.file", params.split.file),
        ("eed.backgrounds", params.eed.backgrounds),
        ("train.weights", params.train.weights),
    ):
        if typed and not path_exists(workspace.resolve_path(typed)):
            raise SortlineError(
                f"{workspace.resolve_path(typed)} does not exist; correct {setting} in params.yaml."
            )
    if (workspace.root / "datasets").resolve().is_relative_to(source.resolve()):
        raise SortlineError(
            f"The project is inside its source, {source}; give ingest.source a folder of its own."
        )

    def hashes(name: str, typed: str | None, kind: type[DataSource] = DataSource) -> dict[str, str]:
        if not typed or not path_exists(workspace.resolve_path(typed)):
            return {}
        return hash_stable_files(
            kind(workspace.resolve_path(typed)), workspace.state_directory / f"listing-{name}.json", settle
        )

    tags = read_tags(workspace / paths.TAGS)
    review = {
        "second_folder": second,
        "second": hashes("second", second),
        "corrections": hashes("corrections", params.qc.corrections, ExternalCorrectionsSource),
        # Their content, not their hashes: the user may go on editing while the pipeline runs.
        "edits": read_edit_files(workspace.resolve_path(params.qc.corrections) / EDITS_DIRECTORY_NAME),
        "excluded": list_excluded_images(tags),
        "settled": list_resolved_boxes(tags),
    }
    files = hashes("source", params.ingest.source)
    for typed in filter(
        None, (second, params.qc.corrections, params.eed.backgrounds, params.retrain.unlabelled)
    ):
        inner = workspace.resolve_path(typed).resolve()
        if inner.is_relative_to(source.resolve()):
            prefix = f"{inner.relative_to(source.resolve()).as_posix()}/"
            files = {path: sha256 for path, sha256 in files.items() if not path.startswith(prefix)}
    if not any(map(is_image_file, files)):
        raise SortlineError(
            f"{source} holds no photos; set ingest.source to the folder with your labelled photos."
        )
    write_json(workspace / paths.SOURCE_LIST, files)
    write_json(workspace / paths.REVIEW_LIST, review)
    write_json(workspace / paths.BACKGROUND_LIST, hashes("backgrounds", params.eed.backgrounds))
    write_json(workspace / paths.SPLIT_FILE_HASH, _hash_of(workspace, params.split.file))
    folder = params.train.pretrained
    backbone = f"{folder}/model.safetensors" if isinstance(folder, str) else None
    first = (
        MISSING_BACKBONE_MARKER if folder is True and not _has_backbone() else _hash_of(workspace, backbone)
    )
    write_json(workspace / paths.PRETRAINED_HASH, [first, _hash_of(workspace, params.train.weights)])
    # An applied experiment, or another registry, must still pass through `register`.
    registry = compute_sha256(os.environ.get("MLFLOW_TRACKING_URI", "").encode())
    write_json(
        workspace / paths.REGISTRY_FINGERPRINT, {"experiment": workspace.is_experiment, "registry": registry}
    )
    for stage in paths.STAGES[1:]:
        write_bytes(
            workspace / paths.CODE_FINGERPRINTS / stage,
            compute_code_fingerprint(f"pipeline.stages.{stage}").encode(),
        )


def _has_backbone() -> bool:
    try:
        fetch_timm_weights(MOBILENET_V3)
    except TransientError as error:
        logger.warning(
            f"The ImageNet backbone's {error} Training starts from scratch, which is less accurate, until a later "
            "run can download it. Or copy the file into a folder, and set train.pretrained to that folder."
        )
        return False
    return True


def _hash_of(workspace: Workspace, typed: str | None) -> str | None:
    return (
        compute_sha256(workspace.resolve_path(typed).read_bytes())
        if typed and is_regular_file(workspace.resolve_path(typed))
        else None
    )


def _check_augment(workspace: Workspace) -> None:
    params = workspace.params
    # albumentations takes seconds to import, so each set of transforms is checked once.
    checked = workspace.state_directory / "augment-checked"
    wanted = repr(params.train.augment).encode()
    if params.train.augment and not (path_exists(checked) and checked.read_bytes() == wanted):
        from sortline.augment.transforms import build_transforms

        build_transforms(params.train.augment)
        write_bytes(checked, wanted)


def _ensure_demo(folder: Path, scene: str) -> bool:
    """Render the demo photos if they are missing. Returns whether their second labelling is there."""
    second = folder.with_name(f"{folder.name}-second")
    if not path_exists(folder):
        from sortline.data.synthetic.writing import write_demo_dataset

        write_demo_dataset(folder, scene, second_labels_directory=second)
    return path_exists(second)
