"""Run and measure whole processes. Each peer (a tool to compare with) has its own virtual environment."""

import compileall
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

WORK_DIRECTORY = Path(__file__).parent.absolute() / "work"
CARROT_EXECUTABLE = Path(sys.executable).with_name("carrot")
Command = Sequence[str | Path]


@dataclass(frozen=True)
class Measurement:
    """The wall time, peak RSS and CPU time of one process."""

    seconds: float
    peak_megabytes: float
    # User and system time, summed over all cores.
    cpu_seconds: float = 0


def install_peer(*requirements: str) -> Path:
    """Install `requirements` in a cached virtual environment, and return its `bin` directory."""
    venv_directory = WORK_DIRECTORY / "peers" / requirements[0]
    if not (venv_directory / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", venv_directory], check=True)
        install_command: Command = [venv_directory / "bin/pip", "install", "--quiet", *requirements]
        subprocess.run(install_command, check=True, capture_output=True)
        (venv_directory / "ready").touch()
    return venv_directory / "bin"


def install_dated_peer(requirement: str, python_version: str, cutoff_date: str) -> Path:
    """Install like `install_peer`, but with `python_version` and only releases up to `cutoff_date`."""
    venv_directory, uv = WORK_DIRECTORY / "peers" / requirement, install_peer("uv") / "uv"
    if not (venv_directory / "ready").exists():
        subprocess.run([uv, "venv", "--quiet", "--clear", "--python", python_version, venv_directory], check=True)
        install_command: Command = [uv, "pip", "install", "--quiet", "--system-certs", "--compile-bytecode"]
        subprocess.run(
            [*install_command, "-p", venv_directory, "--exclude-newer", cutoff_date, requirement], check=True
        )
        (venv_directory / "ready").touch()
    return venv_directory / "bin"


@cache
def compile_carrot() -> None:
    """Compile carrot's bytecode, as pip does for the peers. Otherwise PYTHONDONTWRITEBYTECODE slows each run."""
    compileall.compile_dir(WORK_DIRECTORY.parents[1] / "carrot", quiet=1)


def time_command(command: Command, directory: Path) -> Measurement:
    """Run `command` in `directory` and measure it. Exit if the command fails."""
    compile_carrot()
    # Flush the previous command's dirty pages, so that they do not slow this command's I/O.
    os.sync()
    log_path = directory / "benchmark.log"
    with log_path.open("wb") as output:
        start = time.perf_counter()
        process = subprocess.Popen(command, cwd=directory, stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SystemExit(f"{command[0]} failed. See {log_path}.")
    return Measurement(seconds, usage.ru_maxrss / 1024, usage.ru_utime + usage.ru_stime)


def measure_medians(run_count: int, *measures: Callable[[], Measurement]) -> list[Measurement]:
    """Call `measures` in rotation, and return the median times and maximum peak RSS of each.

    If `run_count` is over 1, an extra first round warms the caches and is discarded.
    """
    warmup_count = 1 if run_count > 1 else 0
    rounds = [[measure() for measure in measures] for _ in range(warmup_count + run_count)][-run_count:]
    return [
        Measurement(
            statistics.median(sample.seconds for sample in samples),
            max(sample.peak_megabytes for sample in samples),
            statistics.median(sample.cpu_seconds for sample in samples),
        )
        for samples in zip(*rounds, strict=True)
    ]


def measure_median(run_count: int, measure: Callable[[], Measurement]) -> Measurement:
    return measure_medians(run_count, measure)[0]


def remove_directories(*directories: Path) -> None:
    for directory in directories:
        shutil.rmtree(directory, ignore_errors=True)


def count_rows(path: Path) -> int:
    """Return the number of lines in `path`, excluding the header."""
    with path.open("rb") as file:
        return sum(block.count(b"\n") for block in iter(lambda: file.read(1 << 24), b"")) - 1


def print_row(*values: object) -> None:
    print(f"| {' | '.join(map(str, values))} |", flush=True)


def print_ratio(case: str, pairs: Sequence[tuple[Measurement, Measurement]]) -> None:
    """Print the median time of `case` against its baseline. Each pair is (case, baseline)."""
    case_seconds, baseline_seconds = (statistics.median(pair[index].seconds for pair in pairs) for index in (0, 1))
    peak_megabytes = max(measurement.peak_megabytes for measurement, _ in pairs)
    print_row(
        case,
        f"{case_seconds:.2f}",
        f"{peak_megabytes:.0f}",
        f"{baseline_seconds:.2f}",
        f"{case_seconds / baseline_seconds:.2f}x",
    )
