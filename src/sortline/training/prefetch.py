"""Batch prefetching in worker processes, so that a GPU does not wait for data loading.

Threads would compete with the training thread for the GIL, and the transforms are not thread-safe. This
module does not import torch, so a new worker receives its task immediately.
"""

import copy
import logging
import multiprocessing
import os
import pickle
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from typing import TYPE_CHECKING, Any, Self

import cloudpickle

if TYPE_CHECKING:
    from sortline.training.resume import TrainingState

logger = logging.getLogger(__name__)

# Workers take about this long to start, so they start only after loading has taken as long in total.
WORKER_STARTUP_SECONDS = 5
PREFETCH_FACTOR = 2

_worker_load_batch: Callable[[TrainingState], Any]


class BatchPrefetcher:
    """Prefetches from `load_batch`, which may read only a state's step, progress and class weights.

    `predict_next_state` returns the next step's expected state. If `worker_count` is 0, nothing is
    prefetched.
    """

    def __init__(
        self,
        load_batch: Callable[[TrainingState], Any],
        predict_next_state: Callable[[TrainingState], TrainingState],
        worker_count: int,
    ) -> None:
        self._load_batch = load_batch
        self._predict_next_state = predict_next_state
        self._worker_count = worker_count
        self._load_seconds = 0.0
        self._pool: ProcessPoolExecutor | None = None
        self._startup_futures: list[Future[int]] = []
        # Keyed by step and validation count, since a validation invalidates the predicted states.
        self._pending_batches: dict[tuple[int, int], Future[bytes]] = {}

    def get_batch(self, state: TrainingState) -> Any:
        if self._pool and self._is_ready():
            try:
                return self._fetch_from_pool(self._pool, state)
            except BrokenExecutor:
                logger.warning(
                    "Warning: a process that makes samples was killed, so training goes on more slowly."
                )
                self._shutdown_pool()
        start_time = time.perf_counter()
        batch = self._load_batch(state)
        self._load_seconds += time.perf_counter() - start_time
        if self._worker_count and not self._pool and self._load_seconds > WORKER_STARTUP_SECONDS:
            # A forked process would share CUDA and open files with this one, and Windows cannot fork.
            context = multiprocessing.get_context("spawn")
            pickled_loader = cloudpickle.dumps(self._load_batch)
            self._pool = ProcessPoolExecutor(self._worker_count, context, _init_worker, (pickled_loader,))
            self._startup_futures = [self._pool.submit(os.getpid) for _ in range(self._worker_count)]
        return batch

    def _is_ready(self) -> bool:
        return all(future.done() for future in self._startup_futures)

    def _fetch_from_pool(self, pool: ProcessPoolExecutor, state: TrainingState) -> Any:
        validation_count = len(state.curve)
        predicted_state = copy.deepcopy(state)
        futures = {}
        for _ in range(PREFETCH_FACTOR * self._worker_count + 1):
            key = (predicted_state.step, validation_count)
            futures[key] = (
                self._pending_batches.pop(key)
                if key in self._pending_batches
                else pool.submit(_load_batch_in_worker, predicted_state)
            )
            predicted_state = self._predict_next_state(predicted_state)
        for stale_future in self._pending_batches.values():
            stale_future.cancel()
        self._pending_batches = futures
        return pickle.loads(self._pending_batches.pop((state.step, validation_count)).result())

    def _shutdown_pool(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)
        self._pool = None
        self._worker_count = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._shutdown_pool()


def _init_worker(pickled_loader: bytes) -> None:
    global _worker_load_batch
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C and stops its workers
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    _worker_load_batch = cloudpickle.loads(pickled_loader)


def _exit_with_parent() -> None:
    """Exit when the parent process does, since a killed parent cannot stop its workers."""
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    os._exit(1)


def _load_batch_in_worker(state: TrainingState) -> bytes:
    """Return the pickled batch.

    The pool's own pickler would move tensors to /dev/shm, which has only 64 MB in a Docker container.
    """
    return pickle.dumps(_worker_load_batch(state))
