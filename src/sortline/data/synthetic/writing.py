"""Seeded generation of labeled demo datasets, with a simulated second annotator."""

import shutil
from dataclasses import replace
from pathlib import Path
from types import ModuleType

import numpy as np

from sortline.data.qc.sampling import select_annotation_sample
from sortline.data.synthetic import belt, cocoons, herbs, strands, walnuts
from sortline.data.synthetic.rendering import build_polygon_detections, simulate_camera
from sortline.data.writing import write_labels
from sortline.errors import SortlineError, format_choice_hint
from sortline.io import images
from sortline.io.files import is_regular_file, path_exists
from sortline.io.source import DataSource
from sortline.ops.boxes import box_centers
from sortline.structures.dataset import Dataset, ImageRecord
from sortline.system.parallel import map_with_progress

SCENES: dict[str, ModuleType] = {"walnuts": walnuts, "strands": strands, "cocoons": cocoons, "herbs": herbs}
VIDEO_SCENE = "belt"
DEFAULT_IMAGE_COUNT = 120


def write_demo_dataset(
    output_directory: Path,
    scene_name: str = "walnuts",
    image_count: int = DEFAULT_IMAGE_COUNT,
    seed: int = 0,
    second_labels_directory: Path | None = None,
) -> None:
    """Render synthetic images with YOLO labels.

    Args:
        output_directory: A new or empty directory. It is populated only after rendering has finished.
        scene_name: A key of `SCENES`, or `VIDEO_SCENE`, which also writes `belt.mp4`.
        image_count: Number of images or video frames.
        seed: Random seed, which is also part of each file name.
        second_labels_directory: Where to write a second annotator's COCO labels, for walnuts and strands
            only. Skipped if it exists.

    Raises:
        SortlineError: If `scene_name` is unknown or `output_directory` is not empty.
    """
    scene_names = [*SCENES, VIDEO_SCENE]
    if scene_name not in scene_names:
        raise SortlineError(
            f"There is no demo scene '{scene_name}'. {format_choice_hint(scene_name, scene_names)}"
        )
    if path_exists(output_directory) and (
        is_regular_file(output_directory) or any(output_directory.iterdir())
    ):
        raise SortlineError(f"{output_directory} is not empty. Give a new folder.")
    temporary_directory = output_directory.resolve().with_name(f".{output_directory.resolve().name}.partial")
    shutil.rmtree(temporary_directory, ignore_errors=True)
    (temporary_directory / "images").mkdir(parents=True)
    video = belt.BeltVideo(image_count, seed) if scene_name == VIDEO_SCENE else None

    def render_image(index: int) -> ImageRecord:
        if video:
            image, labels = video.render_frame(index)
        else:
            rng = np.random.default_rng([seed, index])
            scene, labels = SCENES[scene_name].compose_scene(rng)
            image = simulate_camera(scene, rng)
        path = f"images/{scene_name}-{seed}-{index:04d}.jpg"
        (temporary_directory / path).write_bytes(
            images.encode_jpeg(image, 90, images.GENERATED_IMAGE_COMMENT)
        )
        return ImageRecord(path, "", image.shape[1], image.shape[0], labels, is_labeled=True)

    classes = belt.CLASSES if video else SCENES[scene_name].CLASSES
    dataset = Dataset(
        DataSource(output_directory),
        classes,
        list(map_with_progress(render_image, range(image_count), "Rendering")),
    )
    write_labels(dataset, "yolo", temporary_directory)
    if video:
        video.write_video(temporary_directory / "belt.mp4")
    if (
        second_labels_directory
        and not path_exists(second_labels_directory)
        and scene_name in ("walnuts", "strands")
    ):
        write_labels(
            _simulate_second_annotator(dataset, np.random.default_rng(seed)), "coco", second_labels_directory
        )
    if path_exists(output_directory):
        for child in temporary_directory.iterdir():
            child.replace(output_directory / child.name)
        temporary_directory.rmdir()
    else:
        temporary_directory.replace(output_directory)


def _simulate_second_annotator(dataset: Dataset, rng: np.random.Generator) -> Dataset:
    """Return the default annotation sample with jittered polygons, missed objects and class errors."""
    sample = select_annotation_sample([record.path for record in dataset], set())
    relabeled_records = []
    for record in (record for record in dataset if record.path in sample):
        labels = record.objects[rng.random(len(record.objects)) > 0.015]
        polygons = []
        for polygon, center in zip(labels.polygon, box_centers(labels.xyxy), strict=True):
            points = (np.reshape(polygon, (-1, 2)) - center) @ [1, 1j]
            rotated = points * np.exp(1j * np.radians(rng.normal(0, 2.4)))
            polygons.append(np.column_stack([rotated.real, rotated.imag]) + center + rng.normal(0, 0.7, 2))
        class_error_mask = rng.random(len(labels)) < 0.03
        class_ids = np.where(
            class_error_mask, rng.integers(len(dataset.classes), size=len(labels)), labels.class_id
        )
        relabeled_records.append(replace(record, objects=build_polygon_detections(polygons, class_ids)))
    return dataset.with_images(relabeled_records)
