import multiprocessing
import os
import shutil
from concurrent.futures import wait
from dataclasses import replace

import cloudpickle
import numpy as np
import pytest
import torch

import sortline
from sortline.augment.bank import build_cutout_bank
from sortline.augment.crop_samples import CropSampleGenerator
from sortline.augment.samples import SampleGenerator
from sortline.augment.settings import EedParams
from sortline.evaluation.average_precision import AveragePrecisionResult
from sortline.models.network import ModelSpec
from sortline.models.recipe import TrainingRecipe
from sortline.structures.plan import CropClassifierPlan
from sortline.training import prefetch, trainer
from sortline.training.devices import launch_fabric
from sortline.training.jobs import create_classifier_job, create_proposal_job
from sortline.training.resume import TrainingState
from sortline.training.settings import TrainParams
from support.helpers import make_plan

PARAMS = TrainParams(device="cpu", pretrained=False, batch=2, steps=1)


class BatchRecorder(torch.nn.Module):
    def __init__(self, recorded_batches):
        super().__init__()
        self.body = torch.nn.Linear(1, 1)
        self.record_batch = lambda *batch: recorded_batches.append(batch)

    def forward(self, *batch):
        self.record_batch(*batch)
        return {"box": self.body.weight.sum()}


@pytest.mark.integration
def test_fit_gets_identical_batches_from_workers_and_continues_when_they_are_killed(monkeypatch, capsys):
    def record_batches(worker_count):
        recorded_batches = []
        scores = (
            AveragePrecisionResult(np.full((10, 101, 2), value), []) for value in np.linspace(0.5, 0.4, 99)
        )

        def validate(_):
            if len(recorded_batches) > 36:
                for worker in set(multiprocessing.active_children()) - existing_children:
                    worker.kill()
            return next(scores)

        def load_batch(state, _):
            return os.getpid(), state.step, state.progress, tuple(state.class_weights)

        monkeypatch.setattr(trainer, "compute_worker_count", lambda *_: worker_count)
        job = trainer.TrainingJob(
            "test",
            BatchRecorder(recorded_batches),
            TrainingRecipe(),
            trainer.TrainingDuration(80, early_stopping=True),
            load_batch,
            validate,
        )
        trainer.fit(job, PARAMS, launch_fabric(PARAMS, None), None)
        return recorded_batches

    existing_children = set(multiprocessing.active_children())
    monkeypatch.setattr(prefetch, "WORKER_STARTUP_SECONDS", -1)
    monkeypatch.setattr(
        prefetch.BatchPrefetcher, "_is_ready", lambda self: self._pool and wait(self._startup_futures)
    )
    without_workers = record_batches(0)
    with_workers = record_batches(1)
    assert [batch[1:] for batch in with_workers] == [batch[1:] for batch in without_workers]
    assert [batch[0] == os.getpid() for batch in (with_workers[0], with_workers[20], with_workers[-1])] == [
        True,
        False,
        True,
    ]
    assert "was killed" in capsys.readouterr().err
    assert set(multiprocessing.active_children()) == existing_children


@pytest.mark.parametrize("stage", ["proposal", "classifier"])
def test_load_batch_returns_identical_batch_after_pickling(demo_directory, tmp_path, stage):
    dataset = sortline.read_labels(shutil.make_archive(tmp_path / "photos", "zip", demo_directory)).dataset
    dataset = dataset.with_images(dataset.photos[:1])
    plan = replace(make_plan(dataset, 256), backbone="plain")
    bank = build_cutout_bank(dataset, plan.sizing)
    if stage == "proposal":
        samples = SampleGenerator(dataset, bank, plan, EedParams(paste=2), {})
        job = create_proposal_job(
            ModelSpec("sortnet", dataset.classes, plan), samples, dataset, dataset, PARAMS
        )
    else:
        crops = CropSampleGenerator(dataset, bank.backgrounds, plan, 32, {}, rotate=True)
        job = create_classifier_job(CropClassifierPlan(32, "plain"), crops, dataset, dataset, PARAMS)
    expected = job.load_batch(TrainingState(step=5), range(2))
    actual = cloudpickle.loads(cloudpickle.dumps(job.load_batch))(TrainingState(step=5), range(2))
    torch.testing.assert_close(expected, actual, rtol=0, atol=0, equal_nan=True)


@pytest.mark.integration
def test_prefetcher_returns_batches_without_shared_memory(monkeypatch):
    monkeypatch.setattr(prefetch, "WORKER_STARTUP_SECONDS", -1)
    monkeypatch.setattr(prefetch.BatchPrefetcher, "_is_ready", lambda self: wait(self._startup_futures))
    with prefetch.BatchPrefetcher(
        lambda state: (os.getpid(), torch.full((2, 3), state.step)),
        lambda state: replace(state, step=state.step + 1),
        worker_count=1,
    ) as prefetcher:
        prefetcher.get_batch(TrainingState())
        process_id, images = prefetcher.get_batch(TrainingState(step=1))
    assert process_id != os.getpid()
    assert images.tolist() == [[1, 1, 1]] * 2
    assert not images.is_shared()
