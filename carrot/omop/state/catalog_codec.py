"""Converts an `OutputCatalog` to and from JSON, and migrates the formats that earlier releases wrote."""

import json
import re
from functools import cache
from pathlib import Path

from pydantic import TypeAdapter

from carrot.errors import CarrotError
from carrot.omop.state.catalog import FORMAT_VERSION, CachedArtifact, Dump, OutputCatalog

# The version is read before parsing, since a newer format may not fit the model.
FORMAT_PATTERN = re.compile(rb'{"format":([0-9]{1,9}),')
# The first fields of `OutputCatalog`.
HEADER_FIELDS = {"format", "generation_id", "revision"}


def parse_catalog(content: bytes, path: Path) -> OutputCatalog:
    """Parse `content`, which was read from `path`, and migrate it to `FORMAT_VERSION`.

    Raises:
        CarrotError: The content is damaged, or has a newer format.
    """
    match = FORMAT_PATTERN.match(content)
    if match and int(match[1]) > FORMAT_VERSION:
        raise CarrotError(f"A newer carrot wrote {path}. Upgrade carrot to use it.")
    try:
        if match and int(match[1]) < 3:
            # Apart from their aggregates, formats 1 and 2 only lack fields that have defaults.
            content = json.dumps(json.loads(content) | {"folds": {}}).encode()
        catalog = _get_adapter().validate_json(content)
    except ValueError:
        raise CarrotError(f"{path} is damaged. Move it elsewhere, and carrot will recover from the output.") from None
    if catalog.format < 3:
        _migrate_to_format_3(catalog)
    # Format 4 only adds fields that have defaults.
    catalog.format = FORMAT_VERSION
    return catalog


def serialize_next_revision(catalog: OutputCatalog, stored_content: bytes) -> bytes | None:
    """Increment `catalog.revision` and return the JSON, or return None if `catalog` equals `stored_content`."""
    # The body can have several megabytes, so only the header is serialized for both revisions.
    body = _get_adapter().dump_json(catalog, by_alias=True, exclude=HEADER_FIELDS)

    def add_header() -> bytes:
        header = _get_adapter().dump_json(catalog, by_alias=True, include=HEADER_FIELDS)
        return header.removesuffix(b"}") + b"," + body.removeprefix(b"{")

    if add_header() == stored_content:
        return None
    catalog.revision += 1
    return add_header()


def _migrate_to_format_3(catalog: OutputCatalog) -> None:
    """Drop the results that format 3 computes differently, so that the next build resolves again. All ids stay."""
    for intervals in catalog.interval_tables.values():
        intervals.spec_digest = ""
    for _, source in catalog.iter_sources():
        source.counts = None
        for state in source.part_states.values():
            state.exclusion_codes = CachedArtifact(state.exclusion_codes.file)
    # Formats 1 and 2 list a dump again for each symbolic link to it. The first entry has the records.
    first_entries: dict[object, Dump] = {}
    for dump in sorted(catalog.dumps, key=lambda dump: dump.number):
        files = tuple((source.digest, source.plan_digest, *source.deleted_tables) for source in dump.sources.values())
        first_entries.setdefault((dump.path, dump.rules_name, files), dump)
        dump.mark_if_missing()
    numbers = {dump.number for dump in first_entries.values()}
    catalog.dumps = [dump for dump in catalog.dumps if dump.number in numbers]


@cache
def _get_adapter() -> TypeAdapter[OutputCatalog]:
    return TypeAdapter(OutputCatalog)
