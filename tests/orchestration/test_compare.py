import json

import pytest

from sortline.data.splits.cross_validation import make_group_folds, subsample_training_set
from sortline.errors import SortlineError
from sortline.io.files import read_json
from sortline.orchestration.trials import build_trial_overrides
from sortline.pipeline import paths
from sortline.pipeline.registration import open_workspace_registry
from sortline.pipeline.workspace import Workspace
from support.helpers import hash_files, make_box_row, make_dataset, run_command, run_stages, set_params

FAST_SETTINGS = ("anchors.long_side=224", "anchors.grader=0", "eed.paste=0", "evaluate.max_flagged=null")


def test_compare_logs_trials_once_and_leaves_project_unchanged(project):
    def hash_outputs():
        return {
            path: sha256
            for name in ("work", "models", "reports", "datasets")
            for path, sha256 in hash_files(project / name).items()
        }

    original_hashes = hash_outputs()
    arguments = [
        "compare",
        "--vary",
        "train.steps=1,40",
        "--folds",
        2,
        *(f"--set={setting}" for setting in FAST_SETTINGS),
        "--output",
        project.parent,
        "--json",
    ]
    untrained, trained = json.loads(run_command("sortline", *arguments, cwd=project).stdout)
    assert (untrained["name"], untrained["against_best"], trained["against_best"]) == (
        "steps=1",
        "behind",
        "best",
    )
    assert trained["map50_interval"][0] < trained["map50"] < trained["map50_interval"][1]
    assert "steps=40" in (project.parent / "compare.svg").read_text(encoding="utf-8")
    second_stderr = run_command("sortline", *arguments, cwd=project).stderr
    assert "4 of 4 trials are already finished" in second_stderr
    assert "step" not in second_stderr
    assert hash_outputs() == original_hashes
    with open_workspace_registry(Workspace.from_project(project)) as registry:
        assert (
            len(registry.client.search_runs([registry.get_or_create_experiment_id()])),
            len(registry.list_versions()),
        ) == (
            5,
            1,
        )


def test_build_trial_overrides_expands_ablations_and_varied_settings():
    assert len(build_trial_overrides(["lmd-yolo"], True, [])) == 6
    assert list(build_trial_overrides(["wt-yolom"], False, ["train.switches.kmeans=true,false"])) == [
        "wt-yolom kmeans=true",
        "wt-yolom kmeans=false",
    ]
    with pytest.raises(SortlineError, match="Did you mean 'molinet'"):
        build_trial_overrides(["moli-net"], False, [])


def test_make_group_folds_tests_each_image_once_and_keeps_groups_intact():
    dataset = make_dataset([make_box_row([0])] * 40)
    for index, record in enumerate(dataset.photos):
        record.group = index // 3
    folds = make_group_folds(dataset, 4)
    assert sorted(record.path for fold in folds for record in fold.select_split("test").photos) == sorted(
        record.path for record in dataset.photos
    )
    for fold in folds:
        assert len({(record.group, record.split) for record in fold.photos}) == 14
        assert {record.split for record in fold.photos} == {"train", "val", "test"}


def test_subsample_training_set_returns_nested_subsets_with_full_test_split():
    dataset = make_dataset([make_box_row([0])] * 30)
    for index, record in enumerate(dataset.photos):
        record.split = "train" if index < 20 else "test"
    small_subset, large_subset = (
        {record.path for record in subsample_training_set(dataset, count, 0).photos} for count in (3, 9)
    )
    assert (len(small_subset), len(large_subset)) == (13, 19)
    assert {record.path for record in dataset.select_split("test").photos} < small_subset < large_subset
    with pytest.raises(SortlineError, match="20 training photos"):
        subsample_training_set(dataset, 21, 0)


def test_train_stage_matches_single_process_when_using_two_devices(project):
    single_process_metrics = read_json(project / paths.TRAINING_CURVE)[-1]
    set_params(project, "train.devices=2", "train.device=cpu")
    assert run_command("sortline", "stage", "train", cwd=project).stderr.count("finder at step 70,") == 1
    run_stages(project, "evaluate", "evaluate")
    ddp_metrics = read_json(project / paths.TRAINING_CURVE)[-1]
    assert ddp_metrics != single_process_metrics
    assert ddp_metrics["val_map50"] == pytest.approx(single_process_metrics["val_map50"], abs=0.15)
    assert ddp_metrics["box_loss"] == pytest.approx(single_process_metrics["box_loss"], rel=0.2)
