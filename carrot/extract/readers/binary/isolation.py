"""Reads binary files in worker processes, so that a crash or a decompression bomb fails only that file.

`IsolatedReader` forwards the `TableReader` calls to a worker from `READER_POOL`, over a `WorkerChannel`. The worker
enforces `ReadLimits`, and `worker` describes the messages.
"""

import atexit
import os
import pickle
import select
import signal
import socket
import struct
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import pyarrow as pa

from carrot.engine.cancellation import raise_if_cancelled
from carrot.engine.extras import require_extra
from carrot.errors import ConfigError, InputError
from carrot.extract.readers.batch import SourceBatch, TableReader
from carrot.extract.readers.formats import get_binary_format
from carrot.extract.readers.header import Header
from carrot.extract.readers.options import ReadOptions

MIN_MEMORY_BYTES = 768 << 20
MEMORY_BYTES_PER_FILE_BYTE = 100
MIN_DECODED_BYTES = 256 << 20
DECODED_BYTES_PER_FILE_BYTE = 1000
MIN_ROW_COUNT = 5_000_000
ROWS_PER_FILE_BYTE = 100

# The sizes of a pickled message and of the Arrow stream that follows it.
MESSAGE_PREFIX = struct.Struct("QQ")
POLL_INTERVAL_MILLISECONDS = 100
IDLE_TIMEOUT_SECONDS = 10
# The memory limit counts address space, which thread pools and Arrow's allocator reserve in bulk.
WORKER_ENVIRONMENT = {
    "ARROW_DEFAULT_MEMORY_POOL": "system",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "RUST_BACKTRACE": "0",
}


class IsolatedReader(TableReader):
    """Reads any binary format through a worker process. It must be closed."""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        binary_format = get_binary_format(path)
        if binary_format.extra:
            try:
                require_extra(binary_format.extra, binary_format.extra_modules)
            except ConfigError as error:
                raise InputError(f"Cannot read {path}: {error}") from None
        self._options, self._limits = options, ReadLimits.from_path(path)
        self._worker = READER_POOL.acquire_worker()
        self._awaits_columns = self._is_finished = False

    def close(self) -> None:
        """Return the worker to the pool, or stop it if it failed or has rows left to send."""
        if self._awaits_columns:
            self._send_message(None)
        if self._awaits_columns or self._is_finished:
            READER_POOL.release_worker(self._worker)
        else:
            self._worker.stop()

    def read_header(self, required_columns: Sequence[str]) -> Header:
        self._send_message(ReadRequest(Path.cwd(), self._limits, self._options, list(required_columns)))
        header: Header = self._receive_message()
        self._awaits_columns = True
        return header

    def read_batches(self, column_indices: dict[str, int]) -> Iterator[SourceBatch]:
        self._awaits_columns = False
        self._send_message(column_indices)
        while (batch := self._receive_message()) is not None:
            yield batch
        self._is_finished = True

    def _send_message(self, message: object) -> None:
        # `_receive_message` reports a worker that has died.
        with suppress(ConnectionError):
            self._worker.channel.send_message(message)

    def _receive_message(self) -> Any:
        try:
            message = self._worker.channel.receive_message()
        except EOFError, ConnectionError:
            status = self._worker.process.wait()
            cause = f"signal {signal.Signals(-status).name}" if status < 0 else f"status {status}"
            raise InputError(
                f"Cannot read {self._limits.path}: its reader ended with {cause}. The file is damaged, or needs more "
                f"memory than is free or than the limit of {self._limits.max_memory_bytes >> 20:,} MB for its size. "
                "Remove any stray cells or very long values, or export it as CSV."
            ) from None
        if isinstance(message, Exception):
            raise message
        return message


@dataclass(frozen=True)
class ReadLimits:
    """The resource limits for reading the file, or the directory of Parquet files, at `path`.

    They grow with `file_bytes`, so that only extreme expansion reaches them.
    """

    path: Path
    file_bytes: int

    @classmethod
    def from_path(cls, path: Path) -> Self:
        """Return the limits for the current size of `path`."""
        files = filter(Path.is_file, path.rglob("*")) if path.is_dir() else [path]
        return cls(path, sum(file.stat().st_size for file in files))

    @property
    def max_memory_bytes(self) -> int:
        """The maximum memory that the worker may allocate."""
        return max(MIN_MEMORY_BYTES, MEMORY_BYTES_PER_FILE_BYTE * self.file_bytes)

    @property
    def max_decoded_bytes(self) -> int:
        """The maximum total size of the decoded values, as text or in their own types."""
        return max(MIN_DECODED_BYTES, DECODED_BYTES_PER_FILE_BYTE * self.file_bytes)

    def check_expansion(self, row_count: int = 0, decoded_bytes: int = 0) -> None:
        """Raise `InputError` if the file is too small to hold this much real data."""
        max_row_count = max(MIN_ROW_COUNT, ROWS_PER_FILE_BYTE * self.file_bytes)
        if row_count > max_row_count:
            limit = f"{max_row_count:,} rows"
        elif decoded_bytes > self.max_decoded_bytes:
            limit = f"{self.max_decoded_bytes >> 20:,} MB"
        else:
            return
        raise InputError(
            f"Cannot read {self.path}: its {self.file_bytes:,} bytes expand to more than {limit}, "
            "the limit for a file of that size. Remove the repeated values, or export it as CSV."
        )


class WorkerChannel:
    """One end of the socket pair between carrot and a worker."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection

    def close(self) -> None:
        """Close this end, so that `receive_message` raises `EOFError` at the other."""
        self._socket.close()

    def send_message(self, message: object) -> None:
        """Send any `message` that can be pickled. A `SourceBatch` sends its columns as Arrow IPC."""
        stream = pa.BufferOutputStream()
        if isinstance(message, SourceBatch):
            columns = pa.record_batch(message.columns)
            with pa.ipc.new_stream(stream, columns.schema) as writer:
                writer.write_batch(columns)
            message = replace(message, columns={})
        pickled, payload = pickle.dumps(message), stream.getvalue()
        self._socket.sendall(MESSAGE_PREFIX.pack(len(pickled), len(payload)) + pickled)
        if len(payload):
            self._socket.sendall(payload)

    def receive_message(self) -> Any:
        """Wait for the next message.

        Raises:
            EOFError: The other end was closed.
        """
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        while not poller.poll(POLL_INTERVAL_MILLISECONDS):
            raise_if_cancelled()
        pickled_size, payload_size = MESSAGE_PREFIX.unpack(self._read_bytes(MESSAGE_PREFIX.size))
        message = pickle.loads(self._read_bytes(pickled_size))
        if isinstance(message, SourceBatch):
            record_batch = pa.ipc.open_stream(self._read_bytes(payload_size)).read_next_batch()
            columns = dict(zip(record_batch.schema.names, record_batch.columns, strict=True))
            return replace(message, columns=columns)
        return message

    def _read_bytes(self, size: int) -> pa.Buffer:
        buffer = pa.allocate_buffer(size)
        remaining = memoryview(buffer)
        while len(remaining):
            if not (received_bytes := self._socket.recv_into(remaining, 0, socket.MSG_WAITALL)):
                raise EOFError
            remaining = remaining[received_bytes:]
        return buffer


@dataclass(frozen=True)
class ReadRequest:
    """Asks a worker for the header of the file at `limits.path`."""

    working_directory: Path
    limits: ReadLimits
    options: ReadOptions
    required_columns: Sequence[str]


class ReaderProcess:
    """A running worker, which exits when its channel closes."""

    def __init__(self) -> None:
        connection, worker_connection = socket.socketpair()
        self.channel = WorkerChannel(connection)
        with worker_connection:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "carrot.extract.readers.binary.worker"],
                stdin=worker_connection.fileno(),
                # A native library's error output may quote source values.
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=os.environ | WORKER_ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(sys.path)},
                process_group=0,
            )

    def stop(self) -> None:
        """Kill the process, which writes no files, and wait for it."""
        self.process.kill()
        self.process.wait()
        self.channel.close()


class ReaderPool:
    """Keeps idle workers for reuse, because starting one takes longer than reading a small file."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle_timers: dict[ReaderProcess, threading.Timer] = {}

    def acquire_worker(self) -> ReaderProcess:
        """Return an idle worker, or else a new one."""
        while worker := self._pop_idle_worker():
            if worker.process.poll() is None:
                return worker
            worker.stop()
        return ReaderProcess()

    def release_worker(self, worker: ReaderProcess) -> None:
        """Keep `worker` for `IDLE_TIMEOUT_SECONDS`."""
        timer = threading.Timer(IDLE_TIMEOUT_SECONDS, self._stop_if_idle, [worker])
        timer.daemon = True
        with self._lock:
            self._idle_timers[worker] = timer
        timer.start()

    def stop_idle_workers(self) -> None:
        """Stop every worker that is not reading."""
        while worker := self._pop_idle_worker():
            worker.stop()

    def _pop_idle_worker(self) -> ReaderProcess | None:
        with self._lock:
            if not self._idle_timers:
                return None
            worker, timer = self._idle_timers.popitem()
        timer.cancel()
        return worker

    def _stop_if_idle(self, worker: ReaderProcess) -> None:
        with self._lock:
            if self._idle_timers.pop(worker, None):
                worker.stop()


READER_POOL = ReaderPool()
atexit.register(READER_POOL.stop_idle_workers)
