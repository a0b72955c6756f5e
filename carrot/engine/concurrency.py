"""Ordered maps over threads and processes, and the release of unused memory.

Threads help only with work that releases the GIL. multiprocessing and ctypes are imported lazily, because a run with
nothing to do needs neither.
"""

import gc
import os
import signal
import sys
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import repeat

from carrot.engine.cancellation import SIGNAL_POLL_SECONDS
from carrot.errors import CarrotError

# Each worker holds a batch in memory, so this also bounds memory on large machines.
MAX_WORKERS = 8


def get_worker_count() -> int:
    """Return the number of CPUs that the process may use, up to `MAX_WORKERS`."""
    return min(os.process_cpu_count() or 1, MAX_WORKERS)


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], thread_count: int = 0, *, blocks_signals: bool = False
) -> list[Result]:
    """Return the result of `function` for each item. The items start in order, by default on one thread per CPU.

    A single item runs on the calling thread, unless `blocks_signals` says that `function` may stay in one native call
    indefinitely. No Python signal handler could run on that thread meanwhile.
    """
    if len(items) < 2 and not blocks_signals:
        return [function(item) for item in items]
    pool = ThreadPoolExecutor(thread_count or get_worker_count())
    try:
        futures = [pool.submit(function, item) for item in items]
        return list(map(_wait_for_result, futures))
    finally:
        pool.shutdown(cancel_futures=True)


def _wait_for_result[Result](future: Future[Result]) -> Result:
    while not future.done():
        # Unlike `result`, this raises `TimeoutError` only for the wait, and never for the function.
        with suppress(TimeoutError):
            future.exception(SIGNAL_POLL_SECONDS)
    return future.result()


def prefetch[Item](items: Iterator[Item]) -> Generator[Item]:
    """Yield `items`, producing each on another thread while the previous one is used. None ends the iteration."""
    with ThreadPoolExecutor(1) as pool:
        for item in pool.map(lambda iterator: next(iterator, None), repeat(items), buffersize=1):
            if item is None:
                return
            yield item


def map_in_processes[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], process_count: int
) -> Generator[Result]:
    """Yield the result of `function` for each item, in order. About two items per process are pending at once."""
    if process_count < 2:
        yield from map(function, items)
        return
    from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
    from multiprocessing import get_context

    try:
        with ProcessPoolExecutor(process_count, get_context("spawn"), _initialize_worker) as pool:
            yield from pool.map(function, items, buffersize=2 * process_count + 1)
    except BrokenProcessPool:
        raise CarrotError(
            "a worker process was killed, perhaps for lack of memory. Free some, and run again."
        ) from None


def _initialize_worker() -> None:
    from multiprocessing import parent_process

    def exit_with_parent() -> None:
        if parent := parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()


def release_memory() -> None:
    """Return the unused memory of Python, Arrow and malloc to the operating system."""
    import ctypes

    gc.collect()
    if pyarrow := sys.modules.get("pyarrow"):
        pyarrow.default_memory_pool().release_unused()
    # Only glibc has this function.
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)
