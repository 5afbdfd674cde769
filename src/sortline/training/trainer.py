"""The training loop. The proposal network and the crop classifier are each one `TrainingJob` for it."""

import copy
import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from threading import Event
from typing import Any

import numpy as np
import torch
from lightning_fabric import Fabric
from torch import nn

from sortline.errors import SortlineError
from sortline.evaluation.average_precision import AveragePrecisionResult
from sortline.models.recipe import TrainingRecipe
from sortline.system.progress import show_progress
from sortline.training.devices import compute_worker_count
from sortline.training.optim import create_optimizer, get_lr_factor
from sortline.training.prefetch import BatchPrefetcher
from sortline.training.resume import ResumeFile, TrainingState
from sortline.training.settings import TrainParams

logger = logging.getLogger(__name__)

EMA_UPDATE_FACTOR = 20  # the EMA decay at a step is max(0, 1 - EMA_UPDATE_FACTOR / step)
MAX_GRADIENT_NORM = 10.0
MAX_CURVE_POINTS = 8
SAVE_INTERVAL_SECONDS = 10
MAX_CLASS_WEIGHT = 2.0
FREEZE_BATCH_NORM_PROGRESS = 0.6  # of the run
# Early stopping: a plateau is two consecutive validations that gain less mAP50-95 than this. The rest of the
# learning rate schedule then runs `LR_DECAY_SPEEDUP` times as fast.
PLATEAU_MIN_DELTA = 0.002
LR_DECAY_SPEEDUP = 3


@dataclass(frozen=True)
class TrainingDuration:
    """A run ends after `steps` or `minutes`, whichever comes first. One of them may be None."""

    steps: int | None
    minutes: float | None = None
    early_stopping: bool = False


@dataclass(frozen=True)
class TrainingJob:
    name: str
    network: Any  # called with a batch, it returns the loss terms by name
    recipe: TrainingRecipe
    duration: TrainingDuration
    # Loads the given batch slots of the state's step. In GPU training it is pickled and called in workers.
    load_batch: Callable[[TrainingState, range], Any]
    validate: Callable[[Any], AveragePrecisionResult] | None  # called with the EMA model
    has_mixed_crop_sizes: bool = False

    def with_time_fraction(self, fraction: float) -> TrainingJob:
        minutes = self.duration.minutes
        return replace(self, duration=replace(self.duration, minutes=minutes and fraction * minutes))


def fit(
    job: TrainingJob,
    params: TrainParams,
    fabric: Fabric,
    resume: ResumeFile | None,
    stop_event: Event | None = None,
) -> tuple[Any, TrainingState]:
    """Train the network of `job`.

    Args:
        job: The network, its data, its duration and its validation.
        params: The optimizer, learning rate schedule and seed.
        fabric: The result of `launch_fabric`.
        resume: The file in which the state is saved and from which it is restored, or None.
        stop_event: Another thread can set it to end the run early.

    Returns:
        The EMA model, on the CPU and in evaluation mode, and the final state.

    Raises:
        SortlineError: If the loss is not finite.
    """
    step_start_time = time.monotonic()
    network = job.network.to(fabric.device).train()
    # Exponential moving average (EMA) of the weights, over about the last twentieth of the steps.
    model_ema = copy.deepcopy(network)
    optimizer = create_optimizer(network, job.recipe, params)
    checkpointed = nn.ModuleDict({"network": network, "average": model_ema})
    state = resume.restore_state(checkpointed, optimizer) if resume else TrainingState()
    if state.step:
        logger.info(f"Resuming from step {state.step} of the {job.name}.")
    wrapped_network, wrapped_optimizer = fabric.setup(network, optimizer)
    ema_tensors = _list_float_tensors(model_ema)
    network_tensors = _list_float_tensors(network)
    parameters = list(network.parameters())
    # Each process loads its shard of the batch that a single process would load.
    slots = range(fabric.global_rank, job.recipe.batch_size, fabric.world_size)
    load_batch = job.load_batch  # the lambda must not capture `job`, whose network must not be pickled
    prefetcher = BatchPrefetcher(
        lambda state: load_batch(state, slots),
        partial(_predict_next_state, duration=job.duration),
        compute_worker_count(fabric, params.devices),
    )
    # Validation takes seconds, so a short run validates only once a minute.
    validation_count = min(MAX_CURVE_POINTS, math.ceil(job.duration.minutes or MAX_CURVE_POINTS))
    last_save_seconds = state.seconds
    has_dropout = any(isinstance(layer, nn.Dropout) for layer in network.modules())
    with prefetcher, show_progress(f"Training the {job.name}") as update_progress:
        while state.progress < 1 and not (stop_event and stop_event.is_set()):
            for group in optimizer.param_groups:
                group["lr"] = optimizer.defaults["lr"] * get_lr_factor(params.schedule, state.progress)
            if job.has_mixed_crop_sizes and state.progress >= FREEZE_BATCH_NORM_PROGRESS:
                network.apply(_freeze_batch_norm)
            if has_dropout:  # reseed for exact resumption; a job in another thread shares the generator
                torch.manual_seed(params.seed + state.step)
            losses = wrapped_network(*fabric.to_device(prefetcher.get_batch(state)))
            loss = torch.stack(list(losses.values())).sum()
            if not torch.isfinite(loss):
                raise SortlineError(
                    f"The loss became NaN at step {state.step + 1}. Lower train.learning_rate, "
                    f"which is {optimizer.defaults['lr']:g}."
                )
            wrapped_optimizer.zero_grad()
            fabric.backward(loss)
            nn.utils.clip_grad_norm_(parameters, MAX_GRADIENT_NORM)
            wrapped_optimizer.step()
            state.step += 1
            torch._foreach_lerp_(ema_tensors, network_tensors, min(1.0, EMA_UPDATE_FACTOR / state.step))
            state.losses = {name: state.losses.get(name, 0) + term.item() for name, term in losses.items()}

            now = time.monotonic()
            state.seconds += fabric.broadcast(now - step_start_time)  # so that all processes end together
            step_start_time = now
            state.progress = _compute_progress(state, job.duration)
            update_progress(state.step, state.progress, state.seconds)
            if job.validate and (
                state.progress * validation_count >= len(state.curve) + 1 or state.progress >= 1
            ):
                _record_validation(state, job, job.validate(model_ema))
            if resume and (state.seconds - last_save_seconds >= SAVE_INTERVAL_SECONDS or state.progress >= 1):
                last_save_seconds = state.seconds
                if not fabric.local_rank:
                    resume.save_state(state, checkpointed, optimizer)
    if torch.distributed.is_initialized():
        fabric.barrier()
    return model_ema.cpu().eval(), state


def _compute_progress(state: TrainingState, duration: TrainingDuration) -> float:
    steps_since_plateau = state.step - (state.plateau_step or state.step)
    step_progress = (state.step + (LR_DECAY_SPEEDUP - 1) * steps_since_plateau) / (duration.steps or math.inf)
    return max(step_progress, state.seconds / 60 / (duration.minutes or math.inf))


def _predict_next_state(state: TrainingState, duration: TrainingDuration) -> TrainingState:
    next_state = replace(state, step=state.step + 1)
    return replace(next_state, progress=_compute_progress(next_state, duration))


def _list_float_tensors(network: nn.Module) -> list[torch.Tensor]:
    return [tensor for tensor in network.state_dict().values() if tensor.is_floating_point()]


def _freeze_batch_norm(layer: nn.Module) -> None:
    """Make batch norm use its inference statistics, since those of wide and normal crops differ."""
    if isinstance(layer, nn.BatchNorm2d):
        layer.eval()


def _record_validation(state: TrainingState, job: TrainingJob, result: AveragePrecisionResult) -> None:
    """Append `result` to the curve, upweight the classes with a low AP, and detect a plateau."""
    steps_since_validation = state.step - (state.curve[-1]["step"] if state.curve else 0)
    losses = {f"{name}_loss": total / steps_since_validation for name, total in state.losses.items()}
    state.curve.append(
        {"step": state.step, **losses, "val_map50": result.map50, "val_map50_95": result.map50_95}
    )
    state.losses = {}
    ap50 = np.nan_to_num(result.ap50, nan=result.map50)
    state.class_weights = (MAX_CLASS_WEIGHT - (MAX_CLASS_WEIGHT - 1) * ap50).tolist()
    logger.info(
        f"The {job.name} at step {state.step:,}, {state.seconds:.0f} s: loss {sum(losses.values()):.3f}, "
        f"validation mAP50 {result.map50:.3f}, mAP50-95 {result.map50_95:.3f}"
    )
    scores = [point["val_map50_95"] for point in state.curve]
    has_plateaued = len(scores) > 2 and max(scores[-2:]) < max(scores[:-2]) + PLATEAU_MIN_DELTA
    if has_plateaued and job.duration.early_stopping and not state.plateau_step and state.progress < 1:
        state.plateau_step = state.step
        logger.info(f"Validation has levelled, so the {job.name} ends early.")
