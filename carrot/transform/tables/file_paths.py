"""The paths of the files that tables are loaded from and exported to."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator

from carrot.config.base import parse_user_path
from carrot.engine.globs import expand_glob
from carrot.errors import CarrotError

JSON_EXTENSIONS = (".json", ".jsonl", ".ndjson")


def _parse_local_path(value: Any) -> Path:
    if isinstance(value, str) and "://" in (value := value.removeprefix("file://")):
        hint = "Use `url_file_download` or `shell_command` to move it"
        raise ValueError(f"must be a local file, since {value.partition(':')[0]}:// is not supported. {hint}")
    return parse_user_path(value)


# A task parameter that is a path or a file:// URI.
LocalFile = Annotated[Path, BeforeValidator(_parse_local_path)]


def get_format_extension(path: Path) -> str:
    """Return the extension of `path` in lower case, ignoring a final `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def find_input_files(pattern: Path) -> list[Path]:
    """Return the files and Parquet directories that `source_file_uri` matches, or raise `CarrotError`."""
    paths = expand_glob(pattern)
    if paths and all(path.is_file() or any(path.rglob("*.parquet")) for path in paths):
        return paths
    if pattern.is_dir():
        raise CarrotError(f"{pattern} is a directory with no Parquet parts. Correct `source_file_uri`.")
    raise CarrotError(f"{pattern} {'does not exist' if paths else 'matches no file'}. Correct `source_file_uri`.")
