"""Kill real runs at random times, and check that no record is lost or duplicated.

python -m tests.support.kill_runner --kills 200
"""

import signal
import time
from tempfile import TemporaryDirectory

import click

from tests.support.changing_project import ChangingProject
from tests.support.forking import fork_carrot
from tests.support.targets import DirectoryProject

# One of these is logged once a run has read its config and its state.
STARTUP_LOG_MARKERS = (b"Source files to map", b"Built ", b"up to date")


def run_and_kill(changing_project, delay_seconds, includes_startup):
    """Start a run and send SIGKILL after `delay_seconds`. Return False if the run had already finished.

    The delay counts from process start if `includes_startup`, and otherwise from a `STARTUP_LOG_MARKERS` line.
    """
    with fork_carrot(changing_project.project.directory, "etl", "--config", "config.yml") as (process, stderr):
        for line in () if includes_startup else stderr:
            if any(marker in line for marker in STARTUP_LOG_MARKERS):
                break
        time.sleep(delay_seconds)
        process.kill()
        log = stderr.read()
    assert process.exitcode in (0, -signal.SIGKILL), log
    return process.exitcode != 0


def kill_runs(project, min_kill_count, row_count, seed):
    """Kill at least `min_kill_count` runs. Return the number of comparisons with a fresh build."""
    changing_project = ChangingProject(project, row_count, seed)
    kill_count, comparison_count, max_delay_seconds = 0, 0, 0.3
    while kill_count < min_kill_count:
        # Restarts are killed too, sometimes with more changes in between.
        for attempt in range(changing_project.rng.randint(1, 4)):
            if attempt == 0 or changing_project.rng.random() < 0.4:
                changing_project.apply_random_change()
            includes_startup = changing_project.rng.random() < 0.3
            delay_seconds = changing_project.rng.random() * max_delay_seconds
            was_killed = run_and_kill(changing_project, delay_seconds, includes_startup)
            if was_killed:
                kill_count += 1
            # Adapt the delay so that about one run in six finishes, and kills reach the last steps too.
            max_delay_seconds *= 1.04 if was_killed else 0.8
            changing_project.check_readable()
        changing_project.project.run()
        changing_project.check_complete()
        comparison_count += 1
    return comparison_count


@click.command()
@click.option("--kills", default=200)
@click.option("--rows", default=40_000)
@click.option("--seed", default=1)
def main(kills, rows, seed):
    with TemporaryDirectory() as directory:
        comparison_count = kill_runs(DirectoryProject(directory), kills, rows, seed)
    click.echo(f"At least {kills} runs killed; the output equalled a fresh run all {comparison_count} times.")


if __name__ == "__main__":
    main()
