"""Discovers the dumps of an input, and the files that hold each source table."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import ConfigDict, Field

from carrot.config.base import ConfigModel
from carrot.config.omop import MappingOptions
from carrot.engine.context import Context
from carrot.engine.ledger import Ledger
from carrot.engine.stored_models import stored_as
from carrot.errors import InputError, format_os_error
from carrot.extract.discovery import find_source_name, list_dump_names, list_files, normalize_table_name
from carrot.extract.hooks.state import HookDumpRecord, load_dump_record
from carrot.extract.hooks.task import FAILED_DIRECTORIES_KEY, WAITING_DIRECTORIES_KEY
from carrot.extract.readers.formats import ARCHIVE_EXTENSION, is_zip
from carrot.files import compute_digest, get_stat_signature, natural_sort_key, parse_file_size
from carrot.omop.dumps.file_selection import FileSelection, FileSelector
from carrot.omop.mapping.compiled_rules import CompiledRules

if TYPE_CHECKING:
    from carrot.extract.archives import ZipMember
    from carrot.extract.readers.table import OpenTable

# The number of subdirectory levels that are searched for unread tables.
MAX_SEARCH_DEPTH = 3


class OmopInput(ConfigModel):
    """One input path of an output, with its rules and options. Its stored keys are part of the task's fingerprint."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    path: Annotated[Path, stored_as("path")]
    rules: Annotated[Path | None, stored_as("rules")]
    options: Annotated[MappingOptions, stored_as("options")]
    # Whether the subdirectories of `path` are dumps.
    contains_dumps: Annotated[bool, stored_as("holds_dumps")] = False
    # If not empty, these files replace the directory listing of `path`.
    only_files: Annotated[tuple[str, ...], stored_as("only_files")] = ()
    # Whether an extract hook writes `path`.
    is_extracted: Annotated[bool, stored_as("is_extracted")] = False
    # Its location in the config, for messages. It is excluded so that moving the item causes no rebuild.
    location: str = Field("", exclude=True)


@dataclass
class DiscoveredDump:
    """A dump's directory or zip as it is on disk now. Each `file` is a path relative to it."""

    path: Path
    input: OmopInput
    rules: CompiledRules
    exists: bool = True
    listing: list[str] = field(default_factory=list)
    selection: FileSelection = field(default_factory=FileSelection)
    # The keys of the tables that have `files` patterns.
    patterned_tables: frozenset[str] = frozenset()
    is_archive: bool = False
    members: dict[str, ZipMember] = field(default_factory=dict)
    # A zip of the same name beside this directory.
    sibling_archive: DiscoveredDump | None = None
    # Whether it is the parent directory of other dumps.
    contains_dumps: bool = False
    errors: list[str] = field(default_factory=list)
    # If true, the dump is deferred to a later run.
    is_being_written: bool = False
    quarantine_message: str = ""

    @cached_property
    def query_inputs(self) -> dict[str, list[str]]:
        """For each query that has all of its tables, by source key: the keys in `selection` of the files it reads."""
        keys_by_table = _group_by_table(self.selection.table_keys) if self.rules.summary.queries else {}
        return {
            query_key: [key for table_key in query.dump_tables for key in keys_by_table[table_key]]
            for query_key, query in self.rules.summary.queries.items()
            if query.dump_tables.keys() <= keys_by_table.keys()
        }

    @cached_property
    def table_keys(self) -> dict[str, str]:
        """The table key of each source that the rules read, by source key. A source is a file or a query."""
        is_mapped = self.rules.summary.is_mapped_directly
        file_tables = {key: table_key for key, table_key in self.selection.table_keys.items() if is_mapped(table_key)}
        return file_tables | {key: key for key in self.query_inputs}

    @cached_property
    def files(self) -> dict[str, str]:
        """The file of each source, or the name of its query, by source key."""
        return {
            key: self.get_table_name(key) if key in self.query_inputs else self.selection.files[key]
            for key in self.table_keys
        }

    @cached_property
    def paths(self) -> dict[str, Path]:
        """The paths that messages show, by source key."""
        return {
            key: self.path / file if key in self.query_inputs else self.file_paths[key]
            for key, file in self.files.items()
        }

    @cached_property
    def file_paths(self) -> dict[str, Path]:
        """The path of each file that the rules or a query read, by its key in `selection`."""
        return {key: self.get_path(file) for key, file in self.selection.files.items()}

    def skip_query(self, source_key: str) -> None:
        """Treat the query `source_key` as a missing source."""
        for sources in (self.paths, self.files, self.table_keys, self.query_inputs):
            del sources[source_key]

    @cached_property
    def hook_record(self) -> HookDumpRecord | None:
        """An extract hook's record of the raw dump from which it wrote this directory."""
        return load_dump_record(self.path) if self.input.is_extracted else None

    @cached_property
    def read_paths(self) -> list[Path]:
        """The files on disk that hold the source files."""
        if self.is_archive:
            return [self.path]
        return [*self.file_paths.values(), *(self.sibling_archive.read_paths if self.sibling_archive else ())]

    @cached_property
    def unread_paths(self) -> list[Path]:
        """The files on disk that are not read, but can make `record_dump_errors` fail the dump."""
        files = [suspect.file for suspect in self.selection.suspects]
        if not self.selection.files and not self.contains_dumps:
            files += self.selection.unread_files
        return [] if self.is_archive else [self.path / file for file in dict.fromkeys(files)]

    @property
    def is_usable(self) -> bool:
        """Whether this run may map and publish its new content."""
        return not (self.errors or self.is_being_written or self.quarantine_message)

    def group_source_keys(self) -> dict[str, list[str]]:
        """Return the source keys by table key, in the order in which they are read."""
        return _group_by_table(self.table_keys)

    def get_table_name(self, table_key: str) -> str:
        """Return the name of a source table, as the rules spell it, or else as a query does."""
        summary = self.rules.summary
        name, _ = summary.sources.get(table_key) or (summary.file_tables[table_key], "")
        return name

    def get_plan_digest(self, source_key: str) -> str:
        """Return the digest of the plan that maps the file `source_key`."""
        _, plan_digest = self.rules.summary.sources[self.table_keys[source_key]]
        return plan_digest

    def get_path(self, file: str) -> Path:
        """Return the path of `file`. That of a zip's member does not exist on disk."""
        return self.path / (self.members[file].name if self.is_archive else file)

    def get_stat_signature(self, file: str) -> str:
        """Return a string that starts with the size of `file`, and changes when it is written."""
        if self.is_archive:
            return self.members[file].get_stat_signature()
        return get_stat_signature(f"{self.path}/{file}")

    def get_source_signature(self, source_key: str) -> str:
        """Return the stat signature of a source's file. That of a query combines those of its files."""
        if source_key not in self.query_inputs:
            return self.get_stat_signature(self.files[source_key])
        files = self.selection.files
        return combine_stat_signatures([self.get_stat_signature(files[key]) for key in self.query_inputs[source_key]])

    def get_digest(self, file: str, ledger: Ledger, stat_signature: str = "") -> str:
        """Return the content digest of `file`. That of a Parquet file covers its `name=value` directories too."""
        if self.is_archive:
            digest = self.members[file].get_digest(ledger)
        else:
            digest = ledger.get_file_digest(self.path / file, stat_signature)
        partitions = [name for name in file.split("/")[:-1] if "=" in name]
        is_partitioned = partitions and file.lower().endswith(".parquet")
        return compute_digest(digest, *partitions) if is_partitioned else digest

    def materialize_file(self, file: str, ledger: Ledger) -> AbstractContextManager[Path]:
        """Return a context manager that yields a path on disk for `file`, unpacking it if necessary."""
        return self.members[file].unpack_temporarily(ledger) if self.is_archive else nullcontext(self.path / file)

    @contextmanager
    def materialize_inputs(self, query_key: str, ledger: Ledger) -> Iterator[dict[str, list[Path]]]:
        """Yield paths on disk for the files of the query `query_key`, by table key."""
        paths: dict[str, list[Path]] = {}
        with ExitStack() as stack:
            for key in self.query_inputs[query_key]:
                path = stack.enter_context(self.materialize_file(self.selection.files[key], ledger))
                paths.setdefault(self.selection.table_keys[key], []).append(path)
            yield paths

    @contextmanager
    def open_table(self, file: str, table_key: str, ledger: Ledger, **overrides: Any) -> Iterator[OpenTable]:
        """Open `file` with the columns and reader options of `table_key`. `overrides` are fields of `ReadOptions`."""
        from carrot.extract.readers.options import ReadOptions
        from carrot.extract.readers.table import open_table

        name, options = self.get_table_name(table_key), self.input.options
        config = options.get_reader_options(find_source_name(name, options.sources.readers))
        read_options = ReadOptions.from_config(config, source_name=name, **overrides)
        summary = self.rules.summary
        columns = summary.columns[table_key] if summary.is_mapped_directly(table_key) else []
        with self.materialize_file(file, ledger) as path, open_table(path, columns, read_options) as table:
            yield table

    def has_rows(self, file: str, table_key: str, ledger: Ledger) -> bool:
        """Return whether `file` has a row under its header."""
        with self.open_table(file, table_key, ledger) as table:
            return any(batch.input_row_count for batch in table.batches)


def combine_stat_signatures(signatures: list[str]) -> str:
    """Return one stat signature for several files. It starts with their total size."""
    return f"{sum(map(parse_file_size, signatures))}:{compute_digest(signatures)}"


def _group_by_table(table_keys: dict[str, str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for key, table_key in table_keys.items():
        groups.setdefault(table_key, []).append(key)
    return groups


def discover_dumps(input_: OmopInput, rules: CompiledRules, context: Context) -> Iterator[DiscoveredDump]:
    """Yield the dumps of `input_`. One that is missing or unreadable is yielded too, with `exists` or `errors` set."""
    failed_directories = _collect_upstream_directories(context, FAILED_DIRECTORIES_KEY)
    waiting_directories = _collect_upstream_directories(context, WAITING_DIRECTORIES_KEY)
    for dump in _DumpFinder(input_, rules, context).discover_dumps():
        if input_.is_extracted:
            directory = dump.path.parent if dump.is_archive else dump.path
            dump.is_being_written = str(directory) in waiting_directories
            if str(directory) in failed_directories:
                dump.errors.append(f"The extract for {directory} failed.")
        yield dump


def format_missing_input(input_: OmopInput) -> str:
    """Return the error message for an input whose path does not exist."""
    return (
        f"{input_.location}: the input {input_.path} does not exist. Correct it; relative paths "
        f"start from {Path.cwd()}."
    )


def _collect_upstream_directories(context: Context, metadata_key: str) -> set[str]:
    return {path for outcome in context.upstream_outcomes.values() for path in outcome.metadata.get(metadata_key, ())}


class _DumpFinder:
    """Lists the directories and zips of one input, and selects the source files of each."""

    def __init__(self, input_: OmopInput, rules: CompiledRules, context: Context) -> None:
        self._input, self._rules, self._managed_paths = input_, rules, context.managed_paths
        self._table_names = rules.summary.file_tables
        self._selector = FileSelector(self._table_names, rules.summary.unselected_sources, input_.options)
        self._patterned_tables = frozenset(self._selector.patterns)

    def discover_dumps(self) -> Iterator[DiscoveredDump]:
        """Yield the input itself if it is a dump, and then the dumps in it in natural order."""
        parent = self._discover_dump(self._input.path, is_parent=self._input.contains_dumps)
        can_have_children = self._input.contains_dumps or self._input.only_files
        if not can_have_children or parent.is_archive or parent.errors or not parent.exists:
            yield parent
            return
        children = self._extract_child_dumps(parent)
        parent.contains_dumps = bool(children)
        if parent.selection.files or parent.unread_paths or not (children or self._input.contains_dumps):
            yield parent
        yield from children

    def _extract_child_dumps(self, parent: DiscoveredDump) -> list[DiscoveredDump]:
        """Return the dumps in `parent`, and remove their files from its listing."""
        archives = [
            file
            for file in parent.selection.unread_files
            if "/" not in file and ARCHIVE_EXTENSION.search(file)
            if normalize_table_name(ARCHIVE_EXTENSION.sub("", file)) not in self._table_names
        ]
        table_directories = {file.partition("/")[0] for file in parent.selection.files.values()}
        subdirectories = list_dump_names(parent.path, self._managed_paths) if self._input.contains_dumps else []
        directories = [
            name
            for name in subdirectories
            if name not in table_directories and not self._selector.is_ignored(parent.path.name, name)
        ]
        child_names = {*archives, *directories}
        self._set_listing(parent, [file for file in parent.listing if file.partition("/")[0] not in child_names])
        children = {name: self._discover_dump(parent.path / name) for name in directories}
        for name in archives:
            archive = self._discover_dump(parent.path / name)
            sibling = children.get(archive.path.stem) if is_zip(name) else None
            if sibling and sibling.selection.files:
                sibling.sibling_archive = archive
                sibling.errors += archive.errors
                continue
            if sibling and not sibling.unread_paths and not sibling.errors:
                # The directory is empty, and must not be matched with the zip's records.
                del children[archive.path.stem]
            children[name] = archive
        sorted_names = sorted(children, key=lambda name: natural_sort_key(ARCHIVE_EXTENSION.sub("", name)))
        return [children[name] for name in sorted_names]

    def _discover_dump(self, path: Path, is_parent: bool = False) -> DiscoveredDump:
        dump = DiscoveredDump(path, self._input, self._rules, patterned_tables=self._patterned_tables)
        try:
            self._set_listing(dump, self._list_files(path, is_parent))
        except FileNotFoundError:
            dump.exists = False
        except NotADirectoryError:
            self._load_archive_listing(dump)
        except OSError as error:
            dump.errors.append(f"Cannot list {format_os_error(error)}. Check its permissions.")
        return dump

    def _list_files(self, path: Path, is_parent: bool) -> list[str]:
        if self._input.only_files and path == self._input.path:
            return list(self._input.only_files)

        def get_max_depth(subdirectory: str) -> int | None:
            """Return the number of levels of `subdirectory` to list, or None for all."""
            can_hold_table_files = self._selector.can_hold_table_files(subdirectory)
            if not can_hold_table_files and self._selector.is_ignored(path.name, subdirectory):
                return 0
            if is_parent:
                # The other subdirectories of a parent are dumps.
                return None if self._selector.is_table_directory_name(subdirectory) else 0
            return None if can_hold_table_files else MAX_SEARCH_DEPTH

        files = list_files(path, get_max_depth, self._managed_paths)
        if not is_parent:
            return files
        # A subdirectory that holds a source file is a dump, even if it is named after a table.
        pairs = (file.split("/") for file in files if file.count("/") == 1)
        dump_names = {directory for directory, name in pairs if normalize_table_name(name) in self._table_names}
        return [file for file in files if file.partition("/")[0] not in dump_names]

    def _set_listing(self, dump: DiscoveredDump, listing: list[str]) -> None:
        dump.listing, dump.selection = listing, self._selector.select_files(dump.path.name, listing)

    def _load_archive_listing(self, dump: DiscoveredDump) -> None:
        """List the members of `dump`, whose path is a file. Add an error unless it is a readable zip."""
        dump.is_archive = bool(ARCHIVE_EXTENSION.search(dump.path.name))
        if not dump.is_archive:
            dump.errors.append(f"{dump.path} is a file. Set `input` to the directory that contains it.")
            return
        if not is_zip(dump.path.name):
            dump.errors.append(
                f"{dump.path} is an archive in an unsupported format: only a zip is read as a dump. "
                "Unpack it, and remove it or add it to `ignore_files`."
            )
            return
        from carrot.extract.archives import list_members

        try:
            dump.members = list_members(dump.path)
        except InputError as error:
            dump.errors.append(str(error))
            return
        while True:
            self._set_listing(dump, sorted(dump.members))
            roots = {name.partition("/")[0] for name in dump.members}
            if dump.selection.files or len(roots) != 1 or not roots.isdisjoint(dump.members):
                return
            # All members of a zipped directory start with that directory's name, so strip it.
            dump.members = {name.partition("/")[2]: member for name, member in dump.members.items()}
