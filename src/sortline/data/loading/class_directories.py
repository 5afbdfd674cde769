"""The ImageFolder layout: one directory per class, of images with one object on a uniform background."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence

import cv2
import numpy as np

from sortline.data.formats.base import ImageAnnotations, LabelShape
from sortline.data.loading.pairing import SPLIT_ALIASES
from sortline.io import images
from sortline.io.source import LAYOUT_DIRECTORY_NAMES, DataSource
from sortline.ops.boxes import Point
from sortline.structures.class_names import normalize_name
from sortline.structures.dataset import ImageRecord
from sortline.system.parallel import map_with_progress

MAX_IMAGE_SIZE_PX = 320
TRIAL_IMAGE_COUNT = 12
# A batch name is a word such as "lot" with a number or letter, a date, or a weekday; not "lotus" or "runt".
BATCH_NAME_PATTERN = re.compile(
    r"(batch|day|lot|shift|cam|camera|run|set|part)([\W_]*[a-z]{0,2}\d[\d\W_]*[a-z]?|[\W_]+[a-z]{1,2}|(?-i:(?<=[a-z])[A-Z]))?"
    r"|\d{4}[\W_]?\d\d.*|(mon|tues|wednes|thurs|fri|satur|sun)day|unlabel+ed",
    re.IGNORECASE,
)


def infer_annotations(
    source: DataSource,
    unlabeled_records: Sequence[ImageRecord],
    annotated_classes: Collection[str],
    has_label_files: bool,
) -> list[ImageAnnotations]:
    """Annotate those `unlabeled_records` that are single-object images in sibling class directories."""
    members_by_parent: dict[str, list[tuple[ImageRecord, str]]] = defaultdict(list)
    for record in unlabeled_records:
        parent, _, name = record.path.rpartition("/")[0].rpartition("/")
        if (
            name
            and normalize_name(name) not in {*LAYOUT_DIRECTORY_NAMES, *SPLIT_ALIASES}
            and not BATCH_NAME_PATTERN.fullmatch(name)
        ):
            members_by_parent[parent].append((record, name))

    def annotate_image(member: tuple[ImageRecord, str]) -> ImageAnnotations:
        record, name = member
        image_annotations = ImageAnnotations(
            record.path, "class folders", [record.path], is_normalized=True, is_exif_transposed=True
        )
        polygon = segment_single_object(
            images.decode_image(source.read_bytes(record.path, record.sha256), record.white_level)
        )
        if polygon:
            image_annotations.shapes.append(LabelShape(name, polygon))
        else:
            image_annotations.add_error(
                "no single object", "no single object stands out from a plain background. Draw its box."
            )
        return image_annotations

    annotations: list[ImageAnnotations] = []
    annotated_names = {normalize_name(name) for name in annotated_classes}
    for members in members_by_parent.values():
        names = {normalize_name(name) for _, name in members}
        # With labeled batches present, sibling directories are classes only if one is in `annotated_classes`.
        # With unreadable label files present, a single directory is more likely a batch.
        if not (names & annotated_names if annotated_names else len(names) > 1 or not has_label_files):
            continue
        trial_members = members[:: max(1, len(members) // TRIAL_IMAGE_COUNT)]
        if 2 * sum(bool(annotate_image(member).shapes) for member in trial_members) > len(trial_members):
            annotations += map_with_progress(annotate_image, members, "Finding objects")
    return annotations


def segment_single_object(image: np.ndarray) -> list[Point]:
    """Return the normalized polygon of the only object in the RGB uint8 `image`, or [] if there is none.

    The mask is an Otsu threshold of the distance to the median border color, in Lab space.
    """
    resized, _ = images.resize_to_long_side(image, min(MAX_IMAGE_SIZE_PX, max(image.shape[:2])))
    lab_image = cv2.cvtColor(cv2.GaussianBlur(resized, (3, 3), 0), cv2.COLOR_RGB2LAB).astype(np.float32)
    border = np.concatenate([lab_image[0], lab_image[-1], lab_image[:, 0], lab_image[:, -1]])
    # A shadow changes only the lightness, so the L channel has a lower weight.
    weights = np.array([0.4, 1, 1], np.float32)
    distance, border_distance = (
        np.linalg.norm((part - np.median(border, 0)) * weights, axis=-1) for part in (lab_image, border)
    )
    otsu_threshold, _ = cv2.threshold(distance.clip(0, 255).astype(np.uint8), 0, 255, cv2.THRESH_OTSU)
    threshold = max(0.75 * otsu_threshold, 6)
    if np.percentile(border_distance, 75) > threshold:
        return []
    mask = cv2.morphologyEx(
        (distance > threshold).astype(np.uint8), cv2.MORPH_CLOSE, np.ones((3, 3), np.uint8)
    )
    contours, _ = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    # A crop from a larger image shows parts of neighboring objects at its border.
    size = np.array(mask.shape[::-1])
    contours = [
        contour for contour in contours if contour.min() > 0 and (contour < size - 1).all()
    ] or contours
    areas = np.array([cv2.contourArea(contour) for contour in contours])
    if not len(areas) or areas.max() < max(25, 0.8 * areas.sum()):
        return []
    polygon = cv2.approxPolyDP(contours[int(areas.argmax())], 0.7, True)[:, 0]
    return [((x + 0.5) / mask.shape[1], (y + 0.5) / mask.shape[0]) for x, y in polygon.tolist()]
