"""Random labels in every format and text encoding are loaded unchanged, or reported as issues."""

import csv
import io
import json
from collections import Counter
from typing import NamedTuple
from xml.sax.saxutils import escape, quoteattr

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sortline.data.loading.loader import LoadOptions, load_source
from sortline.io.source import DataSource
from support.helpers import SIZE, SPECIAL_CLASS_NAMES, write_files

WIDTH, HEIGHT = SIZE
CLASSES = ["shell", *SPECIAL_CLASS_NAMES]
IMAGE_STEMS = ["a", "my nut [2]", "1670577347.002843", "核桃 é", "b.png"]


class LabeledBox(NamedTuple):
    name: str
    left: float
    top: float
    right: float
    bottom: float

    @property
    def xywh(self):
        return [self.left, self.top, self.right - self.left, self.bottom - self.top]

    @property
    def cxcywh(self):
        return [(self.left + self.right) / 2, (self.top + self.bottom) / 2, *self.xywh[2:]]

    @property
    def points(self):
        return [
            [self.left, self.top],
            [self.right, self.top],
            [self.right, self.bottom],
            [self.left, self.bottom],
        ]

    @property
    def polygon(self):
        return [value for point in self.points for value in point]

    @property
    def is_valid(self):
        return self.left < self.right <= WIDTH


def normalize_coordinates(values):
    return (np.reshape(values, (-1, 2)) / SIZE).ravel().tolist()


def make_dict(keys, values):
    return dict(zip(keys.split(), values, strict=True))


def format_xml_elements(keys, values):
    return "".join(f"<{key}>{value}</{key}>" for key, value in make_dict(keys, values).items())


def make_per_image_writer(suffix, serialize, **shared_files):
    return lambda items_by_image: (
        {f"{stem}.{suffix}": serialize(items) for stem, items in items_by_image.items()} | shared_files
    )


def make_yolo_writer(get_coordinates, **class_list):
    def format_rows(items):
        return "".join(
            " ".join(map(str, [CLASSES.index(item.name), *normalize_coordinates(get_coordinates(item))]))
            + "\n"
            for item in items
        )

    return make_per_image_writer("txt", format_rows, **class_list)


def make_voc_writer(format_geometry):
    def format_document(items):
        objects = "\n".join(
            f"<object><name>{escape(item.name)}</name>{format_geometry(item)}</object>" for item in items
        )
        return f"<annotation>\n{objects}\n</annotation>"

    return make_per_image_writer("xml", format_document)


def make_single_file_writer(name, serialize):
    return lambda items_by_image: {
        name: serialize({f"{stem}.jpg": items for stem, items in items_by_image.items()})
    }


def make_coco_writer(get_geometry):
    return make_single_file_writer("x.json", lambda items_by_image: {
        "images": [{"id": name, "file_name": name, "width": WIDTH, "height": HEIGHT} for name in items_by_image],
        "categories": [{"id": 3 * index, "name": name} for index, name in enumerate(CLASSES)],
        "annotations": [{"image_id": name, "category_id": 3 * CLASSES.index(item.name), **get_geometry(item)} for name, items in items_by_image.items() for item in items],
    })  # fmt: skip


def make_csv_writer(header, make_row, separator=","):
    def serialize(items_by_image):
        text = io.StringIO()
        rows = [make_row(name, item) for name, items in items_by_image.items() for item in items]
        if separator == ";":
            rows = [
                [str(cell).replace(".", ",") if isinstance(cell, float) else cell for cell in cells]
                for cells in rows
            ]
        csv.writer(text, delimiter=separator, lineterminator="\n").writerows([header.split(), *rows])
        return text.getvalue()

    return make_single_file_writer("x.csv", serialize)


def make_label_studio_region(item):
    return make_dict("x y width height", np.multiply(normalize_coordinates(item.xywh), 100).tolist()) | {"rectanglelabels": [item.name], "original_width": WIDTH, "original_height": HEIGHT}  # fmt: skip


def make_cvat_writer(format_shape):
    return make_single_file_writer("x.xml", lambda items_by_image: "<annotations>" + "".join(f"<image name={quoteattr(name)}>{''.join(map(format_shape, items))}</image>" for name, items in items_by_image.items()) + "</annotations>")  # fmt: skip


WRITERS = {
    "yolo": make_yolo_writer(lambda item: item.cxcywh, **{"classes.txt": "\n".join(CLASSES)}),
    "yolo outlines": make_yolo_writer(lambda item: item.polygon, **{"data.yaml": f"names: {json.dumps(CLASSES, ensure_ascii=False)}"}),
    "dota": make_per_image_writer("txt", lambda items: "".join(f"{' '.join(map(str, item.polygon))} {item.name} 0\n" for item in items)),
    "voc": make_voc_writer(lambda item: f"<bndbox>{format_xml_elements('xmin ymin xmax ymax', item[1:])}</bndbox>"),
    "rolabelimg": make_voc_writer(lambda item: f"<robndbox>{format_xml_elements('cx cy w h angle', [*item.cxcywh, 0])}</robndbox>"),
    "labelme xml": make_voc_writer(lambda item: "<polygon>" + "".join(f"<pt>{format_xml_elements('x y', point)}</pt>" for point in item.points) + "</polygon>"),
    "labelme": make_per_image_writer("json", lambda items: {"shapes": [{"label": item.name, "shape_type": "rectangle", "points": item.points[::-2]} for item in items]}),
    "coco": make_coco_writer(lambda item: {"bbox": item.xywh, "area": item.xywh[2] * item.xywh[3]}),
    "coco outlines": make_coco_writer(lambda item: {"segmentation": [item.polygon]}),
    "coco with corners": make_coco_writer(lambda item: {"bbox": item[1:], "segmentation": [item.polygon]}),
    "cvat": make_cvat_writer(lambda item: f'<box label={quoteattr(item.name)} xtl="{item.left}" ytl="{item.top}" xbr="{item.right}" ybr="{item.bottom}"/>'),
    "cvat outlines": make_cvat_writer(lambda item: f"<polygon label={quoteattr(item.name)} points='" + ";".join(f"{x},{y}" for x, y in item.points) + "'/>"),
    "label studio": make_single_file_writer("x.json", lambda items_by_image: [{"data": {"image": f"/data/upload/1/0a1b2c3d-{name}"}, "annotations": [{"result": [{"value": make_label_studio_region(item)} for item in items]}]} for name, items in items_by_image.items()]),
    "label studio min": make_single_file_writer("x.json", lambda items_by_image: [{"image": name, "annotation_id": 1, "label": list(map(make_label_studio_region, items))} for name, items in items_by_image.items()]),
    "create ml": make_single_file_writer("x.json", lambda items_by_image: [{"image": name, "annotations": [{"label": item.name, "coordinates": make_dict("x y width height", item.cxcywh)} for item in items]} for name, items in items_by_image.items()]),
    "via": make_single_file_writer("x.json", lambda items_by_image: {name: {"filename": name, "regions": [{"shape_attributes": {"name": "rect"} | make_dict("x y width height", item.xywh), "region_attributes": {"kind": item.name}} for item in items]} for name, items in items_by_image.items()}),
    "edge impulse": make_single_file_writer("info.labels", lambda items_by_image: {"files": [{"path": name, "boundingBoxes": [{"label": item.name} | make_dict("x y width height", item.xywh) for item in items]} for name, items in items_by_image.items()]}),
    "ndjson": make_single_file_writer("x.ndjson", lambda items_by_image: "\n".join(map(json.dumps, [{"type": "dataset", "class_names": dict(enumerate(CLASSES))}, *({"file": name, "annotations": {"boxes": [[CLASSES.index(item.name), *normalize_coordinates(item.cxcywh)] for item in items]}} for name, items in items_by_image.items())]))),
    "csv": make_csv_writer("image class xmin ymin xmax ymax", lambda name, item: [name, *item]),
    "csv with decimal commas": make_csv_writer("Label X Y Width Height File", lambda name, item: [item.name, *item.xywh, name], ";"),
    "csv of centres": make_csv_writer("file width height cx cy box_w box_h class", lambda name, item: [name, *SIZE, *item.cxcywh, item.name], "\t"),
    "csv of corners": make_csv_writer("image x1 y1 x2 y2 x3 y3 x4 y4 class", lambda name, item: [name, *item.polygon, item.name]),
    "csv without a header": make_csv_writer("", lambda name, item: [name, *item[1:], item.name]),
    "make sense": make_csv_writer("", lambda name, item: [item.name, *item.xywh, name, *SIZE]),
}  # fmt: skip
ENCODERS = {
    "plain": str.encode,
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "blank last lines": lambda text: f"{text}\n\n".encode(),
}


@st.composite
def draw_labeled_box(draw):
    """Draw a box that is usually valid, and otherwise has no area or lies outside the image."""
    left, top = draw(st.integers(0, 600)) / 4, draw(st.integers(0, 240)) / 4
    width, height = draw(st.integers(16, 160)) / 4, draw(st.integers(16, 160)) / 4
    defect = draw(st.sampled_from([""] * 10 + ["no area", "outside"]))
    left = WIDTH + 5.0 if defect == "outside" else left
    return LabeledBox(
        draw(st.sampled_from(CLASSES)), left, top, left + width * (defect != "no area"), top + height
    )


@pytest.mark.parametrize("writer", WRITERS)
@settings(max_examples=20)
@given(
    st.dictionaries(
        st.sampled_from(IMAGE_STEMS),
        st.lists(draw_labeled_box(), min_size=1, max_size=5),
        min_size=1,
        max_size=3,
    ),
    st.sampled_from(list(ENCODERS)),
)
def test_load_source_returns_or_reports_every_object(tmp_path_factory, writer, items_by_image, encoding):
    labels = {
        name: ENCODERS[encoding](content if isinstance(content, str) else json.dumps(content, indent=1))
        for name, content in WRITERS[writer](items_by_image).items()
    }
    directory = write_files(
        tmp_path_factory.mktemp("labels"), labels | {f"{stem}.jpg": None for stem in items_by_image}
    )
    result = load_source(DataSource(directory), LoadOptions())
    exclusions = [issue for issue in result.findings if issue.action.endswith("set aside")]
    assert all(issue.file in labels for issue in exclusions)
    if all(item.is_valid for items in items_by_image.values() for item in items):
        assert not exclusions
    excluded_counts = Counter(issue.image_path for issue in exclusions if issue.action == "object set aside")
    for record in result.dataset.photos:
        items = items_by_image[record.path.removesuffix(".jpg")]
        if not record.is_labeled:
            assert any(
                issue.image_path in (record.path, "") and issue.action != "object set aside"
                for issue in exclusions
            )
            continue
        valid_items = [item for item in items if item.is_valid]
        assert [result.dataset.classes[class_id] for class_id in record.objects.class_id] == [
            item.name for item in valid_items
        ]
        assert record.objects.xyxy == pytest.approx(np.array([item[1:] for item in valid_items]), abs=0.01)
        assert excluded_counts[record.path] == len(items) - len(valid_items)


def test_load_source_infers_coco_corners_when_box_is_near_origin(tmp_path):
    box = LabeledBox("shell", 0.0, 0.25, 4.0, 4.25)
    directory = write_files(tmp_path, WRITERS["coco with corners"]({"a": [box]}) | {"a.jpg": None})
    (record,) = load_source(DataSource(directory), LoadOptions()).dataset
    assert record.objects.xyxy.tolist() == [[0.0, 0.25, 4.0, 4.25]]
