"""The main module of a worker process, which reads binary files one at a time under a memory limit.

For each file it receives a `ReadRequest`, and sends the `Header`. It then receives the indices of the columns to read,
and sends each `SourceBatch` and finally None. If it receives None in place of the indices, it sends no rows. It may
send an exception in place of any message, and then exits.
"""

import os
import resource
import socket
import sys
import traceback
from contextlib import suppress
from pkgutil import resolve_name

from carrot.errors import InputError
from carrot.extract.readers.batch import TableReader
from carrot.extract.readers.binary.isolation import ReadRequest, WorkerChannel
from carrot.extract.readers.formats import get_binary_format, make_corrupt_file_error


def serve_requests(channel: WorkerChannel) -> None:
    """Read files until carrot closes `channel`, or until one fails."""
    # A core dump would hold source values.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    while True:
        request: ReadRequest = channel.receive_message()
        try:
            _serve_request(channel, request)
        # A Rust panic does not derive from `Exception`.
        except BaseException as error:
            channel.send_message(_translate_error(error, request))
            return


def _serve_request(channel: WorkerChannel, request: ReadRequest) -> None:
    os.chdir(request.working_directory)
    # Other systems do not count mapped memory towards this limit.
    if sys.platform == "linux":
        _, hard_limit = resource.getrlimit(resource.RLIMIT_DATA)
        soft_limit = request.limits.max_memory_bytes
        if hard_limit != resource.RLIM_INFINITY:
            soft_limit = min(soft_limit, hard_limit)
        resource.setrlimit(resource.RLIMIT_DATA, (soft_limit, hard_limit))
    path = request.limits.path
    # Only the libraries of this file's format are imported.
    reader_class = resolve_name(f"carrot.extract.readers.binary.{get_binary_format(path).reader}")
    reader: TableReader = reader_class(path, request.options, request.limits)
    channel.send_message(reader.read_header(request.required_columns))
    if (column_indices := channel.receive_message()) is None:
        return
    row_count = decoded_bytes = 0
    for batch in reader.read_batches(column_indices):
        row_count += len(batch.row_numbers)
        decoded_bytes += sum(values.nbytes for values in batch.columns.values())
        request.limits.check_expansion(row_count, decoded_bytes)
        channel.send_message(batch)
    channel.send_message(None)


def _translate_error(error: BaseException, request: ReadRequest) -> Exception:
    """Return an exception that can be pickled, and whose message quotes no source value."""
    if isinstance(error, InputError):
        return error
    if isinstance(error, OSError) and error.errno:
        return OSError(error.errno, os.strerror(error.errno))
    limits = request.limits
    if isinstance(error, MemoryError):
        translated = InputError(
            f"Cannot read {limits.path}: it needs more than {limits.max_memory_bytes >> 20:,} MB of memory, "
            "the limit for a file of its size. Remove any very long values, or export it as CSV."
        )
    else:
        translated = make_corrupt_file_error(limits.path)
    translated.details = "".join(traceback.format_exception(error))
    return translated


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):
        serve_requests(WorkerChannel(socket.socket(fileno=sys.stdin.fileno())))
