import pytest

import sortline
from sortline.data.qc.lint import lint_dataset
from sortline.errors import SortlineError
from sortline.io.files import read_json
from sortline.pipeline import paths
from sortline.pipeline.workspace import Workspace
from sortline.project.init import init_project
from sortline.structures.detections import Detections
from support.helpers import (
    BOX,
    YOLO_ROW,
    encode_image,
    make_dataset,
    make_image,
    make_voc_xml,
    run_stages,
    write_files,
)

PASS_HEADLINE = "The labels are sound enough to train on"
LABELED_FILES = {
    f"{index}.{suffix}": text for index in range(12) for suffix, text in (("jpg", None), ("txt", YOLO_ROW))
}


@pytest.fixture(scope="module")
def blank_project(tmp_path_factory):
    directory = tmp_path_factory.mktemp("qc_gate")
    init_project(
        directory / "project",
        write_files(directory / "source", LABELED_FILES),
        settings=["scan.settle_seconds=0"],
    )
    return directory / "project"


def run_qc_stage(project, directory, files, corrections=None, *settings):
    path_settings = [
        f"ingest.source={write_files(directory / 'source', LABELED_FILES | files)}",
        f"qc.corrections={write_files(directory / 'corrections', corrections or {})}",
    ]
    run_stages(project, "scan", "qc", *path_settings, *settings)
    return read_json(project / paths.QC_SUMMARY)


@pytest.mark.parametrize(
    ("files", "warning"),
    [
        ({f"new{index}.jpg": None for index in range(8)}, "no labels, which are left out: 8"),
        ({f"{index}.txt": "" for index in range(8)}, "have none labelled, which are left out: 8"),
        ({f"{index}.txt": YOLO_ROW * 2 for index in range(8)}, "drawn twice: 8"),
        ({f"gone{index}.txt": YOLO_ROW for index in range(50)}, "the source lacks: 50"),
        (
            {f"{split}/x.{suffix}": data for split in ("train", "valid") for suffix, data in (("jpg", encode_image(make_image())), ("txt", YOLO_ROW))},
            "another of the source's own splits: 1",
        ),
    ],
)  # fmt: skip
def test_qc_stage_warns_when_issues_are_frequent(blank_project, tmp_path, files, warning):
    summary = run_qc_stage(blank_project, tmp_path, files)
    assert summary["verdict"] != PASS_HEADLINE
    assert warning in " ".join(summary["warnings"])


def test_qc_stage_keeps_unfinished_images_when_configured(blank_project, tmp_path):
    files = {f"{index}.txt": "" for index in range(8)}
    summary = run_qc_stage(blank_project, tmp_path, files, {}, "qc.keep_empty_photos=true")
    assert (summary["photos_without_objects"], summary["photos_unlabelled"]) == (8, 0)


def test_qc_stage_passes_clean_labels(blank_project, tmp_path):
    assert run_qc_stage(blank_project, tmp_path, {})["verdict"] == PASS_HEADLINE


@pytest.mark.parametrize("with_copy", [False, True])
def test_qc_stage_excludes_image_with_invalid_correction(blank_project, tmp_path, with_copy):
    corrections = {"fixed/3.txt": "0 1 2", "4.txt": "0 .5 .5 .2 .2"}
    if with_copy:
        corrections["fixed/3.jpg"] = (blank_project.parent / "source/3.jpg").read_bytes()
    else:
        corrections["3.txt"] = corrections.pop("fixed/3.txt")
    assert run_qc_stage(blank_project, tmp_path, {}, corrections)["photos_set_aside"] == 1
    records_by_path = {
        record.path: record
        for record in Workspace.from_project(blank_project).load_dataset(paths.VALIDATED_DATASET).photos
    }
    assert "3.jpg" not in records_by_path
    assert records_by_path["4.jpg"].objects.xyxy.tolist() == [[80, 40, 120, 60]]


def test_qc_stage_fails_when_corrections_file_is_unreadable(blank_project, tmp_path):
    with pytest.raises(SortlineError, match=r"old labels: all.json, line 1"):
        run_qc_stage(blank_project, tmp_path, {}, {"all.json": '{"images": ['})


def test_lint_dataset_reports_no_size_outlier_when_image_is_cropped_or_scaled():
    def make_records(count, box_size, image_size):
        return make_dataset(
            [Detections.from_arrays([(10, 10, 10 + box_size, 10 + box_size)], [0])] * count,
            "a",
            (image_size, image_size),
        ).photos

    dataset = make_dataset([], "a")
    dataset.photos = (
        make_records(30, 50, 1000)
        + make_records(3, 50, 200)
        + make_records(3, 200, 4000)
        + make_records(6, 300, 900)
    )
    assert not lint_dataset(dataset, {})[1]
    dataset.photos += make_records(1, 300, 1000)
    assert [issue.kind for issue in lint_dataset(dataset, {})[1]] == ["odd size"]


def test_read_labels_keeps_polygon_when_box_duplicates_it(tmp_path):
    polygon_xml = (
        "<polygon><pt><x>20</x><y>10</y></pt><pt><x>60</x><y>30</y></pt><pt><x>50</x><y>40</y></pt></polygon>"
    )
    voc_xml = make_voc_xml(("shell", BOX)).replace(
        "</annotation>", f"<object><name>shell</name>{polygon_xml}</object></annotation>"
    )
    detections = (
        sortline.read_labels(write_files(tmp_path, {"a.jpg": None, "a.xml": voc_xml}))
        .dataset.photos[0]
        .objects
    )
    assert detections.polygon.tolist() == [[20, 10, 60, 30, 50, 40]]
