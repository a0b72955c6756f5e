"""Maps a function over work items on a dask.distributed cluster, whose workers share the client's file system."""

import logging
import pickle
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

from carrot.engine.cancellation import raise_if_cancelled, sleep_unless_cancelled
from carrot.engine.cluster_worker import WorkerReply, create_remote_task, get_installed_versions
from carrot.engine.concurrency import get_worker_count
from carrot.engine.extras import require_extra
from carrot.errors import CarrotError, TransientError

log = logging.getLogger(__name__)
LOCAL_ADDRESS = "local"
CONNECT_TIMEOUT_SECONDS = 10
# How long to wait for a first worker, or for a new one after the last has gone.
WORKER_TIMEOUT_SECONDS = 60
POLL_INTERVAL_SECONDS = 0.2
# The private key is not listed, because it may be in the certificate's file.
TLS_SETTINGS = ("ca_file", "client.cert")


class Cluster:
    """A Dask client that connects at its first use. It accepts only workers that have `carrot_version`."""

    def __init__(self, address: str, carrot_version: str) -> None:
        require_extra("cluster", ["distributed", "cryptography"])
        self._address, self._carrot_version = address, carrot_version
        self._lock, self._exit_stack = threading.Lock(), ExitStack()
        self._client: Any = None

    def close(self) -> None:
        """Disconnect, and stop a local cluster."""
        self._exit_stack.close()

    def wait_for_thread_count(self) -> int:
        """Wait until the cluster has a worker, and return how many items it can process at once."""
        with self._translate_errors():
            client, deadline = self._get_or_connect_client(), time.monotonic() + WORKER_TIMEOUT_SECONDS
            while client.status == "running":
                if thread_count := sum(client.nthreads().values()):
                    return int(thread_count)
                if time.monotonic() > deadline:
                    message = f"the cluster at {self._address} has had no worker for {WORKER_TIMEOUT_SECONDS} seconds."
                    raise TransientError(f"{message} Start one with `dask worker`.")
                sleep_unless_cancelled(POLL_INTERVAL_SECONDS)
            raise ConnectionError

    def map_items[Item, Result](
        self, function: Callable[[Item], Result], items: Iterable[Item], files: Sequence[Path], directory: Path
    ) -> Generator[Result]:
        """Yield the result of `function` for each item, in order.

        Each worker must be able to read `files`. `function` is passed as a pickle in the private `directory`.
        """
        payload_path, futures = directory / f"{uuid4().hex}.work", deque[Any]()
        max_pending_count = 2 * self.wait_for_thread_count()
        try:
            payload_path.write_bytes(pickle.dumps(function))
            file_sizes = {str(path.absolute()): path.stat().st_size for path in (*files, payload_path)}
            versions = get_installed_versions(self._carrot_version)
            remote_task = create_remote_task(versions, file_sizes, str(payload_path.absolute()))
            with self._translate_errors():
                # An incompatible worker is reported at once, even if it would get no item.
                for address, reply in self._client.run(remote_task, None, on_error="ignore").items():
                    _unpack_reply(reply, f"the worker {address}")
                for item in items:
                    futures.append(self._client.submit(remote_task, pickle.dumps(item), key=f"carrot-{uuid4().hex}"))
                    if len(futures) >= max_pending_count:
                        yield self._wait_for_result(futures.popleft())
                while futures:
                    yield self._wait_for_result(futures.popleft())
        finally:
            for future in futures:
                future.release()
            payload_path.unlink(missing_ok=True)

    def _wait_for_result(self, future: Any) -> Any:
        from distributed import KilledWorker

        while True:
            raise_if_cancelled()
            with suppress(TimeoutError):
                error = future.exception(POLL_INTERVAL_SECONDS)
                break
            # This raises if the scheduler or all workers have gone.
            self.wait_for_thread_count()
        # The function's own errors are in the reply, so `error` comes from Dask.
        if not error:
            return _unpack_reply(future.result(), "the worker")
        if isinstance(error, KilledWorker):
            message = "several workers died on one work item, perhaps for lack of memory. Raise their --memory-limit."
            raise CarrotError(message)
        hint = "Give it the same Python, Dask and carrot as here."
        raise CarrotError(f"a worker cannot start the work ({type(error).__name__}). {hint}")

    def _get_or_connect_client(self) -> Any:
        """Return the Dask client, and connect it at the first call."""
        from distributed import Client

        with self._lock:
            if self._client is None:
                # Dask raises each error that it logs.
                logging.getLogger("distributed").setLevel(logging.CRITICAL)
                scheduler = self._start_local_cluster() if self._address == LOCAL_ADDRESS else self._address
                client = Client(scheduler, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
                self._client = self._exit_stack.enter_context(client)
                log.info("Working on the cluster at %s", self._address)
        return self._client

    def _start_local_cluster(self) -> Any:
        """Start a cluster with temporary TLS keys, since anyone who can reach a scheduler can run code as its user."""
        import dask.config
        from distributed import LocalCluster

        no_routes: dict[str, list[str]] = {f"distributed.{role}.http.routes": [] for role in ("scheduler", "worker")}
        self._exit_stack.enter_context(dask.config.set(no_routes))
        cluster = LocalCluster(
            host="127.0.0.1",
            security=True,
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
            n_workers=get_worker_count(),
            threads_per_worker=1,
            memory_limit=0,
            silence_logs=logging.CRITICAL,
        )
        return self._exit_stack.enter_context(cluster)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, CancelledError, TypeError, ValueError) as error:
            # While connecting, mismatched TLS settings raise `TypeError` or `ValueError`.
            if self._client and isinstance(error, TypeError | ValueError):
                raise
            cause, hint = ("lost", "Check that it runs") if self._client else ("cannot reach", self._get_connect_hint())
            raise TransientError(f"{cause} the Dask scheduler at {self._address}. {hint}. Nothing was lost.") from None

    def _get_connect_hint(self) -> str:
        import dask.config

        if not self._address.startswith("tls://"):
            return "Check that it runs there. If it uses TLS, start the address with tls://"
        if missing_keys := [key for key in TLS_SETTINGS if not dask.config.get(f"distributed.comm.tls.{key}")]:
            variables = (f"DASK_DISTRIBUTED__COMM__TLS__{key.upper().replace('.', '__')}" for key in missing_keys)
            return f"Set {' and '.join(variables)}"
        return "Check that it runs there, and that one authority signed its certificate and ours"


def _unpack_reply(reply: WorkerReply, worker_name: str) -> Any:
    """Return the function's result, or raise its error."""
    incompatibility, payload = reply
    if incompatibility:
        raise CarrotError(f"{worker_name} {incompatibility}")
    has_failed, value = pickle.loads(payload)
    if has_failed:
        raise value
    return value
