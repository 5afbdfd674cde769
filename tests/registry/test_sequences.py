"""Random sequences of project operations. Set SORTLINE_TEST_SEEDS=20 to run more of them."""

import os
import random
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import sortline
from sortline.errors import SortlineError
from sortline.io.files import compute_sha256
from sortline.orchestration.recovery import wait_for_dvc
from sortline.pipeline import paths
from sortline.pipeline.registration import open_deployment
from sortline.pipeline.workspace import Workspace
from sortline.project import versions
from sortline.registry.history import ChampionHistory, compute_file_sha256
from sortline.system.processes import build_environment, run_program
from support.helpers import set_params, write_files
from support.simulation import (
    SimulatedModel,
    clone_project,
    run_simulated_pipeline,
    set_next_model,
    write_frames,
)

STEPS = (
    "add_batch", "add_mislabeled_batch", "add_correction", "rename_class", "switch_to_clone",
    "delete_registry", "import_model", "promote_version", "rollback_champion", "kill_pipeline",
)  # fmt: skip
# A pipeline run that is killed just before its Nth write or subprocess, counted from the gate's approval.
KILLED_RUN_SCRIPT = """
import os, sys
from pathlib import Path
from support.simulation import run_simulated_pipeline

remaining, is_counting = int(sys.argv[1]), False

def count_event(event, arguments):
    global remaining, is_counting
    if event in ("os.rename", "subprocess.Popen"):
        is_counting = is_counting or f"champion{os.sep}" in str(arguments[1])
        remaining -= is_counting
        if remaining < 0:
            os.kill(os.getpid(), 9)

sys.addaudithook(count_event)
run_simulated_pipeline(Path.cwd(), first="export")
"""


class Scenario:
    def __init__(self, project, seed):
        self.project, self.source = project, project.with_name("source")
        self.rng = random.Random(seed)
        self.best_model = SimulatedModel(0.7)
        self.rejected_hashes, self.user_chosen_hashes = set(), set()
        self.step_index = 0

    @property
    def workspace(self):
        return Workspace.from_project(self.project)

    def run_pipeline(self, model=None):
        decision = run_simulated_pipeline(self.project, model)
        sha256 = compute_file_sha256(self.project / paths.DETECTOR)
        if decision.outcome != "promoted":
            self.rejected_hashes.add(sha256)
        assert self.find_inconsistencies() == []
        return decision

    def improve_model(self):
        self.best_model = replace(
            self.best_model,
            right=self.best_model.right + (1 - self.best_model.right) / 2,
            seed=self.step_index,
        )
        return self.best_model

    def add_batch(self):
        write_frames(self.source / f"batch-{self.step_index}", 10, self.step_index)
        self.run_pipeline(
            self.rng.choice([self.improve_model, lambda: SimulatedModel(0.3, self.step_index)])()
        )

    def add_mislabeled_batch(self):
        write_frames(self.source / f"bad-{self.step_index}", 30, self.step_index, ("shell", "whole", "mould"))
        assert self.run_pipeline(SimulatedModel(1, self.step_index, swapped=True)).outcome == "not promoted"

    def add_correction(self):
        image_path = self.rng.choice(sorted(self.source.glob("first/*.png")))
        rows = image_path.with_suffix(".txt").read_text("utf-8").splitlines()
        files = {
            image_path.name: image_path.read_bytes(),
            f"{image_path.stem}.txt": "\n".join(rows[1:]),
            "classes.txt": image_path.with_name("classes.txt").read_bytes(),
        }
        write_files(self.project / "datasets/corrections", files)
        self.run_pipeline(self.improve_model())

    def rename_class(self):
        set_params(self.project, f"ingest.rename={{mould: defect {self.step_index}}}")
        self.run_pipeline(self.rng.choice([self.best_model, SimulatedModel(0.3, self.step_index)]))

    def switch_to_clone(self):
        champion_sha256 = compute_file_sha256(self.project / paths.CHAMPION)
        self.project = clone_project(self.project, self.project.with_name(f"clone-{self.step_index}"))
        assert (
            compute_sha256(versions.resolve_model_file(self.workspace, "champion").read_bytes())
            == champion_sha256
        )
        self.run_pipeline()

    def delete_registry(self):
        (self.project / "mlflow.db").unlink(missing_ok=True)
        if self.rng.random() < 0.5:
            shutil.rmtree(self.project / "mlartifacts", ignore_errors=True)
        self.check_invariants()
        self.run_pipeline()

    def import_model(self):
        (self.project / "mine.onnx").write_bytes(
            SimulatedModel(self.rng.choice([0.5, 0.8]), self.step_index).file()
        )
        versions.import_model(self.workspace, self.project / "mine.onnx")
        self.check_user_choice()

    def promote_version(self):
        valid_versions = [
            version_info
            for version_info in versions.list_versions(self.workspace)
            if version_info.tags.get("map50") != "1.0000"
        ]
        versions.promote_version(self.workspace, str(self.rng.choice(valid_versions).version))
        self.check_user_choice()

    def rollback_champion(self):
        if ChampionHistory(self.project / paths.CHAMPION_HISTORY).previous_champions:
            versions.rollback_champion(self.workspace)
            self.check_user_choice()
        else:
            with pytest.raises(SortlineError, match="no earlier champion"):
                versions.rollback_champion(self.workspace)

    def check_user_choice(self):
        """Check that the champion that the user chose survives the next run."""
        champion_sha256 = compute_file_sha256(self.project / paths.CHAMPION)
        self.user_chosen_hashes.add(champion_sha256)
        assert self.find_inconsistencies() == []
        self.run_pipeline()
        assert compute_file_sha256(self.project / paths.CHAMPION) == champion_sha256

    def kill_pipeline(self):
        set_next_model(self.project, SimulatedModel(0.999, self.step_index))
        python_path = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
        command = [sys.executable, "-c", KILLED_RUN_SCRIPT, str(self.rng.randrange(3, 9))]
        environment = build_environment({"PYTHONPATH": python_path})
        result = subprocess.run(command, cwd=self.project, env=environment, check=False)
        assert result.returncode != 1  # killed or finished, without an exception
        self.check_invariants()
        wait_for_dvc(self.project)
        self.run_pipeline()

    def find_inconsistencies(self):
        with open_deployment(self.workspace) as deployment:
            return deployment.find_inconsistencies()

    def check_invariants(self):
        file = self.project / paths.CHAMPION
        sortline.Detector(file, "onnx").predict(np.zeros((96, 128, 3), np.uint8))
        sha256 = compute_file_sha256(file)
        assert sha256 not in self.rejected_hashes - self.user_chosen_hashes
        committed_history = run_program("git", "show", "HEAD:champion/history.json", cwd=self.project)
        git_sha256 = committed_history.rpartition('"sha256": "')[2][:64]
        dvc_file = run_program("git", "ls-files", f"champion/model-{sha256[:12]}.dvc", cwd=self.project)
        aliased_hashes = [
            version_info.tags["sha256"]
            for version_info in versions.list_versions(self.workspace)
            if version_info.aliases
        ]
        assert (aliased_hashes == [sha256] == [git_sha256] and dvc_file) or self.find_inconsistencies()


@pytest.mark.parametrize("seed", range(int(os.environ.get("SORTLINE_TEST_SEEDS", 1))))
def test_champion_invariants_hold_after_every_random_step(simulated_project, seed):
    scenario = Scenario(simulated_project, seed)
    steps = [*STEPS, *scenario.rng.choices(STEPS, k=4)]
    scenario.rng.shuffle(steps)
    for scenario.step_index, step in enumerate(steps, 1):
        print(f"Step {scenario.step_index}: {step}")
        getattr(scenario, step)()
        scenario.check_invariants()
