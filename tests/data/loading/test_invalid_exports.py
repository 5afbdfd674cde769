"""Real exports of annotation tools are loaded correctly, or rejected with a message that names the cause."""

import os

import numpy as np
import pytest
from PIL import Image, ImageDraw

import sortline
from sortline.data.loading.listing import hash_stable_files
from sortline.data.loading.loader import LoadOptions, load_source
from sortline.data.qc.directories import validate_directory
from sortline.data.writing import append_name_suffix, export_for_annotation
from sortline.errors import SortlineError
from sortline.io.source import DataSource
from support.helpers import (
    BOX,
    SIZE,
    YOLO_ROW,
    encode_image,
    get_labels_by_path,
    make_coco_document,
    make_image,
    make_voc_xml,
    write_files,
)

VALID_FILES = {"good/z.jpg": None, "good/z.xml": make_voc_xml(("shell", BOX))}
LABEL_STUDIO_BOX = {"x": 10, "y": 10, "width": 20, "height": 30, "rectanglelabels": ["shell"], "original_width": 200, "original_height": 100}  # fmt: skip


def load_files(directory, files, **options):
    return sortline.read_labels(write_files(directory, files), **options)


def get_issue_kinds(result, action):
    return [issue.kind for issue in result.findings if issue.action == action]


def make_cvat_xml(*images):
    image_elements = "".join(f'<image name="{name}">{shapes}</image>' for name, shapes in images)
    return f"<annotations>{image_elements}</annotations>"


def make_labelme_document(*shapes):
    return {
        "shapes": [
            dict(zip(("label", "shape_type", "points", "group_id"), shape, strict=False)) for shape in shapes
        ]
    }


def make_single_object_image(seed):
    image = Image.new("RGB", (120, 120), (200, 200, 200))
    ImageDraw.Draw(image).ellipse((20 + 5 * seed, 40, 70 + 5 * seed, 79), "brown")
    return encode_image(image, "PNG")


def make_class_directories(*names):
    return {f"{name}/{name}0.png": make_single_object_image(seed) for seed, name in enumerate(names)}


def make_exif_rotated_image(orientation=6):
    exif = Image.Exif()
    exif[274] = orientation
    return encode_image(make_image(), exif=exif)


UNKNOWN_FORMATS = {
    "export.json": [
        {"External ID": "north0.png", "objects": [{"bbox": {"top": 1}}]},
        {"External ID": "south0.png"},
    ],
    "ann/north0.png.json": {"objects": [{"points": {"exterior": [[1, 2], [3, 4]]}}]},
    "by-id.json": {"items": [{"id": 1, "polygon": []}]},
    "gt.txt": "north/north0.png\n1\n20 40 50 39\nsouth/south0.png\n1\n25 40 50 39",
    "regions.csv": 'filename,region\nnorth0.png,"{""x"": 3}"\nsouth0.png,"{""bbox"": 1}"',
    "dlib.xml": "<dataset><image file='north0.png'><box top='1'/></image></dataset>",
    "output.manifest": '{"source-ref": "s3://b/north0.png", "job": {"annotations": [{"left": 1}]}}',
    "boxes.xlsx": "binary",
    "train.tfrecord": "binary",
}


@pytest.mark.parametrize("name", UNKNOWN_FORMATS)
def test_read_labels_reports_unknown_format_instead_of_inferring_classes(tmp_path, name):
    with pytest.raises(SortlineError, match=f"{name}: .*(Export the labels as|Save a sheet of boxes as CSV)"):
        load_files(tmp_path, make_class_directories("north", "south") | {name: UNKNOWN_FORMATS[name]})


def test_read_labels_infers_class_directories_when_other_files_have_no_labels(tmp_path):
    other_files = {
        "README.txt": "Bounding boxes were not drawn.",
        "north/north0.json": {"gain": 2},
        "old.rar": "x",
    }
    other_files["weights.csv"] = "file,grams\nnorth0.png,1.5"
    result = load_files(tmp_path, make_class_directories("north", "south") | other_files)
    assert result.dataset.classes == ["north", "south"]
    assert {issue.file for issue in result.findings} >= set(other_files)


def test_read_labels_reports_masks_and_excludes_them_from_images(tmp_path):
    files = {
        f"{directory}/a.png": make_single_object_image(0)
        for directory in ("JPEGImages", "SegmentationClass", "SegmentationObject")
    }
    with pytest.raises(SortlineError, match="SegmentationClass: it holds segmentation masks"):
        load_files(tmp_path, files)
    result = load_files(tmp_path, {"Annotations/a.xml": make_voc_xml(("shell", BOX), size=(0, 0))})
    assert list(get_labels_by_path(result)) == ["JPEGImages/a.png"]
    assert not get_issue_kinds(result, "file set aside")


@pytest.mark.parametrize(
    "labels",
    [
        {"x.xml": make_cvat_xml(("a.jpg", '<polyline label="strand" points="5,5;90,60"/>'))},
        {"x.xml": make_cvat_xml(("a.jpg", '<blob label="strand"/>'))},
        {
            "a.json": make_labelme_document(
                ("shell", "rectangle", [[20, 10], [60, 40]]), ("strand", "linestrip", [[5, 5], [90, 60]])
            )
        },
        {"a.xml": "<annotation><item><name>shell</name><bndbox><xmin>1</xmin></bndbox></item></annotation>"},
        {"a.xml": make_voc_xml(("shell", (5, 5, 5, 9)))},
        {
            "x.json": [
                {
                    "image": "a.jpg",
                    "annotation_id": 1,
                    "tag": [{"imageDataURL": "", "bitmasklabels": ["shell"]}],
                }
            ]
        },
    ],
    ids=["polyline", "unknown shape", "line beside a box", "unknown element", "no area", "bitmask"],
)
def test_read_labels_excludes_image_when_shape_has_no_box(tmp_path, labels):
    result = load_files(tmp_path, VALID_FILES | {"a.jpg": None} | labels)
    assert list(get_labels_by_path(result)) == ["good/z.jpg"]
    assert get_issue_kinds(result, "photo set aside")


def test_read_labels_keeps_image_when_unsupported_shape_is_inside_box_or_ignored(tmp_path):
    shapes = [
        ("shell", "rectangle", [[20, 10], [60, 40]]),
        ("tip", "point", [[30, 20]]),
        ("edge", "line", [[0, 0], [9, 90]]),
    ]
    result = load_files(tmp_path, {"a.jpg": None, "a.json": make_labelme_document(*shapes)}, ignore=["edge"])
    assert get_labels_by_path(result) == {"a.jpg": [("shell", BOX)]}
    assert get_issue_kinds(result, "object set aside") == ["not an area"]


def test_validate_directory_fails_when_no_usable_image_remains(tmp_path):
    image_data = encode_image(make_image())
    files = {
        "a.jpg": image_data,
        "b.jpg": image_data,
        "a.xml": make_voc_xml(("shell", BOX)),
        "b.xml": make_voc_xml(("kernel", BOX)),
    }
    with pytest.raises(SortlineError, match=r"Nothing in .* can be used"):
        load_files(tmp_path / "copies", files)
    labels_only = write_files(tmp_path / "labels", {"a.xml": make_voc_xml(("shell", BOX))})
    with pytest.raises(SortlineError, match="holds no photos"):
        validate_directory(labels_only, LoadOptions(), require_images=True)


def test_read_labels_excludes_unfinished_images_and_keeps_background_images(tmp_path):
    box = '<box label="shell" xtl="20" ytl="10" xbr="60" ybr="40"/>'
    files = {f"{index}.jpg": None for index in range(2)}
    files |= {
        f"{index}.jpg": encode_image(make_image(index, box=(20 * index, 50, 20 * index + 40, 80)))
        for index in range(2, 7)
    }
    files |= {f"{index}.jpg": encode_image(make_image(index, box=(-9, -9, -5, -5))) for index in range(7, 11)}
    files["x.xml"] = make_cvat_xml(*((f"{index}.jpg", box * (index < 2)) for index in range(11)))
    result = load_files(tmp_path, files)
    assert [issue.image_path for issue in result.findings if issue.kind == "looks unfinished"] == [
        f"{index}.jpg" for index in range(2, 7)
    ]
    assert len(result.dataset.photos) == 6
    assert len(sortline.read_labels(tmp_path, keep_empty=True).dataset.photos) == 11


def test_read_labels_treats_label_studio_task_without_annotation_as_unlabeled(tmp_path):
    tasks = [
        {"id": 1, "image": "a.jpg", "annotation_id": None},
        {"id": 2, "image": "b.jpg", "annotation_id": 7},
    ]
    result = load_files(tmp_path, VALID_FILES | {"a.jpg": None, "b.jpg": None, "x.json": tasks})
    assert get_labels_by_path(result) == {"b.jpg": [], "good/z.jpg": [("shell", BOX)]}


def test_read_labels_excludes_image_when_box_disagrees_with_polygon(tmp_path):
    files = {"a.jpg": None, "x.json": make_coco_document([{"segmentation": [[120, 50, 160, 50, 150, 90]]}])}
    assert get_issue_kinds(load_files(tmp_path, VALID_FILES | files), "photo set aside") == [
        "bbox disagrees with outline"
    ]


@pytest.mark.parametrize("keypoints", [".15 .2 2 .25 .3 1", ".15 .2 .25 .3", ".15 .2 1 0 0 0", ".15 .2 2"])
def test_read_labels_rejects_keypoints_when_data_yaml_is_missing(tmp_path, keypoints):
    with pytest.raises(SortlineError, match="Keypoints are not read"):
        load_files(tmp_path, {"a.jpg": None, "a.txt": f"0 .2 .25 .15 .12 {keypoints}"})


def test_read_labels_parses_integer_sixth_column_as_degrees_only_when_boxes_agree(tmp_path):
    def format_rows(values, angles):
        sizes = np.abs([np.cos(np.radians(angles)), np.sin(np.radians(angles))]).T * 0.3 + 0.02
        return "\n".join(f"0 .5 .5 {w} {h} {value}" for (w, h), value in zip(sizes, values, strict=True))

    angles = [3, 88, 47, 171, 102, 21, 64, 133]
    assert (
        88
        in load_files(tmp_path, {"a.jpg": None, "a.txt": format_rows(angles, angles)})
        .dataset.photos[0]
        .objects.angle
    )
    with pytest.raises(SortlineError, match=r"could be a confidence, an id, .* ingest.sixth_column"):
        load_files(tmp_path, {"a.txt": format_rows(range(7, 15), angles)})
    assert np.isnan(load_files(tmp_path, {}, sixth_column="id").dataset.photos[0].objects.angle).all()


@pytest.mark.parametrize(
    ("labels", "expected_message"),
    [
        (
            {"x.json": make_coco_document([{"bbox": [left, 50, left + 20, 70]} for left in (90, 120, 150)])},
            "far outside",
        ),
        (
            {"a.xml": make_voc_xml(*(("shell", (left, 50, 20, 20)) for left in (90, 120, 150)))},
            "a width and a height",
        ),
        ({"x.csv": "image,cx,cy,w,h,rotation,class\na.jpg,40,25,40,30,0.5,shell"}, "degrees or radians"),
        ({"x.csv": "image,x,y,x,y,w,h,class\na.jpg,1,2,3,4,5,6,shell"}, "two columns are called 'x'"),
    ],
)
def test_read_labels_rejects_implausible_or_ambiguous_box_format(tmp_path, labels, expected_message):
    with pytest.raises(SortlineError, match=expected_message):
        load_files(tmp_path, {"a.jpg": None} | labels)


def test_read_labels_handles_labelme_groups_and_reserved_labels(tmp_path):
    def make_polygon(left):
        return [[left, 10], [left + 10, 10], [left + 10, 40], [left, 40]]

    shapes = [("shell", "polygon", make_polygon(left), 1) for left in (20, 50)]
    shapes += [("shell", "rectangle", make_polygon(left)[::2], 2) for left in (70, 90)]
    shapes += [("__ignore__", "polygon", make_polygon(120)), ("_background_", "polygon", make_polygon(150))]
    dataset = load_files(tmp_path, {"a.jpg": None, "a.json": make_labelme_document(*shapes)}).dataset
    labels = dataset.photos[0].objects
    assert dataset.classes == ["shell"]
    assert labels.xyxy[:, ::2].tolist() == [[20, 60], [70, 80], [90, 100], [120, 130]]
    assert labels.ignored.tolist() == [False, False, False, True]


def test_read_labels_distinguishes_cvat_masks_from_crowds(tmp_path):
    mask = {"iscrowd": 1, "segmentation": {"size": SIZE[::-1], "counts": [1]}}
    annotations = [mask | {"attributes": {"occluded": False}}, mask | {"bbox": [90, 10, 40, 30]}]
    result = load_files(tmp_path, {"a.jpg": None, "x.json": make_coco_document(annotations)})
    assert result.dataset.photos[0].objects.ignored.tolist() == [False, True]
    assert get_issue_kinds(result, "note").count("ignored object") == 1


def test_read_labels_keeps_angle_when_rotation_is_90_degrees(tmp_path):
    labels = make_coco_document([{"bbox": [70, 40, 60, 20], "attributes": {"rotation": 90}}])
    assert load_files(tmp_path, {"a.jpg": None, "x.json": labels}).dataset.photos[0].objects.angle[0] == 90


def test_read_labels_suggests_image_export_when_cvat_project_has_several_videos(tmp_path):
    meta = "<meta><project><tasks><task/><task/></tasks></project></meta>"
    with pytest.raises(SortlineError, match="'CVAT for images'"):
        load_files(
            tmp_path, {"frame_000000.png": None, "x.xml": f"<annotations>{meta}<track/></annotations>"}
        )


@pytest.mark.parametrize(("info", "box"), [({"contributor": "Label Studio"}, BOX), ({}, (20, 150, 60, 180))])
def test_read_labels_skips_exif_transpose_when_boxes_are_already_transposed(tmp_path, info, box):
    labels = make_coco_document([{"bbox": [*box[:2], 40, 30]}]) | {"info": info}
    assert get_labels_by_path(
        load_files(tmp_path, {"a.jpg": make_exif_rotated_image(), "x.json": labels})
    ) == {"a.jpg": [("shell", box)]}


def test_read_labels_reports_ambiguous_exif_orientation(tmp_path):
    files = {"a.jpg": make_exif_rotated_image(), "a.txt": YOLO_ROW, "classes.txt": "shell"}
    files |= {"b.jpg": make_exif_rotated_image(3), "b.xml": make_voc_xml(("shell", BOX))}
    assert get_issue_kinds(load_files(tmp_path, files), "note").count("EXIF frame unknown") == 2


def test_read_labels_strips_upload_prefix_but_not_date_prefix(tmp_path):
    image_names = ["tray 2 (b).jpg", "plateau_é.jpg", "x.jpg"]
    labels = ["5e6f7a8b-tray_2_b.txt", "plateau_%C3%A9.txt", "20240105-x.txt"]
    files = {f"images/{name}": None for name in image_names} | {f"labels/{name}": YOLO_ROW for name in labels}
    assert set(get_labels_by_path(load_files(tmp_path, files))) == {
        f"images/{name}" for name in image_names[:2]
    }


def test_read_labels_uses_first_annotation_and_agree_compares_both(tmp_path):
    annotations = [{"result": [{"value": LABEL_STUDIO_BOX | {"x": x}}]} for x in (10, 12)]
    result = load_files(
        tmp_path, {"a.jpg": None, "x.json": [{"data": {"image": "a.jpg"}, "annotations": annotations}]}
    )
    assert get_labels_by_path(result) == {"a.jpg": [("shell", BOX)]}
    assert "several annotations" in get_issue_kinds(result, "note")
    assert sortline.agree(tmp_path)["iou_mean"] == pytest.approx(36 / 44)


def test_read_labels_pairs_images_when_names_have_two_suffixes_or_repeat(tmp_path):
    files = {"a.png.jpg": None, "a.jpg": None, "a.png.txt": YOLO_ROW, "classes.txt": "shell"}
    files |= {"b.jfif": encode_image(make_image()), "b.txt": YOLO_ROW, "day1/c.jpg": None, "day1/d.jpg": None}
    files["x.json"] = make_coco_document([{}, {"image_id": 1}], names=["day2/c.jpg", "day1/d.jpg"])
    assert set(get_labels_by_path(load_files(tmp_path, files))) == {"a.png.jpg", "b.jfif", "day1/d.jpg"}


def test_read_labels_suggests_utf8_when_xml_has_other_encoding(tmp_path):
    with pytest.raises(SortlineError, match="Save the file as UTF-8"):
        load_files(tmp_path, {"a.jpg": None, "a.xml": make_voc_xml(("核桃", BOX)).encode("gbk")})


@pytest.mark.parametrize(
    ("class_files", "name"),
    [
        ({"data.yaml": "names: [RBC, Platelets]", "classes.txt": "RBC\nPlatelet"}, "Platelets"),
        ({"classes.txt": "a\nshell", "predefined_classes.txt": "dog\nperson"}, "shell"),
        ({"classes.txt": "a\nshell", "coco.yaml": "train: train2017\nnames: [person, bicycle]"}, "shell"),
        ({"config/data.yaml": "path: /home/x/set\ntrain: batch/images\nnames: [a, shell]"}, "shell"),
        ({"labels.txt": "a\nshell", "runs/train/labels.jpg": None}, "shell"),
        ({"classes.txt": "a\n\nshell\n\n"}, "shell"),
    ],
    ids=["misspelt", "labelImg's menu", "another set", "by its paths", "beside a plot", "double-spaced"],
)
def test_read_labels_selects_class_file_that_labels_use(tmp_path, class_files, name):
    files = {"batch/images/x.jpg": None, "batch/labels/x.txt": "1" + YOLO_ROW[1:]}
    assert load_files(tmp_path, files | class_files).dataset.classes == [name]


@pytest.mark.parametrize(
    ("class_files", "expected_message"),
    [
        (
            {"data.yaml": "names: [a, b, c]", "classes.txt": "a\nc\nb"},
            "Class 2 is 'c' in data.yaml and 'b' in classes.txt",
        ),
        ({"classes.txt": "a\n\nb\nc"}, "classes.txt, line 2: the line is blank"),
    ],
)
def test_read_labels_rejects_ambiguous_class_files_only_when_labels_use_them(
    tmp_path, class_files, expected_message
):
    assert load_files(tmp_path, VALID_FILES | class_files).dataset.classes == ["shell"]
    with pytest.raises(SortlineError, match=expected_message):
        load_files(tmp_path, {"x.jpg": None, "x.txt": "2" + YOLO_ROW[1:]})


def test_read_labels_assigns_splits_from_data_yaml(tmp_path):
    files = {f"images/{part}/x{part}.jpg": None for part in "abc"} | {
        f"labels/{part}/x{part}.txt": YOLO_ROW for part in "abc"
    }
    files |= {
        "data.yaml": "train: ../images/a\nval: [images/b]\ntest: held.txt\nnames: [s]",
        "held.txt": "./images/c/xc.jpg",
    }
    assert [record.split for record in load_files(tmp_path, files).dataset.photos] == ["train", "val", "test"]


def test_read_labels_accepts_class_names_that_start_like_batch_names(tmp_path):
    files = make_class_directories("lotus", "runt", "camo", "lot_b", "Run 12", "dayA", "monday")
    assert set(load_files(tmp_path, files).dataset.classes) == {"lotus", "runt", "camo"}


@pytest.mark.skipif(os.name != "posix", reason="it needs named pipes")
def test_load_source_reports_special_files_and_loads_others(tmp_path):
    directory = write_files(tmp_path / "source", VALID_FILES | {"b.jpg": None})
    for name in ("a.jpg", "b.txt", "c.zip"):
        os.mkfifo(directory / name)
    (directory / "d.jpg").symlink_to(directory / "gone.jpg")
    hashes = hash_stable_files(DataSource(directory), tmp_path / "listing.json", 0)
    for result in (
        sortline.read_labels(directory),
        load_source(DataSource(directory), LoadOptions(), hashes),
    ):
        assert [record.path for record in result.dataset.select_labeled().photos] == ["good/z.jpg"]
        excluded_files = {issue.file for issue in result.findings if issue.action.endswith("set aside")}
        assert excluded_files == {"a.jpg", "b.txt", "c.zip", "d.jpg"}


def test_write_labels_replaces_control_characters_and_reports_voc_losses(tmp_path):
    files = {"a\x01.jpg": None, "a\x01.txt": "0 .1 .1 .5 .2 .3 .6", "classes.txt": "sh\x02ell"}
    losses = sortline.write_labels(load_files(tmp_path / "source", files).dataset, "voc", tmp_path / "out")
    assert ["outlines: 1" in losses[0], "control characters" in losses[1]] == [True, True]
    assert "sh ell" in (tmp_path / "out/a\x01.xml").read_text(encoding="utf-8")


def test_export_for_annotation_keeps_both_images_when_names_conflict(tmp_path):
    boxes = [BOX, (90, 50, 150, 80)]
    for index in (0, 1, 1):
        files = {"a.jpg": encode_image(make_image(index)), "a.xml": make_voc_xml(("shell", boxes[index]))}
        export_for_annotation(load_files(tmp_path / "source", files).dataset, tmp_path / "out")
    result = sortline.read_labels(tmp_path / "out")
    assert sorted(get_labels_by_path(result).values()) == [[("shell", box)] for box in boxes]
    assert len({record.sha256 for record in result.dataset.photos}) == 2


def test_export_for_annotation_handles_names_at_length_limit(tmp_path):
    stem = "n" * 251
    dataset = load_files(
        tmp_path / "source", {f"{stem}.jpg": None, f"{stem}.txt": "0 .1 .1 .5 .2 .3 .6"}
    ).dataset
    export_for_annotation(dataset, tmp_path / "out")
    assert len(sortline.read_labels(tmp_path / "out").dataset.photos) == 1
    names = {append_name_suffix(tmp_path / f"{stem}{end}", ".boxes.jpg").name for end in "ab"}
    assert [len(name) for name in names] == [255, 255]
