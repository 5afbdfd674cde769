"""Label edits and review decisions, from FiftyOne documents to pipeline tables, without a database."""

import shutil
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sortline
from sortline.browse import documents
from sortline.browse.cases import build_error_cases
from sortline.browse.contents import load_project_contents
from sortline.data.qc import edits
from sortline.data.qc.edit_sources import APPROVED_PATH_PREFIX, read_edit_files
from sortline.data.qc.tags import SUSPECTS_FIELD, Tag, format_object_key, write_tags
from sortline.data.synthetic.writing import write_demo_dataset
from sortline.errors import SortlineError
from sortline.evaluation.matching import compute_confusion_matrix, count_errors, match_detections
from sortline.evaluation.suspects import filter_unresolved_suspects
from sortline.io.files import read_json
from sortline.pipeline import paths
from sortline.pipeline.workspace import Workspace
from sortline.project.init import init_project
from sortline.structures.dataset import ImageRecord
from sortline.structures.detections import Detections
from support.helpers import SPECIAL_CLASS_NAMES, run_stages

SHA256 = "ab" * 32


def make_random_detections(rng, count):
    corners = rng.uniform(0, 150, (count, 2))
    xyxy = np.hstack([corners, corners + rng.uniform(20, 50, (count, 2))])
    polygons = [[*box[:2], box[2], box[1], *box[2:]] if rng.random() < 0.5 else None for box in xyxy.tolist()]
    angles = np.where(rng.random(count) < 0.5, rng.uniform(0, 359, count), np.nan)
    scores = np.where(rng.random(count) < 0.5, rng.uniform(0.1, 0.9, count), 1)
    return Detections.from_arrays(xyxy, rng.integers(0, 5, count), scores, angles, polygon=polygons)


@given(st.integers(0, 10_000), st.integers(0, 6))
def test_labels_round_trip_through_documents_and_edit_file(tmp_path_factory, seed, count):
    labels = make_random_detections(np.random.default_rng(seed), count)
    labels.ignored[4:] = True
    record = ImageRecord("a/b.jpg", SHA256, 333, 211, labels)
    label_documents = documents.to_detection_documents(record, labels, SPECIAL_CLASS_NAMES)
    saved, classes = documents.parse_detection_documents(
        label_documents[:4], label_documents[4:], documents.extract_polygons(label_documents), 333, 211
    )
    directory = tmp_path_factory.getbasetemp() / "round trip"
    edits.write_edit(
        directory, edits.LabelEdit(replace(record, objects=saved, path=f"renamed-{seed}.jpg"), classes)
    )
    (edit,) = edits.parse_edits(read_edit_files(directory), directory).values()
    restored = edit.record.objects.remap_classes(edit.classes, SPECIAL_CLASS_NAMES)
    for column in ("xyxy", "class_id", "score", "angle", "ignored"):
        np.testing.assert_allclose(getattr(restored, column), getattr(labels, column), atol=0.01)
    for polygon, original in zip(restored.polygon, labels.polygon, strict=True):
        assert polygon == pytest.approx(original, abs=0.02)


@given(st.integers(0, 10_000))
def test_build_error_cases_matches_report_counts(seed):
    rng = np.random.default_rng(seed)
    labels = make_random_detections(rng, 8)
    detections = Detections.merge(
        [labels[:5].transform(1, rng.uniform(0, 9)), labels[3:6], make_random_detections(rng, 4)]
    )
    detections.class_id[::3] = 0
    match_result = match_detections(labels, detections)
    cases = list(
        build_error_cases(ImageRecord("a.jpg", "", 220, 220, labels), match_result, SPECIAL_CLASS_NAMES)
    )
    true_positive_count = compute_confusion_matrix(match_result, 5)[:5, :5].trace()
    assert sum(case.is_false_negative for case in cases) == len(labels) - true_positive_count
    assert sum(case.is_false_positive for case in cases) == len(detections) - true_positive_count
    assert Counter(case.kind for case in cases) == +Counter(count_errors([match_result]))


@pytest.fixture
def workspace(demo_directory, tmp_path):
    init_project(tmp_path / "project", demo_directory, settings=["scan.settle_seconds=0"])
    return Workspace.from_project(tmp_path / "project")


def build_split_dataset(workspace):
    run_stages(workspace.root, last="split")
    return workspace.load_dataset(paths.SPLIT_DATASET)


def test_apply_edits_uses_newer_of_edit_and_external_correction(workspace):
    dataset = build_split_dataset(workspace)
    record = dataset.photos[0]

    def truncate_labels(count):
        return replace(record, objects=record.objects[:count])

    def save_edit(count):
        replaced_digest = load_project_contents(workspace).external_corrections.get(record.path, "")
        edits.write_edit(
            workspace.source.approved_source.directory,
            edits.LabelEdit(truncate_labels(count), dataset.classes, replaced_digest=replaced_digest),
        )

    save_edit(1)
    assert len(build_split_dataset(workspace).photos[0].objects) == 1
    sortline.write_labels(
        dataset.with_images([truncate_labels(2)]), "coco", workspace.root / "datasets/corrections"
    )
    assert len(build_split_dataset(workspace).photos[0].objects) == 2
    save_edit(3)
    assert len(build_split_dataset(workspace).photos[0].objects) == 3

    (file,) = workspace.source.approved_source.directory.iterdir()
    file.write_text("<<<<<<< HEAD", encoding="utf-8")
    with pytest.raises(SortlineError, match=f"{file.name}.*Restore it from git"):
        build_split_dataset(workspace)


def test_pipeline_splits_approved_frames_and_omits_pending_frames(workspace, tmp_path):
    before = build_split_dataset(workspace)
    write_demo_dataset(tmp_path / "line", image_count=8, seed=5)
    frames = sortline.read_labels(tmp_path / "line").dataset
    directory = workspace.source.approved_source.directory
    edits.write_edit(directory, edits.LabelEdit(frames.photos[0], frames.classes, edits.STATE_SUGGESTED))
    approved = []
    for record in frames.photos[1:]:
        name = f"{edits.build_edit_file_stem(record)}.jpg"
        shutil.copyfile(tmp_path / "line" / record.path, directory / name)
        approved.append(
            replace(
                record, path=APPROVED_PATH_PREFIX + name, split=edits.choose_next_split(approved, 0.15, 0.15)
            )
        )
        edits.write_edit(directory, edits.LabelEdit(approved[-1], frames.classes, edits.STATE_APPROVED))
    after = build_split_dataset(workspace)
    assert len(after.photos) == len(before.photos) + 7
    splits = Counter(record.split for record in after.photos if record.path.startswith(APPROVED_PATH_PREFIX))
    assert splits == {"train": 5, "val": 1, "test": 1}


def test_filter_unresolved_suspects_omits_resolved_box_when_shifted(workspace):
    dataset = build_split_dataset(workspace)
    record = dataset.photos[0]
    boxes = record.objects.xyxy[:2]
    key = format_object_key(SUSPECTS_FIELD, documents.to_normalized_xywh(record, boxes)[0])
    write_tags(workspace / paths.TAGS, [Tag(record.path, "settled", key, record.sha256)])
    run_stages(workspace.root, last="qc")
    suspects = [{"photo": record.path, "xyxy": (box + 2).tolist()} for box in boxes]
    assert (
        filter_unresolved_suspects(suspects, dataset, read_json(workspace / paths.QC_SUMMARY)["settled"])
        == suspects[1:]
    )
