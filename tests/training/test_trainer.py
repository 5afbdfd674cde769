import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import psutil
import pytest
import torch

import sortline
from sortline.augment.bank import build_cutout_bank
from sortline.augment.crop_samples import CropSampleGenerator
from sortline.augment.samples import SampleGenerator
from sortline.augment.settings import EedParams
from sortline.errors import SortlineError
from sortline.evaluation.average_precision import AveragePrecisionResult
from sortline.models.checkpoint import load_checkpoint, save_checkpoint
from sortline.models.network import ModelSpec
from sortline.models.recipe import TrainingRecipe
from sortline.structures.plan import CropClassifierPlan
from sortline.system.parallel import get_cpu_count
from sortline.training import concurrency, trainer
from sortline.training.detector import train_detector
from sortline.training.devices import launch_fabric
from sortline.training.resume import ResumeFile
from sortline.training.settings import TrainParams
from support.helpers import make_plan


class KilledError(Exception):
    pass


@pytest.fixture(scope="module", params=["mobilenet", "plain"])
def training_inputs(demo_directory, request):
    dataset = sortline.read_labels(demo_directory).dataset
    first, second = dataset.photos[:2]
    dataset = dataset.with_images([replace(first, split="train"), replace(second, split="val")])
    plan = replace(
        make_plan(dataset, 256), backbone=request.param, crop_classifier=CropClassifierPlan(32, request.param)
    )
    return (
        ModelSpec("sortnet", dataset.classes, plan),
        dataset,
        build_cutout_bank(dataset.select_split("train"), plan.sizing),
    )


def run_training(training_inputs, directory, fingerprint="same", steps=6, **settings):
    params = TrainParams(**{"pretrained": False, "batch": 2, "device": "cpu", "steps": steps} | settings)
    return train_detector(
        *training_inputs,
        EedParams(paste=2),
        params,
        ResumeFile(directory / "resume.safetensors", fingerprint),
    )


def have_equal_weights(first, second):
    networks = (
        (first.proposal_network, second.proposal_network),
        (first.crop_classifier, second.crop_classifier),
    )
    return all(
        all(map(torch.equal, one.state_dict().values(), other.state_dict().values(), strict=False))
        for one, other in networks
    )


def test_train_detector_is_deterministic_per_seed_and_checkpoint_round_trips(training_inputs, tmp_path):
    first, repeated, other = (
        run_training(training_inputs, tmp_path / name, seed=seed)[0]
        for name, seed in zip("abc", (0, 0, 1), strict=True)
    )
    assert have_equal_weights(first, repeated)
    assert not have_equal_weights(first, other)
    save_checkpoint(tmp_path, first)
    loaded = load_checkpoint(tmp_path)
    assert have_equal_weights(first, loaded)
    assert (loaded.spec, loaded.calibration, loaded.fusion) == (
        training_inputs[0],
        first.calibration,
        first.fusion,
    )


def test_fit_concurrently_matches_sequential_training(training_inputs, tmp_path, monkeypatch):
    torch.set_num_threads(1)
    monkeypatch.setattr("sortline.training.devices.IS_THREAD_COUNT_USER_SET", True)
    trained = []
    for count in (1, 2):
        monkeypatch.setattr(concurrency, "get_cpu_count", lambda count=count: count)
        trained.append(run_training(training_inputs, tmp_path / str(count))[0])
    assert have_equal_weights(*trained)


@pytest.mark.parametrize("training_inputs", ["plain"], indirect=True)
def test_fit_concurrently_stops_classifier_when_interrupted(training_inputs, tmp_path, monkeypatch, capsys):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(concurrency, "get_cpu_count", lambda: 2)
    monkeypatch.setattr(SampleGenerator, "generate_batch", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        run_training(training_inputs, tmp_path, steps=2000)
    assert "The grader at step" not in capsys.readouterr().err


@pytest.mark.parametrize("training_inputs", ["plain"], indirect=True)
def test_fit_concurrently_stops_proposal_network_when_classifier_fails(
    training_inputs, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(concurrency, "get_cpu_count", lambda: 2)
    monkeypatch.setattr(CropSampleGenerator, "generate_batch", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run_training(training_inputs, tmp_path, steps=2000)
    assert "The finder at step" not in capsys.readouterr().err


@pytest.mark.integration
def test_set_thread_count_is_unaffected_by_ultralytics_import():
    code = (
        "import torch; from sortline.training import jobs, devices; "
        "devices.set_thread_count(); print(torch.get_num_threads())"
    )
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    thread_count = int(subprocess.check_output([sys.executable, "-c", code], env=environment))
    assert thread_count == max(1, min(get_cpu_count() - 1, psutil.cpu_count(logical=False)))


@pytest.mark.parametrize(
    ("generator_class", "failing_step", "name"),
    [(SampleGenerator, 4, "finder"), (CropSampleGenerator, 2, "grader")],
)
def test_train_detector_resumes_to_identical_weights_when_killed(
    training_inputs, tmp_path, monkeypatch, capsys, generator_class, failing_step, name
):
    expected, expected_curve = run_training(training_inputs, tmp_path / "uninterrupted")
    generate_batch = generator_class.generate_batch

    def generate_or_fail(self, seed, step, *rest):
        if step == failing_step:
            raise KilledError
        return generate_batch(self, seed, step, *rest)

    with monkeypatch.context() as patch, pytest.raises(KilledError):
        patch.setattr(trainer, "SAVE_INTERVAL_SECONDS", 0)
        patch.setattr(generator_class, "generate_batch", generate_or_fail)
        run_training(training_inputs, tmp_path)
    resumed, curve = run_training(training_inputs, tmp_path)
    assert f"Resuming from step {failing_step} of the {name}" in capsys.readouterr().err
    assert have_equal_weights(resumed, expected)
    assert curve == expected_curve
    run_training(training_inputs, tmp_path, fingerprint="changed")
    assert "Resuming" not in capsys.readouterr().err


@pytest.mark.parametrize("training_inputs", ["plain"], indirect=True)
def test_train_detector_distills_plain_classifier_and_keeps_only_student(training_inputs, tmp_path, capsys):
    trained = run_training(training_inputs, tmp_path, pretrained=True)[0]
    assert "The small grader at step" in capsys.readouterr().err
    save_checkpoint(tmp_path, trained)
    assert have_equal_weights(trained, load_checkpoint(tmp_path))
    assert have_equal_weights(
        trained, run_training(training_inputs, tmp_path, pretrained=True)[0]
    )  # resumed at its end
    assert "of the small grader" in capsys.readouterr().err


@pytest.mark.parametrize(("map_gain", "stops_early"), [(0, True), (0.01, False)])
def test_fit_stops_early_only_when_validation_plateaus(map_gain, stops_early):
    class Constant(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.body = torch.nn.Linear(1, 1)

        def forward(self, inputs):
            return {"box": self.body(inputs).square().mean()}

    scores = (
        AveragePrecisionResult(np.full((10, 101, 1), 0.5 + map_gain * point), []) for point in range(99)
    )
    duration = trainer.TrainingDuration(80, early_stopping=True)
    job = trainer.TrainingJob(
        "test", Constant(), TrainingRecipe(), duration, lambda *_: [torch.ones(1, 1)], lambda _: next(scores)
    )
    params = TrainParams(device="cpu")
    _, state = trainer.fit(job, params, launch_fabric(params, None), None)
    assert state.step == (47 if stops_early else 80)


def test_train_detector_raises_when_loss_is_nan(training_inputs, tmp_path):
    with pytest.raises(SortlineError, match="NaN"):
        run_training(training_inputs, tmp_path / "none", steps=30, learning_rate=1e30)


def test_train_detector_stops_at_time_limit(training_inputs, tmp_path):
    curve = run_training(training_inputs, tmp_path / "none", steps=None, minutes=0.005)[1]
    assert 0 < curve[-1]["step"] < 600


@pytest.mark.parametrize("training_inputs", ["mobilenet"], indirect=True)
def test_train_detector_raises_actionable_error_when_backbone_is_missing(training_inputs, tmp_path):
    with pytest.raises(SortlineError, match=r"model.safetensors .* train.pretrained"):
        run_training(training_inputs, tmp_path / "none", pretrained=str(tmp_path))
