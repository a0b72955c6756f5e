"""The code that runs on a cluster's workers. They import this module by name, so it cannot be renamed."""

import pickle
from collections.abc import Callable
from functools import lru_cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from carrot.errors import CarrotError, format_error, format_os_error

# The libraries whose version can change what a worker writes.
VERSION_CHECKED_LIBRARIES = ("polars", "pyarrow", "numpy")

# Why the worker is incompatible, or else "" and the result of `run_work_item`. It has built-in types only, because a
# worker may not have carrot.
type WorkerReply = tuple[str, bytes]


@lru_cache
def get_installed_versions(carrot_version: str) -> str:
    """Return the versions that must be equal on the client and on every worker."""
    return ", ".join([f"carrot {carrot_version}", *(f"{name} {version(name)}" for name in VERSION_CHECKED_LIBRARIES)])


def create_remote_task(
    client_versions: str, file_sizes: dict[str, int], payload_path: str
) -> Callable[[bytes | None], WorkerReply]:
    """Return a function that checks a worker's versions and files, and then runs one pickled item on it.

    Dask serializes a nested function by value, so even a worker without carrot can report that it is incompatible.
    """

    def run_on_worker(item: bytes | None) -> WorkerReply:
        import os
        from importlib import import_module
        from socket import gethostname

        try:
            module = import_module("carrot.engine.cluster_worker")
            versions = module.get_installed_versions(import_module("carrot").__version__)
        except ImportError, AttributeError:
            versions = "no carrot, or an older one"
        if versions != client_versions:
            return f"on {gethostname()} has {versions}, and this run has {client_versions}. Install the same.", b""
        for path, size in file_sizes.items():
            if not os.access(path, os.R_OK) or Path(path).stat().st_size != size:
                hint = "Mount the inputs and the state directory at the same paths there, and run it as this user."
                return f"on {gethostname()} cannot see {path}. {hint}", b""
        return "", module.run_work_item(payload_path, item)

    return run_on_worker


def run_work_item(payload_path: str, item: bytes | None) -> bytes:
    """Apply the function at `payload_path` to `item`, and return the pickle of `(has_failed, result or error)`.

    An error is returned, and not raised, because Dask would log it and it may quote data.
    """
    try:
        return pickle.dumps((False, _load_function(payload_path)(pickle.loads(item)) if item else None))
    except CarrotError as error:
        failure = error
    except OSError as error:
        failure = CarrotError(f"on a worker, {format_os_error(error)}. Fix that, and run again.")
    except Exception as error:
        failure = CarrotError(f"on a worker, {format_error(error)} Omit the cluster for that run.")
    return pickle.dumps((True, failure))


@lru_cache(2)
def _load_function(payload_path: str) -> Any:
    return pickle.loads(Path(payload_path).read_bytes())
