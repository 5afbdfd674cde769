import json
import math
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

import sortline
from sortline.data.formats import parse_label_file
from sortline.data.formats.base import LabelParseError, parse_number
from sortline.errors import SortlineError
from sortline.ops.boxes import compute_box_corners, polygon_to_xyxy
from support.helpers import BOX, YOLO_ROW, get_labels_by_path, make_coco_document, make_voc_xml, write_files

CLASS_FILE = {"classes.txt": "shell\n"}
LABEL_STUDIO_BOX = {"x": 10, "y": 10, "width": 20, "height": 30, "rectanglelabels": ["shell"]}
LABEL_STUDIO_SIZE = {"original_width": 200, "original_height": 100}


def make_cvat_xml(shape):
    return f'<annotations><image name="a.jpg" width="200" height="100">{shape}</image></annotations>'


def make_label_studio_tasks(value):
    return [
        {
            "data": {"image": "/data/upload/1/8f3a1c2b-a.jpg"},
            "annotations": [{"result": [{"value": value, **LABEL_STUDIO_SIZE}]}],
        }
    ]


def make_labelme_document(shape_type, points):
    return {
        "imagePath": "..\\old\\a.jpg",
        "shapes": [{"label": "shell", "shape_type": shape_type, "points": points}],
    }


AXIS_ALIGNED_EXPORTS = {
    "yolo": {"a.txt": YOLO_ROW, **CLASS_FILE},
    "yolo, obj.names": {"a.txt": YOLO_ROW, "obj.names": "shell"},
    "yolo, data.yaml": {"a.txt": YOLO_ROW, "data.yaml": "names:\n  0: shell"},
    "yolo, closed polygon": {"a.txt": "0 .1 .1 .3 .1 .3 .4 .1 .4 .1 .1", **CLASS_FILE},
    "yolo, mark and CRLF": {"a.txt": "\ufeff\r\n0\t0.2\t0.25\t0.2\t0.3\r\n\r\n", "classes.txt": "\ufeffshell\r\n"},
    "yolo, decimal commas": {"a.txt": "0 0,2 0,25 0,2 0,3", **CLASS_FILE},
    "yolo, semicolons": {"a.txt": "0;0,2;0,25;0,2;0,3", **CLASS_FILE},
    "yolo, commas": {"a.txt": "0.0, 0.2, 0.25, 0.2, 0.3", **CLASS_FILE},
    "yolo, UTF-16": {"A.TXT": YOLO_ROW.encode("utf-16"), **CLASS_FILE},
    "voc": {"a.xml": make_voc_xml(("shell", BOX))},
    "voc, no size and a stale path": {"a.xml": make_voc_xml(("shell", BOX), size=(0, 0), extra="<filename>C:\\x\\old.jpg</filename>")},
    "coco": {"x.json": make_coco_document([{}])},
    "coco, ids from 0 and a parent": {"x.json": make_coco_document([{"category_id": 7}], [(7, "shell"), (0, "nuts")])},
    "cvat": {"x.xml": make_cvat_xml('<box label="shell" xtl="20" ytl="10" xbr="60" ybr="40"/>')},
    "labelme": {"a.json": make_labelme_document("rectangle", [[60, 40], [20, 10]])},
    "label studio": {"x.json": make_label_studio_tasks(LABEL_STUDIO_BOX)},
    "label studio, min": {"x.json": [{"image": "a.jpg", "annotation_id": 1, "label": [LABEL_STUDIO_BOX | LABEL_STUDIO_SIZE]}]},
    "create ml": {"x.json": [{"image": "a.jpg", "annotations": [{"label": "shell", "coordinates": {"x": 40, "y": 25, "width": 40, "height": 30}}]}]},
    "dota": {"a.txt": "imagesource:x\ngsd:1\n20 10 60 10 60 40 20 40 shell 0"},
    "csv, no header": {"x.csv": "a.jpg,20,10,60,40,shell"},
    "csv, class second": {"x.csv": "a.jpg,shell,20,10,60,40"},
    "csv, numbered classes": {"x.csv": "a.jpg,20,10,60,40,0", **CLASS_FILE},
    "csv, tensorflow": {"x.csv": "filename,width,height,class,xmin,ymin,xmax,ymax\na.jpg,200,100,shell,20,10,60,40"},
    "csv, width and height": {"x.csv": "Label,Image,X,Y,Width,Height\nshell,a.jpg,20,10,40,30"},
    "csv, centres in fractions": {"x.csv": "image,class,cx,cy,w,h\na,shell,.2,.25,.2,.3"},
    "csv, the photo's size and the box's": {"x.csv": "filename,width,height,class,x_center,y_center,box_w,box_h\na.jpg,200,100,shell,40,25,40,30"},
    "csv, corners from 0": {"x.csv": "image,x0,y0,x1,y1,class\na.jpg,20,10,60,40,shell"},
    "csv, make sense": {"x.csv": "shell,20,10,40,30,a.jpg,200,100"},
    "label studio, csv": {"x.csv": 'annotation_id,annotator,id,image,label\n1,1,1,/data/upload/3/1a2b3c4d-a.jpg,"' + json.dumps([LABEL_STUDIO_BOX | LABEL_STUDIO_SIZE]).replace('"', '""') + '"'},
    "labelme xml": {"a.xml": "<annotation><object><name>shell</name><type>bounding_box</type><polygon><pt><x>20</x><y>10</y></pt><pt><x>60</x><y>40</y></pt></polygon></object><object><name>old</name><deleted>1</deleted></object></annotation>"},
    "via": {"x.json": {"a.jpg9": {"filename": "a.jpg", "regions": [{"shape_attributes": {"name": "rect", "x": 20, "y": 10, "width": 40, "height": 30}, "region_attributes": {"kind": "shell"}}]}}},
    "via, a project": {"x.json": {"_via_img_metadata": {"a": {"filename": "a.jpg", "regions": {"0": {"shape_attributes": {"name": "polygon", "all_points_x": [20, 60, 60, 20], "all_points_y": [10, 10, 40, 40]}, "region_attributes": {"Class": {"shell": True}, "quality": "good"}}}}}}},
    "edge impulse": {"bounding_boxes.labels": {"boundingBoxes": {"a.jpg": [{"label": "shell", "x": 20, "y": 10, "width": 40, "height": 30}]}}},
    "ndjson": {"x.ndjson": '{"type": "dataset", "class_names": {"3": "shell"}}\n{"type": "image", "file": "a.jpg", "split": "val", "annotations": {"boxes": [[3, 0.2, 0.25, 0.2, 0.3]]}}\n'},
    "voc in fractions": {"a.xml": make_voc_xml(("shell", (0.1, 0.1, 0.3, 0.4)))},
    "coco in fractions": {"x.json": make_coco_document([{"bbox": [0.1, 0.1, 0.2, 0.3]}])},
    "coco with corners, told by the area": {"x.json": make_coco_document([{"bbox": BOX, "area": 1200}])},
    "coco with centres, told by the outline": {"x.json": make_coco_document([{"bbox": [40, 25, 40, 30], "segmentation": [[20, 10, 60, 10, 60, 40, 20, 40]]}])},
    "csv, from a spreadsheet": {"x.CSV": "\ufeffsep=;\r\nNuts, May\r\n;;\r\nImage;X1;Y1;X2;Y2;Class;\r\n\r\na.jpg;20,0;10;60;40,2;shell;\r\nTotal;20;10;60;40;\r\n"},
}  # fmt: skip

# A box rotated 30° clockwise about its center.
ROTATED_CORNERS = compute_box_corners((80, 40, 140, 60), 30)
ROTATED_POLYGON = [value for point in ROTATED_CORNERS for value in point]
ROTATED_EXPORTS = {
    "yolo obb": {"a.txt": "0 " + " ".join(f"{x / 200} {y / 100}" for x, y in ROTATED_CORNERS), **CLASS_FILE},
    "dota": {"a.txt": " ".join(map(str, ROTATED_POLYGON)) + " shell 0"},
    "rolabelimg": {"a.xml": f"<annotation><object><name>shell</name><robndbox><cx>110</cx><cy>50</cy><w>20</w><h>60</h><angle>{math.radians(120)}</angle></robndbox></object></annotation>"},
    "cvat": {"x.xml": make_cvat_xml('<box label="shell" xtl="80" ytl="40" xbr="140" ybr="60" rotation="30"/>')},
    "cvat's coco": {"x.json": make_coco_document([{"bbox": [80, 40, 60, 20], "attributes": {"rotation": 30}}])},
    "csv, four corners": {"x.csv": "image,x1,y1,x2,y2,x3,y3,x4,y4,class\na.jpg," + ",".join(map(str, ROTATED_POLYGON)) + ",shell"},
    "coco outline": {"x.json": make_coco_document([{"bbox": [], "segmentation": [ROTATED_POLYGON]}])},
    "x-anylabeling": {"a.json": make_labelme_document("rotation", ROTATED_CORNERS)},
    "label studio": {"x.json": make_label_studio_tasks(LABEL_STUDIO_BOX | {"x": ROTATED_CORNERS[0][0] / 2, "y": ROTATED_CORNERS[0][1], "width": 30, "height": 20, "rotation": 30})},
}  # fmt: skip


@pytest.mark.parametrize("name", AXIS_ALIGNED_EXPORTS)
def test_read_labels_returns_same_box_for_every_format(tmp_path, name):
    result = sortline.read_labels(write_files(tmp_path, {"a.jpg": None, **AXIS_ALIGNED_EXPORTS[name]}))
    assert get_labels_by_path(result) == {"a.jpg": [("shell", BOX)]}
    assert result.dataset.classes == ["shell"]
    assert math.isnan(result.dataset.photos[0].objects.angle[0])


@pytest.mark.parametrize("name", ROTATED_EXPORTS)
def test_read_labels_returns_angle_and_enclosing_box_when_box_is_rotated(tmp_path, name):
    labels = (
        sortline.read_labels(write_files(tmp_path, {"a.jpg": None, **ROTATED_EXPORTS[name]}))
        .dataset.photos[0]
        .objects
    )
    assert labels.xyxy[0] == pytest.approx(polygon_to_xyxy(ROTATED_CORNERS), abs=0.01)
    assert labels.angle[0] == pytest.approx(150, abs=0.01)


def test_read_labels_accepts_mixed_boxes_and_oriented_boxes_in_one_file(tmp_path):
    rows = YOLO_ROW + ROTATED_EXPORTS["yolo obb"]["a.txt"] + "\n0 .8 .1 .85 .1 .85 .9 .8 .9"
    labels = (
        sortline.read_labels(write_files(tmp_path, {"a.jpg": None, "a.txt": rows})).dataset.photos[0].objects
    )
    assert labels.angle == pytest.approx([math.nan, 150, 90], nan_ok=True, abs=0.01)


def test_read_labels_parses_tobacco_sixth_column_as_degrees(tmp_path):
    directory = write_files(tmp_path, {"a.jpg": None, "a.txt": "0 0.2 0.25 0.2 0.3 -141.75"})
    labels = sortline.read_labels(directory).dataset.photos[0].objects
    assert (labels.xyxy.tolist(), labels.angle.tolist()) == ([list(BOX)], [218.25])


def test_read_labels_requires_sixth_column_option_when_ambiguous(tmp_path):
    directory = write_files(tmp_path, {"a.jpg": None, "a.txt": "0 0.2 0.25 0.2 0.3 0.5"})
    with pytest.raises(SortlineError, match=r"a.txt, line 1: .* ingest.sixth_column"):
        sortline.read_labels(directory)
    angles = [
        sortline.read_labels(directory, sixth_column).dataset.photos[0].objects.angle[0]
        for sixth_column in ("degrees", "radians", "confidence")
    ]
    assert angles == pytest.approx([0.5, math.degrees(0.5), math.nan], nan_ok=True)


def test_read_labels_requires_csv_header_when_columns_are_ambiguous(tmp_path):
    with pytest.raises(SortlineError, match="Add a header"):
        sortline.read_labels(write_files(tmp_path, {"a.jpg": None, "x.csv": "a.jpg,120,60,40,30,shell"}))


@pytest.mark.parametrize("text", ["1,234.5", "1.234,5", "1 234,5", "1\u00a0234.5", "1'234.5", "１２３４.５"])
def test_parse_number_accepts_locale_formats(text):
    assert parse_number(text) == 1234.5


def test_read_labels_rejects_ambiguous_comma_in_csv_number(tmp_path):
    with pytest.raises(SortlineError, match="line 2: the comma in '1,020'"):
        sortline.read_labels(
            write_files(
                tmp_path, {"a.jpg": None, "x.csv": 'image,x1,y1,x2,y2,class\na.jpg,"1,020",10,60,40,shell'}
            )
        )


@pytest.mark.parametrize(
    "cells", ['"1,001.5";10;"1,060";40', "1.001,5;10;1.060;40", "1001,500;10,000;1060,000;40,000"]
)
def test_parse_label_file_infers_decimal_separator_from_other_cells(cells):
    label_file = parse_label_file(
        "x.csv", f"image;x1;y1;x2;y2;class\na.jpg;{cells};shell".encode(), has_image=False
    )
    assert label_file.annotations[0].shapes[0].points == [(1001.5, 10), (1060, 40)]


def test_read_labels_loads_zip_with_mixed_formats(tmp_path):
    for name in ("yolo", "voc", "coco", "cvat", "labelme"):
        write_files(
            tmp_path / "source",
            {
                f"{name}/{file}": content
                for file, content in {"a.jpg": None, **AXIS_ALIGNED_EXPORTS[name]}.items()
            },
        )
    labels_by_path = get_labels_by_path(
        sortline.read_labels(shutil.make_archive(tmp_path / "export", "zip", tmp_path / "source"))
    )
    assert list(labels_by_path.values()) == [[("shell", BOX)]] * 5


@pytest.mark.parametrize("to", ["coco", "yolo", "voc"])
@pytest.mark.parametrize("rows", [ROTATED_EXPORTS["yolo obb"]["a.txt"], "0 0.2 0.25 0.2 0.3 38.25"])
def test_write_labels_round_trips_boxes_and_angles(tmp_path, to, rows):
    files = {"images/a b.jpg": None, "labels/a b.txt": rows, "classes.txt": "<黑斑 & co>"}
    original = sortline.read_labels(write_files(tmp_path / "source", files))
    sortline.write_labels(original.dataset, to, tmp_path / "out")
    reloaded = sortline.read_labels(write_files(tmp_path / "out", {"images/a b.jpg": None}))
    assert get_labels_by_path(reloaded) == get_labels_by_path(original)
    assert reloaded.dataset.photos[0].objects.angle == pytest.approx(
        original.dataset.photos[0].objects.angle, abs=0.02
    )


def test_write_labels_rejects_output_inside_source(tmp_path):
    dataset = sortline.read_labels(write_files(tmp_path, {"a.jpg": None, "a.txt": YOLO_ROW})).dataset
    with pytest.raises(SortlineError, match="never changed"):
        sortline.write_labels(dataset, "yolo", tmp_path)


@pytest.mark.parametrize(
    "document",
    [
        [{"file": "a.jpg", "boxes": [{"left": 20, "top": 10}]}],
        make_label_studio_tasks({"x": 20, "y": 25, "radiusX": 10, "radiusY": 15, "ellipselabels": ["shell"]}),
        make_label_studio_tasks({"format": "rle", "rle": [0, 1], "brushlabels": ["shell"]}),
    ],
    ids=["unknown", "ellipse", "brush"],
)
def test_read_labels_excludes_image_when_objects_are_unsupported(tmp_path, document):
    files = {"a.jpg": None, "x.json": document, "b.jpg": None, "b.txt": YOLO_ROW, **CLASS_FILE}
    result = sortline.read_labels(write_files(tmp_path, files))
    assert list(get_labels_by_path(result)) == ["b.jpg"]
    assert "a.jpg" in [issue.image_path for issue in result.findings]


def test_read_labels_rejects_keypoints_when_data_yaml_has_kpt_shape(tmp_path):
    files = {
        "a.jpg": None,
        "a.txt": "0 .2 .25 .2 .3 .2 .2 .3 .3",
        "data.yaml": "kpt_shape: [2, 2]\nnames: [a]",
    }
    with pytest.raises(SortlineError, match="keypoints"):
        sortline.read_labels(write_files(tmp_path, files))


SAMPLES = [
    (name, content)
    for files in [*AXIS_ALIGNED_EXPORTS.values(), *ROTATED_EXPORTS.values()]
    for name, content in files.items()
]


@given(st.sampled_from(SAMPLES), st.data())
def test_parse_label_file_raises_only_expected_errors_when_file_is_corrupted(sample, data):
    name, content = sample
    original = (
        json.dumps(content).encode()
        if isinstance(content, dict | list)
        else content
        if isinstance(content, bytes)
        else content.encode()
    )
    start = data.draw(st.integers(0, len(original)))
    replacement = data.draw(
        st.sampled_from([b"", b"null", b"nan", b"[]", b'"', b"-", b"1e999", b"\xff", b"\n", b"\0"])
    )
    corrupted = original[:start] + replacement + original[start + data.draw(st.integers(0, 6)) :]
    try:
        label_file = parse_label_file(name, corrupted, has_image=True)
    except (LabelParseError, SortlineError) as error:
        assert str(error)
    else:
        points = [
            point
            for image_annotations in (label_file.annotations if label_file else ())
            for shape in image_annotations.shapes
            for point in shape.points
        ]
        assert all(math.isfinite(value) for point in points for value in point)


@pytest.mark.parametrize("name", ["x.json", "x.xml"])
def test_parse_label_file_rejects_excessive_nesting(name):
    with pytest.raises(LabelParseError):
        parse_label_file(name, (b"[" if name == "x.json" else b"<a>") * 100_000, has_image=False)


def test_parse_label_file_rejects_external_xml_entities(tmp_path):
    secret = write_files(tmp_path, {"secret": "hidden"}) / "secret"
    text = f'<!DOCTYPE a [<!ENTITY e SYSTEM "{secret.as_uri()}">]>' + make_voc_xml(("&e;", BOX))
    with pytest.raises(LabelParseError, match="entities"):
        parse_label_file("a.xml", text.encode(), has_image=True)
