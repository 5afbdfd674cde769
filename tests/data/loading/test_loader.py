import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter

import sortline
from sortline.errors import SortlineError
from sortline.io.images import decode_image
from support.helpers import (
    BOX,
    SIZE,
    YOLO_ROW,
    encode_image,
    get_labels_by_path,
    hash_files,
    make_coco_document,
    make_image,
    make_voc_xml,
    write_files,
)

VALID_FILES = {"good.jpg": None, "good.txt": YOLO_ROW, "classes.txt": "shell\nkernel"}


def load_files(directory, files, **options):
    return sortline.read_labels(write_files(directory, VALID_FILES | files), **options)


def filter_issues(result, action):
    return [issue for issue in result.findings if issue.action == action]


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
@pytest.mark.parametrize("coordinate_system", ["stored", "upright", "none"])
def test_read_labels_aligns_boxes_when_image_has_exif_orientation(tmp_path, orientation, coordinate_system):
    exif = Image.Exif()
    exif[274] = orientation
    data = encode_image(make_image(), exif=exif)
    white_pixels = np.argwhere(decode_image(data).min(axis=2) > 200)[:, ::-1]
    transposed_box = (*white_pixels.min(axis=0).tolist(), *(white_pixels.max(axis=0) + 1).tolist())
    box, size = {
        "stored": (BOX, SIZE),
        "upright": (transposed_box, SIZE[::-1]),
        "none": (transposed_box, (0, 0)),
    }[coordinate_system]
    result = load_files(tmp_path, {"a.jpg": data, "a.xml": make_voc_xml(("shell", box), size=size)})
    assert get_labels_by_path(result)["a.jpg"] == [("shell", transposed_box)]


def test_read_labels_rescales_boxes_only_when_declared_size_is_unambiguous(tmp_path):
    files = {
        "a.xml": make_voc_xml(("shell", (40, 20, 320, 180)), size=(400, 200)),
        "b.xml": make_voc_xml(("shell", BOX), size=(400, 200)),
    }
    result = load_files(tmp_path, {"a.jpg": None, "b.jpg": None} | files)
    assert get_labels_by_path(result)["a.jpg"] == [("shell", (20, 10, 160, 90))]
    assert "400×200" in filter_issues(result, "photo set aside")[0].message


@pytest.mark.parametrize("layout", ["{}", "images/train/{}", "valid/images/{}", "JPEGImages/{}"])
@pytest.mark.parametrize("name", ["1670577347.002843", "my nut [2] (copy)", "核桃 é"])
def test_read_labels_pairs_images_with_label_files(tmp_path, layout, name):
    image_path = layout.format(f"{name}.JPG")
    label_path = layout.replace("JPEGImages", "Annotations").replace("images", "labels").format(f"{name}.txt")
    assert get_labels_by_path(load_files(tmp_path, {image_path: None, label_path: YOLO_ROW}))[image_path] == [
        ("shell", BOX)
    ]


def test_read_labels_pairs_by_directory_when_file_names_repeat(tmp_path):
    files = {f"images/{part}/x.jpg": None for part in ("train", "val", "cam")}
    files |= {"labels/train/x.txt": YOLO_ROW, "labels/valid/x.txt": "1" + YOLO_ROW[1:]}
    labels_by_path = get_labels_by_path(load_files(tmp_path, files))
    assert [labels_by_path[f"images/{part}/x.jpg"][0][0] for part in ("train", "val")] == ["shell", "kernel"]
    assert "images/cam/x.jpg" not in labels_by_path


@pytest.mark.parametrize("other_files", [{}, {"two/y.jpg": None, "two/y.txt": YOLO_ROW}])
def test_read_labels_does_not_pair_across_batches_when_image_is_deleted(tmp_path, other_files):
    result = load_files(tmp_path, {"one/x.jpg": None, "two/x.txt": YOLO_ROW, "two/z.jpg": None} | other_files)
    assert "one/x.jpg" not in get_labels_by_path(result)
    assert [issue.file for issue in filter_issues(result, "object set aside")] == ["two/x.txt"]


def test_read_labels_reports_both_images_when_label_file_is_ambiguous(tmp_path):
    result = load_files(tmp_path, {"x.jpg": None, "x.png": None, "x.txt": YOLO_ROW})
    assert list(get_labels_by_path(result)) == ["good.jpg"]
    assert "x.jpg and x.png" in filter_issues(result, "photo set aside")[0].message


def test_read_labels_excludes_corrupt_images_without_modifying_source(tmp_path):
    files = {
        "cut.jpg": encode_image(make_image())[:900],
        "empty.png": b"",
        "page.jpg": "<html>",
        "cut.txt": YOLO_ROW,
    }
    initial_hashes = hash_files(write_files(tmp_path, VALID_FILES | files))
    assert [issue.file for issue in filter_issues(load_files(tmp_path, {}), "photo set aside")] == [
        "cut.jpg",
        "empty.png",
        "page.jpg",
    ]
    assert hash_files(tmp_path) == initial_hashes


def test_read_labels_matches_classes_by_name_when_batch_indices_differ(tmp_path):
    result = load_files(tmp_path, {"b/x.jpg": None, "b/x.txt": YOLO_ROW, "b/classes.txt": "kernel\nshell"})
    assert get_labels_by_path(result) == {"good.jpg": [("shell", BOX)], "b/x.jpg": [("kernel", BOX)]}


def test_read_labels_merges_and_reports_class_name_variants(tmp_path):
    objects = [
        (name, (10 * index, 0, 10 * index + 9, 9)) for index, name in enumerate(["Shell", "shell ", "shell"])
    ]
    result = load_files(tmp_path, {"a.jpg": None, "a.xml": make_voc_xml(*objects)})
    assert result.dataset.count_objects_by_class() == {"shell": 4}
    assert "'Shell'" in filter_issues(result, "mended")[0].message


def test_read_labels_renames_merges_and_ignores_classes(tmp_path):
    files = {
        "a.jpg": None,
        "a.xml": make_voc_xml(("Husk", BOX), ("dust", (0, 0, 9, 9)), ("kernel", (90, 0, 99, 9))),
    }
    result = load_files(tmp_path, files, rename={"husk": "shell", "kernel": "good"}, ignore=["Dust"])
    assert result.dataset.count_objects_by_class() == {"shell": 2, "good": 1}
    with pytest.raises(SortlineError, match="Did you mean 'Husk'"):
        load_files(tmp_path, {}, rename={"hsuk": "shell"})


@pytest.mark.parametrize(
    ("row", "expected_message"),
    [
        ("5 .5 .5 .1 .1", "no name"),
        ("0 .5 .5 .1", "4 values"),
        ("0 .5 nan .1 .1", "'nan' is not a number"),
        ("0 40 25 40 30", "pixels"),
    ],
)
def test_read_labels_excludes_image_and_reports_line_when_row_is_invalid(tmp_path, row, expected_message):
    result = load_files(tmp_path, {"a.jpg": None, "a.txt": f"{YOLO_ROW}\n{row}"})
    assert list(get_labels_by_path(result)) == ["good.jpg"]
    (issue,) = filter_issues(result, "photo set aside")
    assert str(issue).startswith("a.txt, line 3: ")
    assert expected_message in issue.message


def test_read_labels_fixes_or_excludes_invalid_boxes(tmp_path):
    boxes = [(60, 40, 20, 10), (150, 50, 200.000004, 90), (5, 5, 5, 9), (300, 10, 340, 40)]
    result = load_files(tmp_path, {"a.jpg": None, "a.xml": make_voc_xml(*(("shell", box) for box in boxes))})
    assert get_labels_by_path(result)["a.jpg"] == [("shell", BOX), ("shell", (150, 50, 200, 90))]
    assert [(issue.kind, issue.line) for issue in filter_issues(result, "mended")] == [
        ("swapped corners", 2),
        ("past the edge", 3),
    ]
    assert [issue.kind for issue in filter_issues(result, "object set aside")] == ["no area", "outside"]


def test_read_labels_ignores_crowd_and_difficult_objects_and_requires_others(tmp_path):
    files = {
        "a.jpg": None,
        "x.json": make_coco_document([{"iscrowd": 1}]),
        "b.jpg": None,
        "b.xml": make_voc_xml(("shell", BOX, "<difficult>1</difficult>")),
    }
    assert [
        record.objects.ignored.tolist() for record in load_files(tmp_path / "some", files).dataset.photos
    ] == [
        [True],
        [True],
        [False],
    ]
    with pytest.raises(SortlineError, match="crowd or difficult"):
        sortline.read_labels(write_files(tmp_path / "all", files))


def test_read_labels_distinguishes_empty_from_missing_label_file(tmp_path):
    result = load_files(tmp_path, {"empty.jpg": None, "empty.txt": "", "missing.jpg": None})
    assert get_labels_by_path(result) == {"empty.jpg": [], "good.jpg": [("shell", BOX)]}
    assert [issue.image_path for issue in filter_issues(result, "left out")] == ["missing.jpg"]


def test_read_labels_rejects_class_file_when_encoding_is_unknown(tmp_path):
    with pytest.raises(SortlineError, match=r"classes.txt, line 2: .*UTF-8"):
        load_files(tmp_path, {"classes.txt": "shell\ndañado".encode("cp1252")})


def make_single_object_image(seed, color):
    image = Image.new("RGB", (120, 120), (200, 200, 200))
    ImageDraw.Draw(image).ellipse((20 + seed, 40, 89 + seed, 79), color)
    return encode_image(image, "PNG")


def test_read_labels_infers_boxes_and_angles_from_class_directories(tmp_path):
    files = {
        f"{name}/{seed}.png": make_single_object_image(seed, color)
        for name, color in [("shell", "brown"), ("kernel", "orange")]
        for seed in range(3)
    }
    dataset = sortline.read_labels(write_files(tmp_path, files)).dataset
    assert dataset.count_objects_by_class() == {"kernel": 3, "shell": 3}
    assert dataset.photos[0].objects.xyxy[0] == pytest.approx([20, 40, 90, 80], abs=1.5)
    assert abs(dataset.photos[0].objects.angle[0] - 90) > 88


def test_read_labels_does_not_treat_batch_directories_as_classes(tmp_path):
    files = {
        f"{name}/x.png": make_single_object_image(index, "brown")
        for index, name in enumerate(["day1", "day2", "2026-05-01"])
    }
    with pytest.raises(SortlineError, match="no labelled objects"):
        sortline.read_labels(write_files(tmp_path, files))


def test_read_labels_reports_injected_lint_issues(tmp_path):
    def make_sharp_image(seed):
        noise = np.random.default_rng(seed).integers(60, 200, (100, 200, 3), np.uint8)
        return Image.fromarray(noise).resize((400, 200), Image.NEAREST)

    images = {f"{index}": make_sharp_image(index) for index in range(8)}
    images |= {
        "dark": make_sharp_image(8).point(lambda value: value // 5),
        "soft": make_sharp_image(9).filter(ImageFilter.GaussianBlur(5)),
    }
    files = {f"{name}.png": encode_image(image, "PNG") for name, image in images.items()} | {
        f"{name}.txt": YOLO_ROW for name in images
    }
    files |= {
        "0.txt": YOLO_ROW * 2,
        "1.txt": "0 .5 .5 .9 .9",
        "again.jpg": encode_image(images["2"], quality=95),
        "again.txt": "1" + YOLO_ROW[1:],
    }
    result = sortline.read_labels(write_files(tmp_path, files))
    assert {(issue.kind, issue.image_path) for issue in result.findings} == {
        ("doubled box", "0.png"), ("odd size", "1.png"), ("labelled two ways", "2.png"), ("labelled two ways", "again.jpg"),
        ("too dark", "dark.png"), ("blurred", "soft.png"), ("rare class", ""),
    }  # fmt: skip
    assert len(get_labels_by_path(result)["0.png"]) == 1
