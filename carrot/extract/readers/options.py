"""The options that control how a file is read. It does not import pydantic, so that `pseudonymise` starts fast."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    from carrot.config.reader_options import ReaderOptions

NO_QUOTE_CHAR = "none"
# The keys of `ReaderOptions` that control how a file is split into rows and columns. The others are for `parsers/`.
FILE_KEYS = (
    "encoding",
    "separator",
    "quote_char",
    "escape_char",
    "sheet",
    "header_row",
    "column_names",
    "skip_footer_rows",
)


@dataclass(frozen=True)
class ReadOptions:
    """How to read one file. The fields in `FILE_KEYS` mean what they mean in `ReaderOptions`."""

    encoding: str = "utf-8"
    separator: str | None = None
    quote_char: str | None = None
    escape_char: str | None = None
    sheet: str | None = None
    header_row: int | None = None
    column_names: Sequence[str] = ()
    skip_footer_rows: int = 0

    # With these separators, a quote is ordinary text by default, unless the file starts with a quote.
    unquoted_separators: str = ""
    # Whether a columnar file's numbers and dates keep their Arrow types and nulls, and are not formatted as text.
    keeps_types: bool = False
    # Whether a workbook's values to the right of its header get the names `column<N>`.
    generates_names: bool = True
    # For uncompressed text: read only the rows in this byte range, numbered as if they followed the header.
    byte_range: tuple[int, int] | None = None
    # For error messages: the file's name under `sources`, if it is in a dump.
    source_name: str | None = None
    # For error messages: whether the user sets these options as command-line flags.
    uses_flags: bool = False

    @classmethod
    def from_config(cls, config: ReaderOptions, **overrides: Any) -> Self:
        """Return the `FILE_KEYS` of `config`, with the fields in `overrides` replaced."""
        values = {key: getattr(config, key) for key in FILE_KEYS}
        return cls(**_drop_unset(values) | overrides)

    @classmethod
    def from_flags(cls, flags: dict[str, Any]) -> Self:
        """Return the options set by `flags`, the values of a command's reader flags."""
        return cls(**_drop_unset(flags), uses_flags=True)

    def format_setting(self, key: str, value: str | None = None) -> str:
        """Return the setting of `key` to `value` as the user writes it, for an error message."""
        if self.uses_flags:
            flag = f"--{key.replace('_', '-')}"
            return f"`{flag} {value}`" if value else f"`{flag}`"
        setting = f"`{key}: {value}`" if value else f"`{key}`"
        if self.source_name:
            return f"{setting} (under `sources.{self.source_name}.reader`)"
        return setting


def _drop_unset(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}
