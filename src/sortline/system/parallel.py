"""Order-preserving parallel map over a thread pool."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from sortline.system.progress import track_progress

DEFAULT_BUFFER_SIZE = 256


def get_cpu_count() -> int:
    """Return the number of CPUs that this process may use."""
    return os.process_cpu_count() or 1


def get_worker_count() -> int:
    """Return the thread count: one per CPU, at most 8, since each may hold a very large image in memory."""
    return min(8, get_cpu_count())


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], buffer_size: int
) -> Iterator[Result]:
    """Yield `function(item)` for each of `items`, in order, buffering `buffer_size` results beyond one per thread."""
    with ThreadPoolExecutor(get_worker_count()) as pool:
        yield from pool.map(function, items, buffersize=get_worker_count() + buffer_size)


def map_with_progress[Item, Result](
    function: Callable[[Item], Result],
    items: Sequence[Item],
    description: str,
    buffer_size: int = DEFAULT_BUFFER_SIZE,
) -> Iterator[Result]:
    """Apply `function` to `items` in threads, and yield the results in order while reporting progress.

    Args:
        function: Called once for each item. Must be thread-safe.
        items: The inputs.
        description: Label of the progress bar or log line.
        buffer_size: Maximum number of finished results that wait to be consumed.
    """
    return track_progress(map_in_threads(function, items, buffer_size), description, len(items))
