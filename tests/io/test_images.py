import io
import struct
import zlib

import cv2
import numpy as np
import pillow_heif
import pytest
from PIL import Image

import sortline
from sortline.data.loading.image_stats import compute_image_stats
from sortline.data.parquet import read_dataset, write_dataset
from sortline.inference.detector import load_image
from sortline.io import images
from support.helpers import YOLO_ROW, encode_image, make_image, write_files

GRAY_IMAGE = np.asarray(make_image().convert("L"))


@pytest.mark.parametrize(
    ("mode", "image_format"),
    [
        ("L", "JPEG"),
        ("P", "PNG"),
        ("RGBA", "PNG"),
        ("LA", "PNG"),
        ("CMYK", "JPEG"),
        ("RGB", "BMP"),
        ("RGB", "TIFF"),
        ("RGB", "WEBP"),
        ("RGB", "HEIF"),
    ],
)
def test_decode_image_returns_same_pixels_for_each_mode_and_format(mode, image_format):
    pillow_heif.register_heif_opener()
    data = encode_image(Image.fromarray(GRAY_IMAGE).convert(mode), image_format)
    assert np.abs(images.decode_image(data).astype(int) - GRAY_IMAGE[..., None]).mean() < 3
    assert abs(compute_image_stats(data).brightness - np.median(GRAY_IMAGE)) < 4


@pytest.mark.parametrize("save_options", [{}, {"progressive": True}, {"subsampling": 0}, {"keep_rgb": True}])
def test_decode_image_matches_pillow_and_rejects_truncated_jpeg(save_options):
    make_image().convert("RGB").save(file := io.BytesIO(), "JPEG", **save_options)
    assert np.array_equal(images.decode_image(file.getvalue()), load_image(Image.open(file)))
    with pytest.raises(images.FileReadError, match="cut short"):
        images.decode_image(file.getvalue()[:-200])


@pytest.mark.parametrize("suffix", [".png", ".tiff"])
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("bits", [10, 12, 16])
def test_decode_image_scales_high_bit_depth_to_uint8(suffix, channels, bits):
    high_depth_image = (np.dstack([GRAY_IMAGE] * channels) / 255 * (2**bits - 1)).round().astype(np.uint16)
    decoded = images.decode_image(cv2.imencode(suffix, high_depth_image)[1].tobytes())
    assert np.abs(decoded.astype(int) - GRAY_IMAGE[..., None]).max() <= 1
    assert np.array_equal(decoded, load_image(high_depth_image))


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", [3, 6, 8])
def test_decode_image_and_image_stats_apply_exif_orientation(image_format, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    data = encode_image(make_image(), image_format, exif=exif)
    upright = np.rot90(GRAY_IMAGE, {3: 2, 6: -1, 8: 1}[orientation])
    assert np.abs(images.decode_image(data).mean(axis=2) - upright).mean() < 12
    assert (compute_image_stats(data).height, compute_image_stats(data).width) == upright.shape


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "empty"),
        (b"<html>", "not a JPEG"),
        (encode_image(make_image())[:900], "cut short"),
        (encode_image(make_image(), "PNG")[:900], "cut short"),
    ],
    ids=["empty", "html", "jpeg", "png"],
)
def test_image_stats_report_error_when_file_is_corrupt(data, reason):
    assert reason in compute_image_stats(data).error


@pytest.mark.parametrize("image_size", [13_000, 60_000])
def test_image_stats_reject_decompression_bomb_from_header(image_size):
    header = b"IHDR" + struct.pack(">II", image_size, image_size) + bytes([8, 0, 0, 0, 0])
    valid_png = encode_image(make_image(), "PNG")
    bomb = valid_png[:12] + header + struct.pack(">I", zlib.crc32(header)) + valid_png[33:]
    assert "limit of 150,000,000 pixels" in compute_image_stats(bomb).error


@pytest.mark.integration
def test_preprocess_image_resizes_and_pads_5120_px_image():
    data = encode_image(make_image(size=(5120, 5120), box=(1000, 1000, 2000, 2000)))
    assert compute_image_stats(data).width == 5120
    image, factors = images.preprocess_image(images.decode_image(data), images.ResizeConfig(500))
    assert image.shape == (512, 512, 3)
    assert np.argwhere(image[:500, :500, 0] > 200).min(axis=0) == pytest.approx(
        [1000 * factors[0]] * 2, abs=1.1
    )


def test_dataset_white_level_is_common_to_all_images_and_stored_in_parquet(tmp_path):
    dim_image = np.full((100, 200), 900, np.uint16)
    bright_image = dim_image.copy()
    bright_image[:20, :20] = 3000
    files = {
        f"{name}.png": cv2.imencode(".png", image)[1].tobytes()
        for name, image in (("a", dim_image), ("b", bright_image))
    }
    dataset = sortline.read_labels(
        write_files(tmp_path, files | {"a.txt": YOLO_ROW, "b.txt": YOLO_ROW})
    ).dataset
    write_dataset(tmp_path / "table", dataset)
    stored = read_dataset(tmp_path / "table", dataset.source)
    assert stored.white_level == 4095
    assert [stored.load_image(record)[50, 100, 0] for record in stored.photos] == [56, 56]
    assert [record.brightness for record in stored.photos] == pytest.approx([56, 56], abs=0.5)


@pytest.mark.parametrize(
    ("gray_value", "highlight_value", "highlight_size", "white_level", "expected"),
    [
        (np.uint16(900), 1100, 1, None, 224),
        (np.uint16(900), 1100, 9, 1023, 224),
        (np.uint16(900), 900, 9, 4095, 56),
        (np.uint16(900), 900, 9, 1, 224),
        (np.float32(0.4), 1.01, 9, None, 102),
        (np.float32(0.4), 30, 9, 1, 102),
        (np.float32(0.4), 1.01, 9, 4095, 102),
        (np.float32(0.4), np.nan, 9, None, 102),
        (np.float32(102), 255.5, 9, None, 102),
    ],
)
def test_to_rgb_scaling_is_unaffected_by_highlight(
    gray_value, highlight_value, highlight_size, white_level, expected
):
    image = np.full((40, 40), gray_value)
    image[10 : 10 + highlight_size, 10 : 10 + highlight_size] = highlight_value
    assert images.to_rgb(image, white_level)[30, 30, 0] == expected
