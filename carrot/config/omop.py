"""The models for an item of `transform.data`: one input, its rules and its OMOP output.

`OmopItemConfig` has the keys of both `MappingOptions`, which apply to one input, and `OutputOptions`, which apply to
all inputs of an output. `omop_parser` builds it from YAML.
"""

import re
from datetime import date
from operator import not_
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from carrot.config.base import ConfigModel, StringList, UserPath, parse_user_path
from carrot.config.connections import DatabaseInput, DatabaseVocabulary, OutputConfig
from carrot.config.reader_defaults import CHARACTER_BY_NAME, NA_VALUES
from carrot.config.reader_options import ReaderOptions

MAX_CDM_ID = 2**31 - 1
EHR_TYPE_CONCEPT_ID = 32817


def _parse_percentage(value: Any) -> str:
    """Require the `%` sign on every value except 0, since a bare `1` could mean 1% or 100%."""
    text = str(value).replace(" ", "")
    if not re.fullmatch(r"0|[0-9]{1,3}(\.[0-9]+)?%", text) or float(text.rstrip("%")) > 100:
        raise ValueError("must be a percentage from 0% to 100%")
    return text


def _parse_optional_limit(value: Any) -> Any:
    """Return None for a value that means "no limit": 0, a negative integer, `auto`, `all` or `none`."""
    text = str(value).lower()
    is_negative = text.startswith("-") and text[1:].isdigit()
    return None if is_negative or text in ("auto", "all", "none", "0") else value


Percentage = Annotated[str, BeforeValidator(_parse_percentage)]
OptionalLimit = Annotated[PositiveInt | None, BeforeValidator(_parse_optional_limit)]


def exceeds_percentage(count: int, total: int, percentage: str) -> bool:
    """Return whether `count` is more than `percentage` of `total`."""
    return count * 100 > float(percentage.rstrip("%")) * total


class Expectations(ConfigModel):
    """The `expect` mapping: thresholds beyond which a change to a dump is quarantined instead of published."""

    max_row_loss: Percentage = "20%"
    """The maximum percentage of its rows that a source table may lose through an edit or a new snapshot. A loss of 10
    rows or fewer always passes."""
    max_birth_changes: Percentage = "10%"
    """The maximum percentage of already known people whose year of birth may change. It applies only to a dump that
    describes at least 10 of them."""
    max_moved_keys: Percentage = "10%"
    """The maximum percentage of repeated record keys whose start date may move by more than 90 days."""
    max_rejected: Percentage | None = None
    """The maximum percentage of a changed source table's rows that may be rejected. By default there is no limit."""
    min_rows: dict[str, NonNegativeInt] = Field(default_factory=dict)
    """A mapping from source file name to the minimum number of rows that the file must have in each dump."""


class HookConfig(ConfigModel):
    """An extract hook: a Bash script that produces an item's source files from other files."""

    bash: str
    """The hook's Bash script. It runs once per file, with `{input}` replaced by the file's path and `{output}` by the
    output directory."""
    input: UserPath
    """The directory of the files that the hook reads."""
    output: Annotated[str, Field(min_length=1)]
    """The directory that the hook writes to, which carrot then maps. Two hooks may not share one."""
    files: StringList = ()
    """Glob patterns of the file names to run the hook on. By default, every file in a supported format."""
    timeout: Annotated[PositiveFloat, Field(le=1e6)] = 3600
    """The hook's time limit for each file, in seconds."""

    @property
    def output_directory(self) -> Path:
        return parse_user_path(self.output)


class PersonIdMapConfig(ConfigModel):
    """The `person_ids` files of an earlier tool, whose ids carrot adopts."""

    path: UserPath
    """A `person_ids` file, or a directory whose `person_ids*` files are all read."""
    tool: Literal["carrot-cdm", "carrot-transform", "carrot"] | None = None
    """The tool that wrote the files. It is required if both columns hold integers, because the tools use the same
    headers with opposite meanings."""

    @field_validator("tool", mode="before")
    @classmethod
    def _normalize_tool_name(cls, tool: Any) -> Any:
        return tool.lower() if isinstance(tool, str) else tool

    def list_files(self) -> list[Path]:
        """Return the id files that exist. CaRROT-CDM writes several to its output directory."""
        if self.path.is_dir():
            return sorted(self.path.glob("person_ids*.[ct]sv"))
        return [self.path] if self.path.exists() else []


class ExcludePersonsConfig(ConfigModel):
    """A table of the source ids of people who have opted out."""

    file: UserPath
    """The file that lists the people to exclude."""
    column: Annotated[str, Field(min_length=1)]
    """The column of that file that holds their source ids."""


class SourceOverrides(ConfigModel):
    """The parsed `sources` mapping. Its settings are keyed by source file name, as spelled in the config."""

    # The aliases are the keys in stored fingerprints.
    model_config = ConfigDict(serialize_by_alias=True)

    # Additional field mappings by CDM table. They are validated later, together with the rules.
    blocks: dict[str, Any] = Field(default_factory=dict, serialization_alias="blocks")
    # The validated reader options that override the item's.
    readers: dict[str, dict[str, Any]] = Field(default_factory=dict, serialization_alias="readers")
    # Glob patterns of the files that together hold the source table.
    files: dict[str, StringList] = Field(default_factory=dict, serialization_alias="files")
    # The SQL under `sql`, and the condition under `where`. Like each newer key, they are in a fingerprint only if set.
    queries: dict[str, str] = Field(default_factory=dict, serialization_alias="queries", exclude_if=not_)
    filters: dict[str, str] = Field(default_factory=dict, serialization_alias="filters", exclude_if=not_)
    # The `file:line` of each key path, relative to `sources`.
    locations: dict[tuple[str, ...], str] = Field(default_factory=dict, exclude=True)

    def get_location(self, keys: tuple[str, ...]) -> str:
        """Return the `file:line` of the key path `keys`, or of its nearest ancestor that is in the config."""
        while keys and keys not in self.locations:
            keys = keys[:-1]
        return self.locations[keys]


class SourceSelection(ConfigModel):
    """Validates the keys of one entry in `sources` that select its files and rows."""

    files: Annotated[StringList, Field(min_length=1)] = ()
    sql: Annotated[str, Field(min_length=1)] = ""
    where: Annotated[str, Field(min_length=1)] = ""


class MappingOptions(ReaderOptions):
    """The options that control how the files of one input are mapped to records."""

    na_values: StringList = NA_VALUES
    """The values that are treated as missing, unless a rule maps that exact value."""
    ignore_case: StringList = ()
    """The source columns whose values match rules case-insensitively."""
    type_concept_id: Annotated[int, Field(ge=0, le=MAX_CDM_ID)] = EHR_TYPE_CONCEPT_ID
    """The value of every `*_type_concept_id` field that the rules do not set. The default is the concept EHR."""
    age_reference_date: date | None = None
    """The date at which source ages were measured, for the operation `get_datetime_from_age`. For rules created before
    2023, the default is 2020-07-01."""
    format_level: Annotated[int, Field(ge=0, le=2)] = 1
    """How to handle a value that does not fit its optional CDM field. `0` keeps it as written. `1` truncates or empties
    it, and counts it. `2` fails the dump, except that an invalid optional date rejects only its row."""
    dont_automatically_fill_missing_columns: bool = False
    """Do not derive optional fields, such as `month_of_birth`, from other fields."""
    number_of_rows_to_process: OptionalLimit = None
    """The maximum number of rows to read from each file. By default, all rows are read."""
    number_of_rows_per_chunk: OptionalLimit = None
    """The maximum number of rows in a batch. Memory use is bounded without this key, and small values are slow."""
    allow_missing_data: bool = True
    """If true, a dump that lacks a source file causes a warning. If false, that dump fails."""
    tables: StringList = ()
    """The CDM tables to build in addition to `person`. By default, all are built."""
    objects: StringList = ()
    """The labels of the v1 rules to run in addition to the `person` rules. By default, all are run."""
    max_rules: OptionalLimit = None
    """The maximum number of v1 rules to run in addition to the `person` rules."""
    sources: SourceOverrides = Field(default_factory=SourceOverrides)
    """A mapping from source file name to that file's `reader` options, `files` patterns,
    [`sql` or `where`](source-sql.md), [field mappings](fields.md) and [`events`](lookups.md)."""
    expect: Expectations = Field(default_factory=Expectations)
    """The thresholds beyond which a change to a dump is [quarantined](quarantine.md) instead of published."""
    ignore_files: StringList = ()
    """Glob patterns of the files in a dump that carrot should not read."""
    person_id_prefix: str = ""
    """A prefix for every source person id, so that [two sites](outputs.md#several-sites) that use the same ids do not
    collide."""
    reference_tables: dict[str, UserPath] = Field(default_factory=dict, exclude_if=not_)
    """A mapping from table name to a file outside the dumps, for [`sql` and `where`](source-sql.md) to read."""

    @field_validator("person_id_prefix")
    @classmethod
    def _validate_prefix(cls, prefix: str) -> str:
        if prefix != prefix.strip() or not prefix.isprintable():
            raise ValueError("must be printable text with no space at either end, such as north-")
        return prefix

    @field_validator("age_reference_date", mode="before")
    @classmethod
    def _parse_iso_date(cls, value: Any) -> Any:
        # pydantic would read a bare number as seconds since 1970.
        try:
            return date.fromisoformat(value) if isinstance(value, str) else value
        except ValueError:
            raise ValueError("must be a date like 2024-12-31") from None

    def get_reader_options(self, source_name: str | None) -> ReaderOptions:
        """Return the item's reader options, overridden by `sources.<source_name>.reader`."""
        defaults = {name: getattr(self, name) for name in ReaderOptions.model_fields}
        return ReaderOptions(**defaults | self.sources.readers.get(source_name or "", {}))


class OutputOptions(ConfigModel):
    """The options of a whole output. Items that share an output may not set them to different values."""

    cdm_version: Literal["5.3", "5.4", "5.5"] = "5.4"
    """The version of the OMOP CDM to write."""
    output_format: Literal["tsv", "csv", "parquet"] | None = None
    """The format of the output files. The default is `tsv`. Parquet, databases and BCLink do not support
    `format_level: 0`."""
    csv_separator: str | None = None
    """The field separator of text output: `tab`, `comma`, `space`, `;`, `:` or `|`. Any separator except a tab produces
    `.csv` files, and cannot be combined with `output_format: tsv`."""
    merge_output: bool = False
    """Write a single file for each table."""
    split_outputs: bool = True
    """Setting this to false is the same as `merge_output: true`."""
    write_mode: Literal["a", "w"] = "a"
    """What happens to the records of a dump that no longer exists. `a` keeps them in the output. `w` withholds them,
    and is the default for `run map`."""
    keep_source_ids: bool = False
    """Write each person's source id to `person_source_value`."""
    no_mask_person_id: bool = False
    """Use each person's source id as `person_id`. A person whose id is not a plain whole number is rejected."""
    dumps: Literal["additive", "snapshot"] = "additive"
    """Whether each dump adds to the earlier dumps, or is a complete [snapshot](outputs.md#snapshots) of the source."""
    drop_duplicates: bool = False
    """Keep only one copy of identical events, even if they are in the same dump."""
    eras: bool = True
    """Build the tables [`condition_era` and `drug_era`](outputs.md#eras)."""
    observation_period_gap: Annotated[int, Field(ge=2, le=100_000)] | None = None
    """Start a new observation period at any event that is at least this many days after the person's previous event,
    such as 548. The minimum is 2."""
    vocabulary: UserPath | None = None
    """The directory of the [vocabulary files from Athena](vocabulary.md), or a
    [database schema](vocabulary.md#a-vocabulary-in-a-database) such as `{database: omop.duckdb, schema: vocab}`."""
    cdm_source: dict[str, str] = Field(default_factory=dict)
    """Values for fields of the `cdm_source` table, such as `{cdm_holder: Example Trust}`. By default they come from the
    rules' metadata. Both dates default to the later of the rules' ISO `date_created` and the last event that is not in
    the future. If there is neither, they are the date of the run."""
    person_id_map: PersonIdMapConfig | None = None
    """The `person_ids` file or directory of an earlier tool, whose
    [ids carrot adopts](migrating.md#keeping-your-person-ids)."""
    exclude_persons: ExcludePersonsConfig | None = None
    """A [list of people to exclude](opt-outs.md) from the output, such as `{file: optouts.csv, column: patient_id}`."""
    indexing_conf: dict[str, str] | Path = Field(default_factory=dict)
    """The first id of each table, which is otherwise 1. It is a mapping such as `{person: 1000}`, the path of a JSON
    file with such a mapping, or the path of a CSV file with lines such as `person,1000`."""

    @field_validator("person_id_map", mode="before")
    @classmethod
    def _expand_path_shorthand(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str | Path) else value

    @field_validator("indexing_conf", mode="before")
    @classmethod
    def _parse_indexing_conf(cls, value: Any) -> Any:
        if isinstance(value, dict) and all(isinstance(first_id, str) for first_id in value.values()):
            return value
        if isinstance(value, str | Path):
            return parse_user_path(value)
        raise ValueError("must be a mapping of `table: first id` lines, or the path of a file")

    @field_validator("csv_separator")
    @classmethod
    def _parse_csv_separator(cls, name: str | None) -> str | None:
        separator = name and CHARACTER_BY_NAME.get(name, name)
        if separator not in (None, "\t", ",", ";", ":", " ", "|"):
            raise ValueError("must be tab, comma, space, ';', ':' or '|'")
        return separator

    def list_referenced_files(self) -> list[Path]:
        """Return the files that `indexing_conf` and `person_id_map` refer to."""
        files = [self.indexing_conf] if isinstance(self.indexing_conf, Path) else []
        return files + (self.person_id_map.list_files() if self.person_id_map else [])

    @property
    def is_merged(self) -> bool:
        return self.merge_output or not self.split_outputs

    @property
    def file_format(self) -> str:
        return self.output_format or ("tsv" if self.csv_separator in (None, "\t") else "csv")

    @property
    def output_separator(self) -> str:
        return self.csv_separator or ("," if self.file_format == "csv" else "\t")


class OmopItemConfig(MappingOptions, OutputOptions):
    """One item of `transform.data`."""

    input: Path | HookConfig | DatabaseInput
    """The source data: a directory, an [extract hook](extract.md) or a [database](databases.md#a-database-as-input)."""
    rules: UserPath | None = None
    """The JSON file of [mapping rules](rules.md). It is optional if `sources` maps the files."""
    output: OutputConfig
    """The destination of the OMOP tables: a directory, a [database](databases.md) or [BCLink](bclink.md)."""
    # In the merged `OutputOptions`, a database is replaced by the directory of its export.
    vocabulary: Path | DatabaseVocabulary | None = None  # type: ignore[assignment]

    unsupported_keys: ClassVar[dict[str, str]] = {
        "inputs": "Use `input`, with one item for each directory.",
        **dict.fromkeys(("output_folder", "output_database"), "Use `output`."),
        "db": "Give the database's URL as `input`.",
        "log_file": "Pass --log-file to `carrot etl` instead.",
        "use_profiler": "Run carrot under `time -v` or py-spy instead.",
    }

    @field_validator("input", "output", mode="plain")
    @classmethod
    def _parse_model_or_path(cls, value: Any) -> Any:
        # `omop_parser` has already converted a mapping to its model.
        return value if isinstance(value, ConfigModel) else parse_user_path(value)

    @field_validator("vocabulary", mode="plain")
    @classmethod
    def _parse_vocabulary(cls, value: Any) -> Any:
        return value if value is None or isinstance(value, ConfigModel) else parse_user_path(value)

    @property
    def mapping_options(self) -> MappingOptions:
        return MappingOptions(**{key: getattr(self, key) for key in MappingOptions.model_fields})
