"""The cutouts and backgrounds that the `eed` stage stores, and from which training composes scenes."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import polars as pl

from sortline.augment import backgrounds
from sortline.augment.backgrounds import BackgroundImage
from sortline.augment.cutouts import Cutout, extract_cutouts
from sortline.data.parquet import read_dataset, read_table, write_table
from sortline.io import images
from sortline.io.files import path_exists
from sortline.io.serialization import from_stored_dict, to_stored_dict
from sortline.io.source import DataSource
from sortline.structures.dataset import Dataset

PAPER_SCENES_DIRECTORY = "paper"
PAPER_SCENES_TABLE = "paper.parquet"


@dataclass(frozen=True)
class CutoutBank:
    cutouts: list[Cutout] = field(default_factory=list)
    backgrounds: list[BackgroundImage] = field(default_factory=list)
    scenes: Dataset | None = None  # complete scenes, made before training as in the walnut paper


def build_cutout_bank(
    train: Dataset,
    sizing: images.ResizeConfig,
    empty_belt: DataSource | None = None,
    frames: Dataset | None = None,
) -> CutoutBank:
    """Extract the cutouts and backgrounds for copy-paste augmentation.

    Args:
        train: The images that objects are cut from, and the fallback source of backgrounds.
        sizing: The resize to the model's scale.
        empty_belt: Images of the empty belt, the preferred source of backgrounds.
        frames: Frames of the line, the source of backgrounds if `empty_belt` is None.
    """
    cutouts = extract_cutouts(train, sizing)
    if not cutouts:
        return CutoutBank()
    colors = defaultdict(list)
    for cutout in cutouts:
        rgba = images.decode_png(cutout.png)
        opaque = rgba[..., 3] >= 0.95 * rgba[..., 3].max()
        colors[cutout.class_id].append(rgba[opaque, :3])
    if empty_belt:
        return CutoutBank(
            cutouts,
            backgrounds.load_backgrounds(empty_belt, sizing, list(colors.values()), train.white_level),
        )
    background_set = frames or train
    return CutoutBank(cutouts, backgrounds.extract_backgrounds(background_set, sizing, list(colors.values())))


def write_cutout_bank(directory: Path, bank: CutoutBank, classes: list[str]) -> None:
    cutouts = pl.DataFrame(map(to_stored_dict, bank.cutouts))
    write_table(directory / "cutouts.parquet", cutouts, classes)
    write_table(
        directory / "backgrounds.parquet", pl.DataFrame(map(to_stored_dict, bank.backgrounds)), classes
    )


def read_cutout_bank(directory: Path) -> CutoutBank:
    cutout_table = read_table(directory / "cutouts.parquet")[0]
    background_table = read_table(directory / "backgrounds.parquet")[0]
    scene_file = directory / PAPER_SCENES_TABLE
    return CutoutBank(
        [from_stored_dict(Cutout, row) for row in cutout_table.iter_rows(named=True)],
        [from_stored_dict(BackgroundImage, row) for row in background_table.iter_rows(named=True)],
        read_dataset(scene_file, DataSource(directory / PAPER_SCENES_DIRECTORY))
        if path_exists(scene_file)
        else None,
    )
