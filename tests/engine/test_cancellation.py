"""Termination of a run by a signal."""

import signal
import threading
import time

import pytest

from carrot.engine.cancellation import Cancelled, cancel_on_signals, sleep_unless_cancelled
from carrot.engine.concurrency import map_in_threads
from tests.support.asset_project import make_task_asset

DEADLOCKING_PLUGIN = """
import signal, threading
import carrot
from carrot.engine import cancellation

cancellation.CLEANUP_TIMEOUT_SECONDS = 1

@carrot.task("stuck")
class Stuck(carrot.Task):
    def run(self):
        (lock := threading.Lock()).acquire()
        try:
            signal.raise_signal(signal.SIGTERM)
        finally:
            lock.acquire()
"""


@pytest.mark.parametrize("item_count", [1, 2])
def test_map_in_threads_signal_that_does_not_wake_main_thread_cancels_workers(item_count):
    completed_indices = []

    def send_signal_and_sleep(index):
        assert threading.current_thread() is not threading.main_thread()
        if index == 0:
            # The main thread needs this time to start its wait.
            time.sleep(0.05)
            signal.pthread_kill(threading.get_ident(), signal.SIGINT)
            sleep_unless_cancelled(5)
            completed_indices.append(index)

    previous_alarm_handler = signal.getsignal(signal.SIGALRM)
    try:
        with pytest.raises(Cancelled), cancel_on_signals():
            map_in_threads(send_signal_and_sleep, range(item_count), blocks_signals=True)
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, previous_alarm_handler)
    assert completed_indices == []


def test_sigterm_with_deadlocked_cleanup_exits_after_timeout(asset_project):
    asset_project.write("tasks.py", DEADLOCKING_PLUGIN)
    asset_project.define_assets(make_task_asset("stuck", "stuck", {}), plugins="tasks.py")
    result = asset_project.run_subprocess("etl", "--config", "config.yml")
    assert (result.returncode, "The next run finishes the work" in result.stderr) == (1, True)
