"""Concurrent training of two independent networks, each too small to use many CPU cores efficiently."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Event
from typing import Any

import torch
from lightning_fabric import Fabric

from sortline.system.parallel import get_cpu_count
from sortline.training.resume import ResumeFile, TrainingState
from sortline.training.settings import TrainParams
from sortline.training.trainer import TrainingJob, fit

FIRST_JOB_TIME_FRACTION = 0.45  # of `train.minutes`, when the jobs run sequentially


def fit_concurrently(
    first: TrainingJob, second: TrainingJob, params: TrainParams, fabric: Fabric, resume: ResumeFile
) -> tuple[tuple[Any, TrainingState], tuple[Any, TrainingState]]:
    """Run `fit` on both jobs in two threads; sequentially on one core, on a GPU or with DDP.

    At most one job may use dropout, since threads share the random number generator.
    """
    second_resume = resume.with_name_suffix(second.name)
    if fabric.device.type != "cpu" or fabric.world_size > 1 or get_cpu_count() == 1:
        return (
            fit(first.with_time_fraction(FIRST_JOB_TIME_FRACTION), params, fabric, resume),
            fit(second.with_time_fraction(1 - FIRST_JOB_TIME_FRACTION), params, fabric, second_resume),
        )
    thread_count = torch.get_num_threads()
    halve_thread_count = partial(torch.set_num_threads, max(1, thread_count // 2))  # a per-thread setting
    halve_thread_count()
    stop_event = Event()
    with ThreadPoolExecutor(1, initializer=halve_thread_count) as pool:
        second_future = pool.submit(fit, second, params, fabric, second_resume, stop_event)
        second_future.add_done_callback(lambda future: stop_event.set() if future.exception() else None)
        try:
            return fit(first, params, fabric, resume, stop_event), second_future.result()
        finally:
            stop_event.set()
            torch.set_num_threads(thread_count)
