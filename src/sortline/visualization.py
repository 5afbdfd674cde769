"""Draw boxes, axes, class names and heatmaps on RGB uint8 images of shape (height, width, 3)."""

import colorsys
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from sortline.io import images
from sortline.ops.boxes import box_centers, box_sizes, compute_axis_endpoints, polygon_to_xyxy
from sortline.structures.detections import Detections

type Color = tuple[int, int, int]
IGNORED_COLOR = (128, 128, 128)
# Fonts that Linux, Windows and macOS usually have, for scripts that Pillow's default font lacks.
SYSTEM_FONTS = (
    "DejaVuSans.ttf", "NotoSansCJK-Regular.ttc", "wqy-zenhei.ttc", "DroidSansFallbackFull.ttf",
    "arial.ttf", "msyh.ttc", "malgun.ttf", "Nirmala.ttf", "Arial Unicode.ttf",
)  # fmt: skip
UNICODE_NONCHARACTER = "\uffff"

type Font = ImageFont.FreeTypeFont | ImageFont.ImageFont


def get_class_color(class_id: int) -> Color:
    """Return an RGB color. Hues are a golden angle apart, so any number of classes stay distinct."""
    red, green, blue = colorsys.hsv_to_rgb(
        (0.58 + class_id * 0.381966) % 1, 0.9, 0.95 - 0.25 * (class_id // 5 % 2)
    )
    return round(255 * red), round(255 * green), round(255 * blue)


def draw_boxes(
    image: np.ndarray, detections: Detections, colors: Sequence[Color] | None = None, thickness: int = 2
) -> np.ndarray:
    """Return a copy of `image` with the boxes, and the axis of each detection that has an angle.

    Args:
        image: RGB uint8 array of shape (height, width, 3).
        detections: Boxes in pixels of `image`.
        colors: An RGB color for each detection. Defaults to the class colors, and gray for ignored objects.
        thickness: Line width of the boxes, in pixels.
    """
    annotated = image.copy()
    axes = compute_axis_endpoints(detections.xyxy, detections.angle)
    for index, box in enumerate(detections.xyxy.round().astype(int).tolist()):
        default_color = (
            IGNORED_COLOR if detections.ignored[index] else get_class_color(int(detections.class_id[index]))
        )
        color = colors[index] if colors else default_color
        cv2.rectangle(annotated, box[:2], box[2:], color, thickness)
        if not math.isnan(detections.angle[index]):
            cv2.line(annotated, *axes[index].round().astype(int).tolist(), color, 1, cv2.LINE_AA)
    return annotated


def draw_labeled_boxes(image: np.ndarray, detections: Detections, classes: Sequence[str]) -> np.ndarray:
    """Draw each box with its class name and score, and "?" if the class is uncertain.

    The class number replaces a name whose glyphs no installed font has.
    """
    font_size = max(11, max(image.shape[:2]) // 70)
    annotated = Image.fromarray(draw_boxes(image, detections, thickness=max(2, font_size // 10)))
    canvas = ImageDraw.Draw(annotated)
    for index in np.argsort(detections.score, kind="stable").tolist():  # highest score on top
        class_id = int(detections.class_id[index])
        font = _find_font(classes[class_id], font_size)
        name = classes[class_id] if font else f"class {class_id + 1}"
        font = font or ImageFont.load_default(font_size)
        text = f"{name}{'?' if detections.uncertain[index] else ''} {detections.score[index]:.2f}"
        width = canvas.textlength(text, font) + 4
        height = round(font_size * 1.3)
        left = max(0, min(float(detections.xyxy[index, 0]), annotated.width - width))
        top = max(0, float(detections.xyxy[index, 1]) - height)
        color = get_class_color(class_id)
        canvas.rectangle((left, top, left + width, top + height), color)
        is_light = np.dot(color, (0.3, 0.59, 0.11)) > 130
        canvas.text((left + 2, top), text, "black" if is_light else "white", font)
    return np.asarray(annotated)


@lru_cache(256)
def _find_font(text: str, size: int) -> Font | None:
    for name in (None, *SYSTEM_FONTS):
        with suppress(OSError):  # the font is not installed
            font = ImageFont.truetype(name, size) if name else ImageFont.load_default(size)
            missing_glyph = bytes(font.getmask(UNICODE_NONCHARACTER))
            if all(
                character.isspace() or bytes(font.getmask(character)) != missing_glyph for character in text
            ):
                return font
    return None


def draw_thumbnail(image: np.ndarray, detections: Detections, long_side: int) -> np.ndarray:
    thumbnail, factors = images.resize_to_long_side(image, long_side)
    return draw_boxes(thumbnail, replace(detections, xyxy=detections.xyxy * factors))


def draw_crop(
    image: np.ndarray, detections: Detections, colors: Sequence[Color], output_size: int = 192
) -> np.ndarray:
    """Return an annotated square crop around all `detections`, including some context.

    Args:
        image: RGB uint8 array of shape (height, width, 3).
        detections: At least one box, in pixels of `image`.
        colors: An RGB color for each detection.
        output_size: Width and height of the result, in pixels.
    """
    enclosing_box = np.array(polygon_to_xyxy(detections.xyxy.reshape(-1, 2).tolist()))
    window_size = max(1.8 * box_sizes(enclosing_box).max(), 24)
    max_offset = np.array(image.shape[1::-1]) - window_size
    top_left = (box_centers(enclosing_box) - window_size / 2).clip(
        np.minimum(max_offset / 2, 0), np.maximum(max_offset, max_offset / 2)
    )
    scale = output_size / window_size
    matrix = np.column_stack([np.eye(2) * scale, -top_left * scale])
    crop = cv2.warpAffine(image, matrix, (output_size, output_size), borderValue=(images.PADDING_GRAY,) * 3)
    return draw_boxes(
        crop, replace(detections, xyxy=(detections.xyxy - np.tile(top_left, 2)) * scale), colors
    )


def overlay_heatmap(image: np.ndarray, heatmap: np.ndarray) -> np.ndarray:
    """Blend a (height, width) `heatmap` with values in [0, 1] over a grayscale copy of `image`."""
    colored = cv2.applyColorMap((255 * heatmap).astype(np.uint8), cv2.COLORMAP_INFERNO)[..., ::-1]
    dimmed = 0.7 * cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)[..., None]
    return (dimmed + (colored - dimmed) * np.minimum(1.6 * heatmap, 0.8)[..., None]).astype(np.uint8)


def make_image_grid(cell_images: Sequence[np.ndarray], column_count: int, cell_size: int) -> np.ndarray:
    cell_stride = cell_size + 4
    grid = np.full(
        (math.ceil(len(cell_images) / column_count) * cell_stride, column_count * cell_stride, 3),
        255,
        np.uint8,
    )
    for index, image in enumerate(cell_images):
        tile, _ = images.resize_to_long_side(image, cell_size)
        top = index // column_count * cell_stride + 2
        left = index % column_count * cell_stride + 2
        grid[top : top + tile.shape[0], left : left + tile.shape[1]] = tile
    return grid
