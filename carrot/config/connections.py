"""The models for database inputs and outputs, and for BCLink outputs.

Stored fingerprints digest the attribute names of the output models, and of the models nested in them. Renaming, adding
or reordering a field makes existing outputs stale, and fails tests/engine/test_stored_keys.py.
"""

import re
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, Field, PositiveFloat, SecretStr, field_validator

from carrot.config.base import ConfigModel, UserPath, parse_user_path

# This also matches malformed URLs, so that a password never becomes part of a directory name.
URL_PATTERN = re.compile(r"\s*(?:[\w+.:-]+://|postgres(?:ql)?(?::|[;/]+[^/]*@)|.*\bpassword\s*=)", re.IGNORECASE)
POSTGRES_URL_PATTERN = re.compile(r"postgres(?:ql)?(?:\+psycopg2?)?://", re.IGNORECASE)
# PostgreSQL silently truncates longer identifiers.
MAX_IDENTIFIER_BYTES = 63
BCLINK_TABLES = (
    *("person_ids", "person", "condition_occurrence", "death", "drug_exposure", "measurement"),
    *("observation", "procedure_occurrence", "specimen", "visit_occurrence"),
)


def is_database_address(value: Any) -> bool:
    """Return whether `value` looks like a database URL, valid or not, or is the path of a DuckDB file."""
    return isinstance(value, str) and bool(URL_PATTERN.match(value) or value.lower().endswith(".duckdb"))


def _validate_sql_identifier(name: str) -> str:
    if not name.strip() or "\0" in name or len(name.encode()) > MAX_IDENTIFIER_BYTES:
        raise ValueError(f"must be a name of 1 to {MAX_IDENTIFIER_BYTES} bytes")
    return name


def _validate_unquoted_identifier(name: str) -> str:
    if not (name.isascii() and name.isidentifier()):
        raise ValueError("must be a name of letters, digits and underscores")
    return name


def _validate_command_argument(argument: str) -> str:
    if not argument or argument.startswith("-") or not argument.isprintable():
        raise ValueError("must be a name of printable characters that does not start with `-`")
    return argument


SqlIdentifier = Annotated[str, AfterValidator(_validate_sql_identifier)]
# Table names are not quoted in BCLink's queries.
UnquotedIdentifier = Annotated[str, AfterValidator(_validate_unquoted_identifier)]
CommandArgument = Annotated[str, AfterValidator(_validate_command_argument)]


class IniSection(ConfigModel):
    """A reference to PostgreSQL connection settings in an INI file."""

    fingerprint_id = "IniSection"

    ini: UserPath = Path("database.ini")
    """The INI file that holds the PostgreSQL connection settings."""
    connection_name: str
    """The section of the INI file to use."""


class DatabaseSettings(ConfigModel):
    """The base of a database's settings. In `database`, a `SecretStr` is a URL and a `Path` is a DuckDB file."""

    database: SecretStr | Path | IniSection
    """A `postgresql://` URL, the path of a `.duckdb` file, or a section of an INI file."""

    @field_validator("database", mode="plain")
    @classmethod
    def _parse_database(cls, value: Any) -> SecretStr | Path | IniSection:
        if isinstance(value, IniSection):
            return value
        if isinstance(value, str) and POSTGRES_URL_PATTERN.match(value):
            return SecretStr(POSTGRES_URL_PATTERN.sub("postgresql://", value.strip(), 1))
        if is_database_address(value) and not URL_PATTERN.match(value):
            return parse_user_path(value)
        raise ValueError(
            "must be a postgresql:// URL, the path of a .duckdb file, or `{ini: database.ini, connection_name: NAME}`"
        )


class DatabaseInput(DatabaseSettings):
    """A database schema whose tables are an item's source data."""

    schema_name: SqlIdentifier | None = Field(None, alias="schema")
    """The schema of the source tables. The default is the connection's current schema."""
    time_zone: str | None = None
    """The time zone in which `timestamptz` values are read. The default is the session's zone on PostgreSQL, and UTC on
    DuckDB."""


class DatabaseVocabulary(DatabaseSettings):
    """A database schema that holds the OMOP vocabulary tables."""

    schema_name: SqlIdentifier | None = Field(None, alias="schema")
    """The schema of the vocabulary tables. The default is the connection's current schema."""


class DatabaseOutput(DatabaseSettings):
    """A database schema that receives the OMOP tables."""

    schema_name: SqlIdentifier = Field("cdm", alias="schema")
    """The schema of the CDM tables."""
    private_schema: SqlIdentifier | None = None
    """The schema of the `person_ids` table. The default is `<schema>_private`."""
    cache: UserPath | None = None
    """For a database output, the directory that holds `reports/`. The default is `carrot-cache/<database>-<schema>`."""
    tables: dict[str, SqlIdentifier] = Field(default_factory=dict)
    """A mapping from CDM table name to the name to use in the database, such as `{person: patients}`."""

    @property
    def person_ids_schema(self) -> str:
        prefix = self.schema_name.encode()[: MAX_IDENTIFIER_BYTES - len("_private")].decode(errors="ignore")
        return self.private_schema or f"{prefix}_private"


class BclinkConfig(ConfigModel):
    """The `bclink` mapping: how to run BCLink's programs, and which tables they load."""

    fingerprint_id = "Bclink"

    user: CommandArgument = "bclink"
    """The user name that is passed to BCLink's programs."""
    gui_user: CommandArgument = "data"
    """The GUI user name that is passed to BCLink's programs."""
    database: CommandArgument = "bclink"
    """The database name that is passed to BCLink's programs."""
    dry_run: bool = False
    """Write the cache and log the commands, but do not run them."""
    check: bool = True
    """This key has no effect: the tables that carrot loads are always checked."""
    clean: bool = False
    """The same as `settings.clean`."""
    tables: dict[str, UnquotedIdentifier] = Field(default_factory=lambda: {name: name for name in BCLINK_TABLES})
    """A mapping from CDM table name to BCLink table name, which must include `person`. Only these tables are uploaded.
    By default, [ten tables](bclink.md) are uploaded under their CDM names."""
    jobs_folder: UserPath = Path("/data/var/lib/bcos/download/data")
    """The directory in which the BCLink host writes each job's report, `job<N>/cover.<N>`."""
    timeout: Annotated[PositiveFloat, Field(le=1e6)] = 3600
    """The time limit for each job or command, in seconds."""

    unsupported_keys: ClassVar[dict[str, str]] = {"global_ids": "Name that table in `tables.person_ids`."}

    @field_validator("tables")
    @classmethod
    def _require_person_table(cls, tables: dict[str, str]) -> dict[str, str]:
        if "person" not in tables:
            raise ValueError("must name a table for `person`")
        return tables


class BclinkOutput(ConfigModel):
    """An output that is written to a local directory and then uploaded to BCLink."""

    cache: UserPath
    """For a BCLink output, the directory that holds a complete copy of the output, with the reports."""
    bclink: BclinkConfig = Field(default_factory=BclinkConfig)
    """The settings of the upload to [BCLink](bclink.md)."""


type OutputConfig = Path | DatabaseOutput | BclinkOutput
