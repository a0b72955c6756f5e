"""The errors that users see, and helpers that format them. A message says what failed, where, and what to do."""

import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path

MAX_LISTED_ERRORS = 50
MAX_LISTED_NAMES = 80
# Starts the message of an unexpected exception. The test suite fails any command that prints it.
INTERNAL_ERROR_PREFIX = "carrot failed with an internal error"


class CarrotError(Exception):
    """Work failed for a reason that the user can fix."""

    exit_status = 1
    # The output of a library or a program. It may quote data, so it is written only to a private log.
    details = ""


class TransientError(CarrotError):
    """A retry may succeed with no change to the inputs, as after a broken connection."""


class RetriesExhaustedError(TransientError):
    """A transient error persisted through all its retries, so an outer caller need not retry it at once."""

    @staticmethod
    def from_error(error: TransientError) -> RetriesExhaustedError:
        """Return an error with the message and the `details` of `error`."""
        exhausted_error = RetriesExhaustedError(str(error))
        exhausted_error.details = error.details
        return exhausted_error


class ConfigError(CarrotError):
    """The config, the rules or the command line is invalid, and nothing was changed."""

    exit_status = 2

    def __init__(self, *messages: str) -> None:
        self.messages = list(dict.fromkeys(messages))
        lines = self.messages[:MAX_LISTED_ERRORS]
        if len(self.messages) > len(lines):
            lines.append(f"... and {len(self.messages) - len(lines):,} more problems.")
        super().__init__("\n".join(lines))


class InputError(CarrotError):
    """A source file cannot be read without guessing."""


def find_closest_name(name: str, valid_names: Iterable[str]) -> str | None:
    """Return the valid name most similar to `name`, ignoring case, or None if none is similar."""
    name_by_lowercase = {valid_name.casefold(): valid_name for valid_name in valid_names}
    matches = get_close_matches(name.casefold(), name_by_lowercase, n=1)
    return name_by_lowercase[matches[0]] if matches else None


def suggest_name(name: str, valid_names: Iterable[str]) -> str:
    """Return a sentence that suggests the valid name closest to `name`, or else lists the valid names."""
    names = list(valid_names)
    if closest_name := find_closest_name(name, names):
        return f"Did you mean '{closest_name}'?"
    ellipsis = ", ..." if len(names) > MAX_LISTED_NAMES else ""
    return f"Use one of: {', '.join(names[:MAX_LISTED_NAMES])}{ellipsis}." if names else "There are none."


def format_names(names: Sequence[str], max_count: int = 5) -> str:
    """Join the first `max_count` of `names` with commas, and say if there are more."""
    return ", ".join(names[:max_count]) + (" and more" if len(names) > max_count else "")


def format_os_error(error: OSError) -> str:
    """Return the path and the cause of `error`, without its errno."""
    prefix = f"{error.filename}: " if error.filename else ""
    return f"{prefix}{error.strerror or error}"


def format_error(error: BaseException) -> str:
    """Return a message for any exception that is safe to show and to log."""
    if isinstance(error, CarrotError):
        return str(error)
    if isinstance(error, OSError):
        return f"{format_os_error(error)}. Fix that and run again."
    # A library's message could quote a source value.
    return f"{INTERNAL_ERROR_PREFIX} ({type(error).__name__}). Run again with --debug to see where."


def wrap_user_code_error(error: BaseException, code_path: Path | None) -> CarrotError:
    """Return a `CarrotError` that locates `error` in the user's code, a file or directory at `code_path`.

    A library's message may quote data. So the message of `error` is included only if the user's code raised it, or
    if it is about the code itself. The traceback goes in `details`.
    """
    frames = traceback.extract_tb(error.__traceback__)
    user_frames = [frame for frame in frames if code_path and Path(frame.filename).is_relative_to(code_path)]
    message, is_safe = type(error).__name__, isinstance(error, NameError | ImportError | AttributeError | SyntaxError)
    if user_frames:
        frame = user_frames[-1]
        message += f" at {frame.filename}:{frame.lineno}"
        is_safe |= frame == frames[-1] and (frame.line or "").startswith(("raise", "assert"))
    if is_safe and str(error):
        message += f": {str(error).rstrip('.')}"
    wrapped_error = CarrotError(f"{message}.")
    wrapped_error.details = "".join(traceback.format_exception(error))
    return wrapped_error


@contextmanager
def collect_errors(messages: list[str]) -> Iterator[None]:
    """Catch a `ConfigError` and append its messages to `messages`, so that many can be reported together."""
    try:
        yield
    except ConfigError as error:
        messages += error.messages


def raise_config_errors(messages: Sequence[str]) -> None:
    """Raise one `ConfigError` with all `messages`, if there are any."""
    if messages:
        raise ConfigError(*messages)


@contextmanager
def prefix_location(location: str) -> Iterator[None]:
    """Put `location` before each message of a `ConfigError` that the block raises."""
    try:
        yield
    except ConfigError as error:
        raise ConfigError(*(f"{location}: {message}" for message in error.messages)) from None
