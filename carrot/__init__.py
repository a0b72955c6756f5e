"""carrot keeps derived data up to date with its inputs.

This module exports the API for custom tasks. docs/architecture.md describes the subpackages.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from carrot.engine.context import Context, Outcome
    from carrot.engine.plugins import task
    from carrot.engine.task import Task
    from carrot.errors import CarrotError, TransientError

__all__ = ["CarrotError", "Context", "Outcome", "Task", "TransientError", "task"]
__version__ = "0.6.0"
MODULE_BY_EXPORT = {
    "CarrotError": "errors",
    "Context": "engine.context",
    "Outcome": "engine.context",
    "Task": "engine.task",
    "TransientError": "errors",
    "task": "engine.plugins",
}


def __getattr__(name: str) -> Any:
    """Import each exported name at its first use, so that `--help` stays fast."""
    if name not in __all__:
        raise AttributeError(f"module 'carrot' has no attribute '{name}'")
    return getattr(import_module(f"carrot.{MODULE_BY_EXPORT[name]}"), name)
