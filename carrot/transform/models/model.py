"""The schema of a model file (the `...Config` classes), and the parsed model (the `Model...` dataclasses)."""

from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from carrot.config.base import ConfigModel, StringList
from carrot.sql.identifiers import TableName

# The values of the `csv.QUOTE_*` constants.
QUOTING_MODE_BY_NUMBER = {"0": "minimal", "1": "all", "2": "nonnumeric", "3": "none"}


def _normalize_keyword(value: Any) -> Any:
    return " ".join(value.lower().split()) if isinstance(value, str) else value


def _normalize_quoting(value: Any) -> str:
    return QUOTING_MODE_BY_NUMBER.get(str(value), str(value).lower().removeprefix("quote_"))


def _unwrap_description(value: Any) -> Any:
    return value.get("text", "") if isinstance(value, dict) else value


Lowercase = BeforeValidator(_normalize_keyword)
QuotingMode = Literal["minimal", "all", "nonnumeric", "none"]
SourceType = Literal["column", "generated", "range", "multi_column", "file", "record", "select"]


class DocumentedConfig(ConfigModel):
    """These keys appear in the data dictionary, and do not affect the tables."""

    description: Annotated[str, BeforeValidator(_unwrap_description)] = ""
    reference: str = ""


class DomainConfig(DocumentedConfig):
    """A domain is a top-level key of the model file: a set of tables with common defaults."""

    schema_name: str = Field("", alias="schema")
    index: Annotated[Literal["selected", "explicit", "all", "unless excluded"], Lowercase] = "selected"
    header: bool = True
    quoting: Annotated[QuotingMode, BeforeValidator(_normalize_quoting)] = "nonnumeric"
    tables: dict[str, Any]


class IndexConfig(ConfigModel):
    """An index is declared under a table's `indices` or a column's `index`."""

    name: str = ""
    columns: StringList = ()
    using: Annotated[Literal["btree", "hash", "gin", "gist", "spgist", "brin"], Lowercase] | None = None
    include: StringList = ()
    unique: bool = False
    # Ignored, since every index is built in the transaction that loads the rows.
    required_before_loading_data: bool = False


class CreateConfig(ConfigModel):
    """The `create` key of a table defines the query that derives it."""

    type: Annotated[Literal["table", "view", "materialized view"], Lowercase] = "table"
    source: Any = Field(None, alias="from")
    select: str = ""
    group_by: StringList = Field((), alias="group by")
    nullable_group_by: StringList = Field((), alias="nullable group by")
    # Ignored. With false, Dorieh populates the table in a later step, but carrot always does so immediately.
    populate: bool = True
    exclude: Any = None


class AuditTargetConfig(ConfigModel):
    """The `target` key of `invalid.records` names the audit table, which receives the invalid rows."""

    schema_name: str = Field("", alias="schema")
    table: str = ""


class InvalidRecordsConfig(DocumentedConfig):
    """The `invalid.records` key excludes rows that violate a primary or foreign key, instead of failing the build."""

    action: Annotated[Literal["insert", "ignore"], Lowercase]
    target: AuditTargetConfig = Field(default_factory=lambda: AuditTargetConfig.model_validate({}))


class ModelTableConfig(DocumentedConfig):
    """These are the keys of a table. The parser validates the contents of `columns` and `children` separately."""

    columns: tuple[Any, ...] = ()
    primary_key: StringList = ()
    indices: dict[str, IndexConfig] = Field(default_factory=dict)
    indexes: dict[str, IndexConfig] = Field(default_factory=dict)
    children: dict[str, Any] = Field(default_factory=dict)
    hard_linked: bool = False
    invalid: InvalidRecordsConfig | None = Field(None, alias="invalid.records")
    create: CreateConfig | None = None
    source_columns: StringList = ()

    unsupported_keys: ClassVar[dict[str, str]] = {"type": "Put it under `create`, with a `from`."}


class ColumnSourceConfig(ConfigModel):
    """This is the mapping form of a column's `source`. Its `type` determines which other keys are allowed."""

    type: Annotated[SourceType, Lowercase] = "select"
    column: str = ""
    code: str = ""
    values: StringList = ()
    pattern: str = ""
    select: str = ""
    source: str = Field("", alias="from")
    where: str = ""


class ModelColumnConfig(DocumentedConfig):
    """These are the keys of a column. The parser validates `source` and `index` separately."""

    type: str = ""
    source: Any = None
    index: Any = None
    requires: StringList = ()
    identifier: bool = False
    optional: bool = False

    unsupported_keys: ClassVar[dict[str, str]] = {"cast": "Cast it in a view, or in a generated column."}


# A string is the name or position of an input column or, in a derived table, an SQL expression.
# A tuple holds alternative names of an input column.
type ColumnSource = ColumnSourceConfig | str | tuple[str, ...] | None


@dataclass(frozen=True)
class ModelColumn:
    """A parsed column has a lowercase `name`, and keeps the model file's spelling as `original_name`."""

    name: str
    original_name: str
    config: ModelColumnConfig
    source: ColumnSource
    # With None, the domain's `index` policy decides.
    index: IndexConfig | bool | None
    # The file and line, for error messages.
    location: str

    @property
    def source_type(self) -> str:
        return self.source.type if isinstance(self.source, ColumnSourceConfig) else ""


@dataclass
class ModelTable:
    """A parsed table has its final name, and any key columns that it inherits from its `parent`."""

    name: TableName
    config: ModelTableConfig
    columns: list[ModelColumn]
    location: str
    # None for a table that is loaded from files.
    create: CreateConfig | None
    primary_key: list[str]
    parent: ModelTable | None = None
    audit_table: TableName | None = None
    indexes: dict[str, IndexConfig] = field(default_factory=dict)

    @property
    def relation_type(self) -> str:
        return self.create.type if self.create else "table"

    @property
    def input_table(self) -> ModelTable:
        """This is the table whose entry in the task's `inputs` lists the files to load."""
        return self.parent.input_table if self.parent and self.config.hard_linked else self


@dataclass(frozen=True)
class ModelDomain:
    """A parsed domain lists all its tables, each parent before its children."""

    name: str
    schema: str
    config: DomainConfig
    tables: list[ModelTable]
