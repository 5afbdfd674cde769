"""Tune glibc's memory allocator and Python's garbage collector for speed."""

import atexit
import ctypes
import gc
import logging
import platform
import sys

M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3


def configure_allocator() -> None:
    """Make glibc reuse large buffers. By default it unmaps them after each step or frame, causing page faults."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 1 << 30)
        libc.mallopt(M_TRIM_THRESHOLD, 1 << 30)


# Python's default is 10. Younger generations keep their thresholds, so a frame in a reference cycle is freed soon.
FULL_COLLECTION_THRESHOLD = 300


def configure_garbage_collector() -> None:
    """Make full garbage collections rarer, and skip those at exit.

    torch or MLflow creates a million long-lived objects, and a full collection visits them all. By default Python
    runs a dozen during their import, and more at exit: a third of a short stage's run time.
    """
    generation_0_threshold, generation_1_threshold, _ = gc.get_threshold()
    gc.set_threshold(generation_0_threshold, generation_1_threshold, FULL_COLLECTION_THRESHOLD)
    atexit.register(gc.freeze)
    # Triton would report its frozen objects as leaks. It is optional for torch, and only `torch.compile` needs it.
    sys.modules.setdefault("triton", None)  # type: ignore[arg-type]
    logging.getLogger("torch.utils.flop_counter").setLevel(logging.ERROR)  # it warns that Triton is missing
