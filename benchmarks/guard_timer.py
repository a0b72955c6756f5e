"""Run a carrot command, and write the seconds spent in the methods of `DumpGuards` to a file.

python -m benchmarks.guard_timer RESULT_FILE ARGUMENT...
"""

import inspect
import sys
import time
from collections.abc import Callable
from functools import wraps
from pathlib import Path

from carrot.cli.main import main as run_carrot
from carrot.omop.guards.dump_guards import DumpGuards


def add_timer[**Parameters, Result](
    method: Callable[Parameters, Result], durations: list[float]
) -> Callable[Parameters, Result]:
    """Return `method`, changed to append the seconds of each call to `durations`."""

    @wraps(method)
    def call_timed(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        start = time.perf_counter()
        try:
            return method(*args, **kwargs)
        finally:
            durations.append(time.perf_counter() - start)

    return call_timed


def main() -> None:
    result_path, *arguments = sys.argv[1:]
    durations: list[float] = []
    for name, method in inspect.getmembers(DumpGuards, inspect.isfunction):
        # Private methods run inside the public ones, and would be counted twice.
        if name == "__init__" or not name.startswith("_"):
            setattr(DumpGuards, name, add_timer(method, durations))
    try:
        run_carrot(arguments)
    finally:
        Path(result_path).write_text(str(sum(durations)))


if __name__ == "__main__":
    main()
