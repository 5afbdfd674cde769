"""Build the cutout bank for copy-paste augmentation from the train split, and preview the augmented samples."""

import logging
import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np

from sortline.augment.bank import (
    PAPER_SCENES_DIRECTORY,
    PAPER_SCENES_TABLE,
    CutoutBank,
    build_cutout_bank,
    write_cutout_bank,
)
from sortline.augment.paper_eed import extract_box_crops, generate_paper_scene
from sortline.augment.samples import SampleGenerator
from sortline.augment.scene import DetectionSample
from sortline.augment.single_objects import rescale_single_object_images
from sortline.data.parquet import write_dataset
from sortline.data.writing import write_coco
from sortline.errors import SortlineError
from sortline.io import images
from sortline.io.csv_files import write_csv
from sortline.io.files import compute_sha256, read_json, write_bytes
from sortline.io.source import DataSource
from sortline.pipeline import paths
from sortline.pipeline.frames import load_line_frames
from sortline.pipeline.workspace import Workspace
from sortline.structures.dataset import Dataset, ImageRecord
from sortline.structures.plan import TrainingPlan
from sortline.system.parallel import map_with_progress
from sortline.visualization import draw_thumbnail, make_image_grid

logger = logging.getLogger(__name__)

PREVIEW_SAMPLE_COUNT = 24  # samples in the preview grid
PREVIEW_COLUMN_COUNT = 6
PREVIEW_TILE_PX = 192
PREVIEW_CACHE_BYTES = 50 << 20


def run(workspace: Workspace) -> None:
    params = workspace.params
    dataset = workspace.load_dataset(paths.SPLIT_DATASET)
    plan = TrainingPlan.from_dict(read_json(workspace / paths.TRAINING_PLAN))
    train = rescale_single_object_images(dataset.select_split("train"), plan)
    settings = params.eed
    shutil.rmtree(workspace / paths.CUTOUT_BANK, ignore_errors=True)
    bank = CutoutBank()
    if settings.mode == "ours" and settings.paste and plan.paste:
        background_source = (
            DataSource(workspace.resolve_path(settings.backgrounds)) if settings.backgrounds else None
        )
        bank = build_cutout_bank(train, plan.sizing, background_source, load_line_frames(workspace, dataset))
        source_paths = {cutout.source_path for cutout in bank.cutouts}
        logger.info(f"Cut {len(bank.cutouts)} objects from {len(source_paths)} training photos.")
        cutout_classes = {train.classes[cutout.class_id] for cutout in bank.cutouts}
        missing_classes = [
            name
            for name, count in train.count_objects_by_class().items()
            if count and name not in cutout_classes
        ]
        if missing_classes:
            logger.warning(
                f"No object of {', '.join(missing_classes)} could be cut out cleanly. "
                "These classes are not pasted, and are learned from the photos alone."
            )
    elif settings.mode == "paper":
        crops = extract_box_crops(train, plan.sizing)
        if not crops:
            raise SortlineError(
                "eed.mode is paper, but every training object overlaps another or touches the photo's edge. "
                "Set eed.mode to ours."
            )
        scenes = _write_scenes(
            workspace / paths.CUTOUT_BANK / PAPER_SCENES_DIRECTORY,
            lambda index: generate_paper_scene(crops, np.random.default_rng(index)),
            settings.scenes,
            train.classes,
        )
        write_dataset(workspace / paths.CUTOUT_BANK / PAPER_SCENES_TABLE, scenes)
        bank = CutoutBank(scenes=scenes)
        logger.info(
            f"Wrote {settings.scenes} scenes and their labels to {paths.CUTOUT_BANK / PAPER_SCENES_DIRECTORY}."
        )
    write_cutout_bank(workspace / paths.CUTOUT_BANK, bank, train.classes)

    generator = SampleGenerator(train, bank, plan, settings, params.train.augment, PREVIEW_CACHE_BYTES)
    preview_samples = [generator.generate_sample(0, index) for index in range(PREVIEW_SAMPLE_COUNT)]
    write_dataset(
        workspace / paths.SCENE_TABLE,
        _write_scenes(
            workspace / paths.SCENES, preview_samples.__getitem__, PREVIEW_SAMPLE_COUNT, train.classes
        ),
    )
    tiles = [draw_thumbnail(image, labels, PREVIEW_TILE_PX) for image, labels, _ in preview_samples]
    write_bytes(
        workspace / paths.SCENE_GRID,
        images.encode_jpeg(make_image_grid(tiles, PREVIEW_COLUMN_COUNT, PREVIEW_TILE_PX)),
    )


def _write_scenes(
    output_directory: Path,
    generate_scene: Callable[[int], DetectionSample],
    scene_count: int,
    classes: list[str],
) -> Dataset:
    """Write `scene_count` JPEG scenes, their COCO labels, and a CSV file with each pasted object's source image."""
    output_directory.mkdir(parents=True, exist_ok=True)

    def write_scene(scene_index: int) -> tuple[ImageRecord, list]:
        image, labels, origins = generate_scene(scene_index)
        jpeg_bytes = images.encode_jpeg(image, 95)
        filename = f"scene-{scene_index:04d}.jpg"
        (output_directory / filename).write_bytes(jpeg_bytes)
        record = ImageRecord(
            filename, compute_sha256(jpeg_bytes), image.shape[1], image.shape[0], labels, is_labeled=True
        )
        return record, [(filename, index, *origin) for index, origin in enumerate(origins) if origin]

    results = list(map_with_progress(write_scene, range(scene_count), "Making scenes"))
    scenes = Dataset(DataSource(output_directory), classes, [record for record, _ in results])
    write_coco(scenes, output_directory / "annotations.json")
    rows = [row for _, origins in results for row in origins]
    write_csv(output_directory / "origins.csv", ("scene", "object", "from_photo", "from_object"), rows)
    return scenes
