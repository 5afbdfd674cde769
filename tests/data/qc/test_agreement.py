import json
import random
import shutil

import numpy as np
import pytest
from sklearn.metrics import cohen_kappa_score

import sortline
from sortline.data.parquet import read_dataset
from sortline.data.qc.agreement import compute_agreement
from sortline.data.qc.sampling import select_annotation_sample
from sortline.errors import SortlineError
from sortline.io.files import read_json
from sortline.io.source import DataSource
from sortline.pipeline import paths
from sortline.project.init import init_project
from sortline.structures.detections import Detections
from support.helpers import (
    BOX,
    make_box_row,
    make_dataset,
    make_voc_xml,
    run_command,
    run_stages,
    set_params,
    write_files,
)


def test_kappa_matches_scikit_learn():
    first, second = np.random.default_rng(0).choice(3, (2, 200), p=[0.7, 0.2, 0.1])
    second[:120] = first[:120]
    metrics = compute_agreement(
        *(make_dataset([make_box_row(class_ids)], "abc") for class_ids in (first, second))
    ).metrics
    assert metrics["kappa"] == pytest.approx(cohen_kappa_score(first, second))


def test_compute_agreement_treats_angles_as_undirected_by_default():
    first, second = (
        make_dataset([make_box_row([0] * 3, angle=angles)]) for angles in ([179, 10, np.nan], [1, 190, 40])
    )
    metrics = compute_agreement(first, second).metrics
    assert (metrics["angle_mean"], metrics["angle_std"], metrics["angle_pairs"]) == (1, 1, 2)
    assert compute_agreement(first, second, directed=True).metrics["angle_mean"] == 179


def test_compute_agreement_matches_crossing_strands_by_angle():
    first, second = (
        make_dataset([Detections.from_arrays([BOX, BOX], [0, 0], angle=angles)])
        for angles in ([45, 135], [136, 44])
    )
    assert compute_agreement(first, second).metrics["angle_mean"] == 1


@pytest.mark.integration
def test_agree_command_writes_review_queues_for_three_formats(tmp_path):
    first = write_files(
        tmp_path / "first",
        {"a.jpg": None, "a.xml": make_voc_xml(("shell", BOX), ("=kernel", (100, 10, 140, 40)))},
    )
    second = write_files(
        tmp_path / "second", {"a.txt": "1 .2 .25 .2 .3\n0 .6 .25 .2 .3", "classes.txt": "=Kernel\nShell"}
    )
    third = write_files(tmp_path / "third", {"x.csv": "a.jpg,20,10,60,40,=kernel"})
    result = json.loads(
        run_command("sortline", "agree", first, second, third, "--json", "--output", tmp_path / "out").stdout
    )
    assert [
        (pair["matched"], pair["only_first"], pair["class_disagreements"]) for pair in result["pairs"]
    ] == [(2, 0, 0), (1, 1, 1), (1, 1, 1)]
    assert "dispute-0001.jpg,a.jpg,class,shell,'=kernel" in (tmp_path / "out/pair-2/worklist.csv").read_text(
        encoding="utf-8"
    )
    assert (tmp_path / "out/pair-3/dispute-0002.jpg").exists()


def test_select_annotation_sample_matches_paper_and_keeps_selection():
    first = [f"{index:03d}.jpg" for index in range(100)]
    sample = select_annotation_sample(first, ())
    assert sample == set(random.Random(2024).sample(first, 20))
    batch = [f"new{index}.jpg" for index in range(50)]
    extended_sample = select_annotation_sample(first + batch, sample, first)
    assert (extended_sample & set(first), len(extended_sample)) == (sample, 30)


@pytest.fixture
def demo_project(demo_directory, tmp_path):
    source = shutil.copytree(demo_directory, tmp_path / "source")
    init_project(tmp_path / "project", source, settings=["scan.settle_seconds=0"])
    return tmp_path / "project"


def test_qc_stage_fails_until_low_agreement_is_reconciled(demo_directory, demo_project, tmp_path):
    labels = {
        f"labels/{path.name}": path.read_bytes() for path in sorted(demo_directory.glob("labels/*"))[:5]
    }
    names = (demo_directory / "classes.txt").read_text(encoding="utf-8").splitlines()
    second = write_files(tmp_path / "second", labels | {"classes.txt": "\n".join(names[::-1])})
    set_params(demo_project, f"qc.second_labels={second}")
    assert "qc.min_kappa" in run_command("dvc", "repro", cwd=demo_project, expect_success=False).stderr
    assert "need work" in (demo_project / paths.QC_REPORT / "index.html").read_text(encoding="utf-8")
    assert not (demo_project / paths.CHECKPOINT).exists()

    shutil.copytree(second, demo_project / "datasets/corrections")
    run_stages(demo_project, last="qc")
    validated_dataset, source_dataset = (
        read_dataset(demo_project / paths.VALIDATED_DATASET, DataSource(demo_directory)),
        sortline.read_labels(demo_directory).dataset,
    )
    assert [
        validated_dataset.classes[class_id] for class_id in validated_dataset.photos[0].objects.class_id
    ] == [names[::-1][class_id] for class_id in source_dataset.photos[0].objects.class_id]
    assert read_json(demo_project / paths.QC_SUMMARY)["agreement"]["worklist"] == []
    assert len(list((demo_project / paths.LABELING_QUEUE).glob("second/images/*.jpg"))) == 7


def test_qc_stage_fails_when_too_many_images_are_excluded(demo_project, tmp_path):
    write_files(tmp_path / "source", {f"labels/walnuts-0-000{index}.txt": "0 1 2" for index in range(5)})
    with pytest.raises(SortlineError, match=r"5 of 36 photos .*/walnuts-0-0000.txt, line 1"):
        run_stages(demo_project, last="qc")


def test_ingest_stage_decodes_only_new_images(demo_project, tmp_path, capsys):
    run_stages(demo_project, last="ingest")
    write_files(tmp_path / "source", {"more/a.jpg": None, "more/b.jpg": None})
    run_stages(demo_project, last="ingest")
    assert "Read 38 photos, 2 of them new" in capsys.readouterr().err
