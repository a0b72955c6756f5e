"""Formats messages about source files that were mapped and no longer exist, and about their records."""

from collections.abc import Iterator
from typing import NamedTuple

from carrot.config.omop import OutputOptions
from carrot.errors import format_names
from carrot.omop.dumps.snapshots import find_missing_sources
from carrot.omop.state.catalog import OutputCatalog


class _MissingFile(NamedTuple):
    path: str
    record_count: int
    unpublished_count: int
    is_on_old_rules: bool


def list_missing_file_notes(catalog: OutputCatalog, options: OutputOptions) -> Iterator[str]:
    """Yield a line of `status` output for each missing file."""
    for file in _find_missing_files(catalog, options):
        if file.unpublished_count:
            suffix = ". The rest stay on old rules" if file.unpublished_count < file.record_count else ""
            yield (
                f"{file.path} is gone, and {file.unpublished_count:,} of its {file.record_count:,} records are not "
                f"published, because {_format_unpublished_reason(options)}{suffix}"
            )
        elif file.is_on_old_rules:
            yield f"{file.path} is gone, and its records stay on old rules"
        else:
            yield f"{file.path} is gone, and its records are kept"


def list_missing_file_warnings(catalog: OutputCatalog, options: OutputOptions) -> Iterator[str]:
    """Yield one warning for the missing files whose records are all published, and one for the others."""
    files = list(_find_missing_files(catalog, options))
    if intact_paths := [file.path for file in files if not file.unpublished_count]:
        yield (
            f"Source files that are gone or no longer in the config: {len(intact_paths):,}. "
            f"Their records are kept: {format_names(intact_paths)}."
        )
    if reduced_files := [file for file in files if file.unpublished_count]:
        yield (
            f"Source files that are gone and have lost records: {len(reduced_files):,}. "
            f"{sum(file.unpublished_count for file in reduced_files):,} of their "
            f"{sum(file.record_count for file in reduced_files):,} records are not published, because "
            f"{_format_unpublished_reason(options)}: {format_names([file.path for file in reduced_files])}."
        )


def _format_unpublished_reason(options: OutputOptions) -> str:
    return "their rules were removed" if options.write_mode == "a" else f"`write_mode` is {options.write_mode}"


def _find_missing_files(catalog: OutputCatalog, options: OutputOptions) -> Iterator[_MissingFile]:
    for dump, source in find_missing_sources(catalog, options):
        parts = source.mapping_result.parts
        record_count = sum(part.record_count for part in parts)
        removed_count = sum(min(source.removed_record_counts.get(part.table, 0), part.record_count) for part in parts)
        unpublished_count = removed_count if options.write_mode == "a" else record_count
        path = f"{'an input of ' if source.query_inputs else ''}{dump.path}/{source.file}"
        yield _MissingFile(path, record_count, unpublished_count, source.is_on_old_rules)
