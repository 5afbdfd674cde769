"""Promotion gate decisions for simulated models of known quality."""

import shutil

import pytest

import sortline
from sortline.io.files import read_json
from sortline.pipeline import paths
from sortline.pipeline.workspace import Workspace
from sortline.project import versions
from sortline.registry.baseline import resolve_class_renames
from sortline.report.banner import replace_banner
from support.helpers import set_params, write_files
from support.simulation import (
    CLASSES,
    SimulatedModel,
    make_project,
    run_simulated_pipeline,
    write_class_directories,
    write_frames,
    write_video,
)

REORDERED_CLASSES = ("shell", "whole", "mould")


def run_gate(project, model=None, *settings):
    """Export and register `model` without ingesting the images again. Return the outcome and reasons."""
    set_params(project, *settings)
    decision = run_simulated_pipeline(project, model, first="export")
    return decision.outcome, " ".join(decision.reasons)


def test_gate_enforces_thresholds_approval_and_rollback(simulated_project):
    assert (
        run_gate(simulated_project, SimulatedModel(0.95), "register.approval=true")[0] == "awaiting approval"
    )
    for threshold_setting in (
        "max_latency_ms=0.001",
        "min_class_ap50={shell: 1}",
        "min_slice_map50=1",
        "min_map50=1",
    ):
        original_params = (simulated_project / paths.PARAMS).read_bytes()
        outcome, reasons = run_gate(simulated_project, SimulatedModel(0.85), f"register.{threshold_setting}")
        assert outcome == "not promoted"
        assert threshold_setting.partition("=")[0] in reasons.split(").")[0]
        (simulated_project / paths.PARAMS).write_bytes(original_params)
    assert run_gate(simulated_project, SimulatedModel(0.95), "register.approval=false")[0] == "promoted"
    assert versions.rollback_champion(Workspace.from_project(simulated_project)) == 1
    assert run_gate(simulated_project)[0] == "not promoted"
    outcome, reasons = run_gate(simulated_project, SimulatedModel(0.95, threshold=0.51))
    assert (outcome, "rolled-back model" in reasons) == ("not promoted", True)


def test_gate_rejects_model_when_one_runtime_misses_target(simulated_project):
    target = ("evaluate.reject=mould", "evaluate.max_passed=0.05")
    outcome, reasons = run_gate(simulated_project, SimulatedModel(1, right_in_int8=0.4), *target)
    assert (outcome, "With the int8 runtime: It passes" in reasons) == ("not promoted", True)
    assert run_gate(simulated_project, SimulatedModel(1, right_in_int8=1))[0] == "promoted"


@pytest.mark.parametrize(
    ("settings", "threshold"),
    [
        (["evaluate.reject=mould"], 0.5),
        (["evaluate.reject=mould", "evaluate.max_passed=0.2"], 0.05),
        (["evaluate.orderliness.direction=90"], 0.5),
    ],
)
def test_gate_promotes_same_weights_when_evaluate_settings_change(simulated_project, settings, threshold):
    outcome, reasons = run_gate(simulated_project, SimulatedModel(0.7, threshold=threshold), *settings)
    assert (outcome, "which the champion does not" in reasons) == ("promoted", True)
    assert (simulated_project / paths.CHAMPION).read_bytes() == (
        simulated_project / paths.DETECTOR
    ).read_bytes()


def test_gate_rejects_worse_model_when_evaluate_settings_change(simulated_project):
    outcome, reasons = run_gate(simulated_project, SimulatedModel(0.5), "evaluate.reject=mould")
    assert (outcome, "loses more than register.margin" in reasons) == ("not promoted", True)


def test_gate_prefers_model_that_meets_frame_rate(simulated_project):
    assert run_gate(simulated_project, SimulatedModel(0.85, slow=True))[0] == "promoted"
    outcome, reasons = run_gate(simulated_project, SimulatedModel(0.85), "anchors.fps=300")
    assert (outcome, "It meets anchors.fps" in reasons) == ("promoted", True)
    outcome, reasons = run_gate(simulated_project, SimulatedModel(1, slow=True))
    assert (outcome, "too slow for anchors.fps" in reasons) == ("not promoted", True)


def test_gate_compares_error_rates_in_addition_to_map(simulated_project):
    outcome, reasons = run_gate(simulated_project, SimulatedModel(0.85, threshold=0.9))
    assert (outcome, "worse than the champion" in reasons) == ("not promoted", True)
    assert run_gate(simulated_project, SimulatedModel(0.7, threshold=0.05))[0] == "promoted"


def test_gate_counts_anomaly_false_rejects_without_reject_classes(simulated_project):
    decision = run_simulated_pipeline(simulated_project, SimulatedModel(0.95, flags_all=True), first="export")
    assert (decision.outcome, decision.needs_attention) == ("not promoted", True)
    assert "of the good product" in " ".join(decision.warnings)


def test_gate_rejects_model_trained_on_reordered_class_list(simulated_project):
    write_files(simulated_project.parent, {"source/first/classes.txt": "\n".join(REORDERED_CLASSES)})
    decision = run_simulated_pipeline(simulated_project, SimulatedModel(0.9, swapped=True))
    assert (decision.outcome, decision.needs_attention) == ("not promoted", True)
    assert "better than the champion" in " ".join(decision.reasons)  # on the corrupted labels
    assert "beyond the margin" in " ".join(decision.reasons)


def test_gate_rejects_swapped_classes_when_champion_is_weak(simulated_project):
    run_gate(simulated_project, SimulatedModel(0.1))
    versions.promote_version(Workspace.from_project(simulated_project), "2")
    outcome, reasons = run_gate(simulated_project, SimulatedModel(1, swapped=True))
    assert (outcome, "swapped classes" in reasons) == ("not promoted", True)


@pytest.mark.parametrize("before_any_run", [False, True])
def test_gate_rejects_swapped_classes_when_champion_is_imported(simulated_project, before_any_run):
    if before_any_run:
        simulated_project = simulated_project.with_name("new")
        make_project(simulated_project, simulated_project.with_name("source"))
    (simulated_project / "mine.onnx").write_bytes(SimulatedModel(0.75, seed=5).file())
    versions.import_model(Workspace.from_project(simulated_project), simulated_project / "mine.onnx")
    write_files(simulated_project.parent, {"source/first/classes.txt": "\n".join(REORDERED_CLASSES)})
    decision = run_simulated_pipeline(simulated_project, SimulatedModel(0.9, swapped=True))
    assert (decision.outcome, "swapped classes" in decision.reasons[0]) == ("not promoted", True)
    assert ("came without test labels" in " ".join(decision.reasons)) == before_any_run
    write_files(simulated_project.parent, {"source/first/classes.txt": "\n".join(CLASSES)})
    assert run_simulated_pipeline(simulated_project, SimulatedModel(0.95)).outcome == "promoted"


@pytest.mark.integration
def test_gate_applies_reviewed_corrections_to_reference_labels(tmp_path):
    project = tmp_path / "project"
    write_frames(tmp_path / "source", 50, seed=0, classes=REORDERED_CLASSES)
    make_project(project, tmp_path / "source")
    assert run_simulated_pipeline(project, SimulatedModel(0.9, swapped=True)).outcome == "promoted"
    write_files(
        shutil.copytree(tmp_path / "source", project / "datasets/corrections"),
        {"classes.txt": "\n".join(CLASSES)},
    )
    assert run_simulated_pipeline(project, SimulatedModel(0.9)).outcome == "promoted"


def test_gate_matches_renamed_classes(simulated_project):
    set_params(simulated_project, "ingest.rename={shell: husk}")
    decision = run_simulated_pipeline(simulated_project, SimulatedModel(0.5))
    assert (decision.outcome, "worse than the champion" in decision.reasons[0]) == ("not promoted", True)
    assert run_gate(simulated_project, SimulatedModel(0.7))[0] == "promoted"
    assert "husk" in sortline.Detector(simulated_project / paths.CHAMPION).classes


@pytest.mark.parametrize(
    ("classes", "old_renames", "new_renames", "renamed", "merged"),
    [
        (["a", "b"], {}, {"A": "b", "b": "a"}, {"a": "b", "b": "a"}, {}),
        (["a", "b"], {"a": "b", "b": "a"}, {"a": "b", "b": "a"}, {}, {}),
        (["x"], {"0": "x"}, {"0": "y"}, {"x": "y"}, {}),
        (["a", "b"], {}, {"a": "b"}, {"a": "b"}, {}),
        (["x"], {"a": "x", "b": "x"}, {}, {}, {"a": "x", "b": "x"}),
    ],
)
def test_resolve_class_renames_follows_ingest_rename(classes, old_renames, new_renames, renamed, merged):
    assert resolve_class_renames(classes, old_renames, new_renames) == (renamed, merged)


@pytest.mark.integration
def test_gate_prioritizes_full_frames_over_single_object_images(tmp_path):
    project = tmp_path / "project"
    write_class_directories(tmp_path / "source/singles", 120)
    make_project(project, tmp_path / "source")
    assert run_simulated_pipeline(project, SimulatedModel(0.1, right_on_singles=1)).outcome == "promoted"
    write_frames(tmp_path / "source/frames", 6, seed=0)
    decision = run_simulated_pipeline(project, SimulatedModel(1, right_on_singles=0.6))
    assert decision.outcome == "promoted", decision.reasons
    assert "real test frames it is better" in decision.reasons[0]
    assert run_gate(project, SimulatedModel(0.1, seed=1, right_on_singles=1))[0] == "not promoted"


@pytest.mark.integration
def test_gate_promotes_better_model_when_source_is_one_video(tmp_path):
    project = tmp_path / "project"
    write_video(tmp_path / "source", 40)
    make_project(project, tmp_path / "source")
    assert run_simulated_pipeline(project, SimulatedModel(0.5)).outcome == "promoted"
    assert run_gate(project, SimulatedModel(0.3))[0] == "not promoted"
    outcome, reasons = run_gate(project, SimulatedModel(0.9))
    assert (outcome, "95% interval" in reasons) == ("promoted", True), reasons


@pytest.mark.integration
def test_gate_reports_insufficient_evidence_when_test_set_has_one_scene(tmp_path):
    project = tmp_path / "project"
    for split, count in (("train", 8), ("val", 3), ("test", 6)):
        write_frames(tmp_path / "source" / f"{split}-video", count, seed=count)
    rows = [
        f"{image_path.parent.name}/{image_path.name},{image_path.parent.name[:-6]}"
        for image_path in tmp_path.glob("source/*/*.png")
    ]
    write_files(tmp_path, {"split.csv": "\n".join(["image,split", *rows])})
    settings = [f"split.file={tmp_path / 'split.csv'}", r"split.group=\w+-video", "register.min_map50=0"]
    make_project(project, tmp_path / "source", *settings)
    run_simulated_pipeline(project, SimulatedModel(0.05))
    decision = run_simulated_pipeline(project, SimulatedModel(0.2), first="export")
    assert (decision.outcome, decision.needs_attention) == ("not promoted", True)
    assert "too little evidence" in decision.reasons[0]
    assert "more separate scenes" in " ".join(decision.reasons)
    assert run_gate(project, SimulatedModel(1))[0] == "promoted"


def test_gate_needs_attention_after_three_consecutive_rejections(simulated_project):
    decisions = [
        run_simulated_pipeline(
            simulated_project, SimulatedModel(0.7, threshold=0.5 + step / 100), first="export"
        )
        for step in (1, 2, 3)
    ]
    assert [decision.needs_attention for decision in decisions] == [False, False, True]
    assert "The gate has refused 3 models in a row." in decisions[-1].reasons


def test_banner_is_green_only_without_warnings(simulated_project):
    def render_banner():
        write_files(simulated_project, {"page.html": '<div class="verdict "></div>'})
        replace_banner(
            simulated_project / "page.html", read_json(simulated_project / paths.PROMOTION_DECISION)
        )
        return (simulated_project / "page.html").read_text("utf-8")

    assert run_gate(simulated_project, SimulatedModel(0.7), "evaluate.reject=[shell, mould]")[0] == "promoted"
    assert ("verdict good" in render_banner(), "of the good product" in render_banner()) == (False, True)
    assert run_gate(simulated_project, SimulatedModel(1))[0] == "promoted"
    assert "verdict good" in render_banner()
