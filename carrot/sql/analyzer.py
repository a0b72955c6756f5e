"""Parses an SQL script with SQLGlot, to find the tables and files that each statement reads and writes.

The result is JSON that `carrot.sql.script` caches in the ledger, so its keys and values are a stored format.

A script has `digest` (of its tokens), `statements`, and `roles`, which says how to write the value of each template
placeholder: `literal`, `table`, `text` (in a string), `quoted` (in a quoted name), `part` (of a name) or `plain`.

A statement has these keys:

- `sql`, `line`: its text and line number. `\\0name\\0` precedes each unqualified table that it reads.
- `reads`, `makes`, `alters`, `drops`, `temporary`: the tables that it reads, creates, modifies, drops, and creates as
  temporary tables.
- `files`, `exports`: the files that it reads and writes. `defines`, `calls`: function names.
- `created`, `kind`, `body`, `replaces`, `is_derived`, `is_query`: see `SqlStatement`.
- `is_opaque`: it may use other tables than those listed. `is_changing`: its result is volatile.
- `moves`: it changes the default schema. `is_setting`: it is a SET statement.
- `only_adds`: it updates and deletes no row. `has_references`: it declares a foreign key.
"""

import logging
import re
from functools import lru_cache
from itertools import groupby, pairwise
from typing import Any

from sqlglot import Dialect, exp
from sqlglot.errors import SqlglotError
from sqlglot.tokenizer_core import Token, TokenType

from carrot.engine.templating import PLACEHOLDER_PATTERN
from carrot.errors import ConfigError
from carrot.files import compute_digest

# SQLGlot's warnings would quote the SQL, with any secret in it.
logging.getLogger("sqlglot").addHandler(logging.NullHandler())

FILE_READERS = {
    *("read_csv", "read_csv_auto", "read_parquet", "parquet_scan", "read_json", "read_json_auto"),
    *("read_ndjson", "read_ndjson_auto", "read_json_objects", "read_text", "read_blob", "glob"),
}
PURE_TABLE_FUNCTION_PREFIXES = ("json", "regexp_", "string_to_", "generate_", "range", "repeat", "unnest")
VOLATILE_FUNCTIONS = {
    *("now", "today", "current_localtime", "current_localtimestamp", "get_current_timestamp", "clock_timestamp"),
    *("statement_timestamp", "transaction_timestamp", "timeofday", "nextval", "currval", "getenv"),
    *("uuidv4", "uuidv7", "gen_random_uuid", "dblink"),
}
CLOCK_NODES = (exp.CurrentDate, exp.CurrentTime, exp.CurrentTimestamp, exp.Localtime, exp.Localtimestamp)
VOLATILE_NODES = (*CLOCK_NODES, exp.Rand, exp.Uuid, exp.TableSample)
QUERY_NODES = (exp.Query, exp.Pivot, exp.Values)
DML_NODES = (exp.Insert, exp.Update, exp.Delete, exp.Merge)
# These statements change no rows.
METADATA_NODES = (exp.Comment, exp.Grant, exp.Analyze)
RELATIVE_TIME_LITERALS = ("now", "today", "tomorrow", "yesterday")
TABLE_KEYWORDS = {"FROM", "JOIN", "INTO", "TABLE", "VIEW", "UPDATE", "EXISTS"}
TRANSACTION_PATTERN = re.compile(r"(BEGIN|START|COMMIT|END)( TRANSACTION| WORK)?")
CREATE_SCHEMA_OR_INDEX_PATTERN = re.compile(r"(?i)^(CREATE\s+(?:SCHEMA|(?:UNIQUE\s+)?INDEX)\s+)(?!\s|IF\s|ON\s|CONC)")
CREATE_AS_PATTERN = re.compile(r"(?i)CREATE\s+(?:\w+\s+){0,3}?(?:TABLE|VIEW)\s+(?:IF\s+NOT\s+EXISTS\s+)?\S+\s+AS\b")
SET_SCHEMA_PATTERN = re.compile(r"(?i)USE\s|SET\s+(?:LOCAL\s+|SESSION\s+)?(?:search_path|schema)\b")
REFRESH_PATTERN = re.compile(r"(?i)^REFRESH\s+MATERIALIZED\s+VIEW\s")


@lru_cache(maxsize=4096)
def analyze_script(text: str, dialect_name: str, can_access_files: bool) -> dict[str, Any]:
    """Analyze each statement of `text`, except BEGIN and COMMIT.

    `can_access_files` is the engine's capability flag. Without it, COPY names a file on the server.

    Raises:
        ConfigError: The text has an unclosed quote or comment, or a ROLLBACK.
    """
    dialect = Dialect.get_or_raise(dialect_name)
    roles = _find_placeholder_roles(text, _tokenize_sql(text, dialect))
    # SQLGlot parses a string as a value or as a table, whichever fits.
    text = PLACEHOLDER_PATTERN.sub(
        lambda match: f"'{match[0]}'" if roles.get(match[1]) == "literal" else match[0], text
    )
    statements, token_texts = [], []
    for is_separator, group in groupby(
        _tokenize_sql(text, dialect), lambda token: token.token_type == TokenType.SEMICOLON
    ):
        tokens = list(group)
        if not is_separator and not TRANSACTION_PATTERN.fullmatch(" ".join(token.text.upper() for token in tokens[:3])):
            statements.append(_analyze_statement(text, tokens, dialect, roles, can_access_files))
            token_texts.append([text[token.start : token.end + 1] for token in tokens])
    return {"roles": roles, "digest": compute_digest(token_texts), "statements": statements}


def _analyze_statement(
    text: str, tokens: list[Token], dialect: Dialect, roles: dict[str, str], can_access_files: bool
) -> dict[str, Any]:
    """Analyze the statement that `tokens` span in `text`, and update `roles` for placeholders that name a table."""
    if tokens[0].text.upper() in ("ROLLBACK", "ABORT"):
        raise ConfigError("carrot runs the SQL in one transaction. Remove its ROLLBACK.")
    sql = text[tokens[0].start : tokens[-1].end + 1]
    # SQLGlot cannot parse REFRESH, which modifies its table as TRUNCATE does. The padding keeps all offsets.
    parsable_sql = REFRESH_PATTERN.sub(lambda match: "TRUNCATE TABLE".ljust(len(match[0])), sql)
    tree = parse_statement(parsable_sql, dialect)
    is_parsed = tree is not None
    if tree is not None:
        table_names = [part.name for table in tree.find_all(exp.Table) for part in table.parts]
    else:
        table_names = [token.text for keyword, token in pairwise(tokens) if keyword.text.upper() in TABLE_KEYWORDS]
        # The start of the statement shows what it creates, even if SQLGlot cannot tell what it reads.
        if prefix := CREATE_AS_PATTERN.match(parsable_sql):
            tree = parse_statement(f"{prefix[0]} SELECT 1", dialect)
    for placeholder in filter(None, map(PLACEHOLDER_PATTERN.fullmatch, table_names)):
        if roles[placeholder[1]] == "literal":
            roles[placeholder[1]] = "table"
    analysis = StatementAnalysis(tree, can_access_files)
    analysis.is_opaque |= not is_parsed or parsable_sql != sql
    # These markers are where `SqlScript` may insert a default schema.
    for table in sorted(analysis.unqualified_tables, key=lambda table: -table.this.meta["start"]):
        offset = table.this.meta["start"]
        sql = f"{sql[:offset]}\0{table.name.lower()}\0{sql[offset:]}"
    created_relation = analysis.created_relation
    return {
        "line": tokens[0].line,
        "moves": bool(SET_SCHEMA_PATTERN.match(parsable_sql)),
        # IF NOT EXISTS lets the script run again.
        "sql": CREATE_SCHEMA_OR_INDEX_PATTERN.sub(r"\1IF NOT EXISTS ", sql),
        "created": _get_name_parts(created_relation) if created_relation else None,
        "body": sql[created_relation.this.meta["end"] + 1 :] if created_relation else "",
        **analysis.to_dict(),
    }


class StatementAnalysis:
    """The tables, files and functions in the syntax tree of one statement. `tree` is None if it was not parsed."""

    def __init__(self, tree: exp.Expr | None, can_access_files: bool) -> None:
        self._tree, self._can_access_files = tree, can_access_files
        self._targets: dict[str, list[exp.Table]] = {"makes": [], "alters": [], "drops": [], "temporary": []}
        self._names: dict[str, list[str]] = {"files": [], "exports": [], "defines": [], "calls": []}
        self._reads: list[exp.Table] = []
        self._relation_type = ""
        self._is_volatile = False
        # The table or view that it creates without IF NOT EXISTS.
        self.created_relation: exp.Table | None = None
        self.is_opaque = tree is None
        if tree is not None and not isinstance(tree, METADATA_NODES):
            self._collect_targets(tree)
            self._collect_sources(tree)
        self.unqualified_tables = [table for table in self._reads if not table.db and "start" in table.this.meta]

    def to_dict(self) -> dict[str, Any]:
        """Return the analysis under the stored keys that the module's docstring lists."""
        tree = self._tree
        return {
            **{action: list(map(_get_name_parts, tables)) for action, tables in self._targets.items()},
            **self._names,
            "reads": list(map(_get_name_parts, self._reads)),
            "kind": self._relation_type,
            "is_query": isinstance(tree, QUERY_NODES) and not any(self._targets.values()),
            "replaces": bool(tree and tree.args.get("replace")),
            "is_derived": bool(self.created_relation and tree and tree.args.get("expression")),
            "is_opaque": self.is_opaque,
            "is_changing": self._is_volatile,
            "is_setting": isinstance(tree, exp.Set),
            "only_adds": self._is_append_only(),
            "has_references": bool(tree and tree.find(exp.Reference)),
        }

    def _is_append_only(self) -> bool:
        if not self._targets["alters"] or isinstance(self._tree, exp.Create | exp.Copy):
            return True
        return isinstance(self._tree, exp.Insert) and not self._tree.find(exp.OnConflict, exp.Delete, exp.Update)

    def _collect_targets(self, tree: exp.Expr) -> None:
        targets, is_relation_ddl = self._targets, tree.args.get("kind") in ("TABLE", "VIEW")
        for node in tree.find_all(*DML_NODES):
            if node.this and (table := node.this.find(exp.Table)):
                targets["alters"].append(table)
        match tree:
            case exp.Create() if is_relation_ddl:
                self._collect_created_relation(tree)
            case exp.Create(kind="INDEX"):
                targets["alters"].append(_get_first_table(tree.this))
            case exp.Create(kind="MACRO" | "FUNCTION" | "PROCEDURE"):
                self._names["defines"].append(_get_first_table(tree.this).name.lower())
            case exp.Set():
                pass
            case exp.Create() | exp.Drop() if not is_relation_ddl:
                # The name in the statement is not a table's.
                self.is_opaque = isinstance(tree, exp.Drop) and tree.args.get("kind") != "INDEX"
            case exp.Drop():
                targets["drops"] += tree.args["tables"]
            case exp.Alter() if is_relation_ddl and (rename := tree.find(exp.AlterRename)):
                targets["drops"].append(tree.this)
                renamed_table = rename.this.copy()
                renamed_table.set("db", tree.this.args.get("db") and tree.this.args["db"].copy())
                targets["makes"].append(renamed_table)
            case exp.Alter() if is_relation_ddl:
                targets["alters"].append(tree.this)
            case exp.TruncateTable():
                targets["alters"] += tree.expressions
            case exp.Copy() if self._can_access_files:
                is_import = bool(tree.args.get("kind"))
                self._names["files" if is_import else "exports"] += [file.name for file in tree.args["files"]]
                targets["alters"] += [_get_first_table(tree.this)] if is_import else []
            case exp.Query() if into := tree.args.get("into"):
                targets["temporary" if into.args.get("temporary") else "makes"].append(into.this)
            case _:
                self.is_opaque = not isinstance(tree, QUERY_NODES + DML_NODES)

    def _collect_created_relation(self, tree: exp.Create) -> None:
        table = _get_first_table(tree.this)
        if tree.find(exp.TemporaryProperty):
            self._targets["temporary"].append(table)
            return
        prefix = "materialized " if tree.find(exp.MaterializedProperty) else ""
        self._relation_type = prefix + str(tree.kind).lower()
        self._targets["alters" if tree.args.get("exists") else "makes"].append(table)
        self.created_relation = None if tree.args.get("exists") else table

    def _collect_sources(self, tree: exp.Expr) -> None:
        if isinstance(tree, exp.Create | exp.Drop) and tree.args.get("kind") not in ("TABLE", "VIEW"):
            return
        target_ids = {id(table) for tables in self._targets.values() for table in tables}
        for node in tree.walk(prune=lambda node: isinstance(node, exp.ColumnDef | exp.AlterRename)):
            if isinstance(node, exp.Anonymous):
                self._names["calls"].append(name := node.name.lower())
                self._is_volatile |= name in VOLATILE_FUNCTIONS or (name == "age" and len(node.expressions) == 1)
            elif isinstance(node, exp.Cast) and node.this.is_string:
                self._is_volatile |= node.this.name.lower() in RELATIVE_TIME_LITERALS
            elif isinstance(node, VOLATILE_NODES):
                self._is_volatile = True
            elif isinstance(node, exp.Table) and id(node) not in target_ids:
                if isinstance(node.this, exp.Func):
                    self._collect_files(node.this)
                elif isinstance(node.this, exp.Identifier) and not is_cte(node):
                    self._reads.append(node)

    def _collect_files(self, function: exp.Func) -> None:
        """Record the local files that a table function reads. Any other source of its rows is volatile."""
        is_unknown = isinstance(function, exp.Anonymous)
        name = (function.name if is_unknown else function.sql_name()).lower()
        if name not in FILE_READERS:
            self._is_volatile |= is_unknown and not name.startswith(PURE_TABLE_FUNCTION_PREFIXES)
            return
        argument = function.this if isinstance(function.this, exp.Expr) else next(iter(function.expressions), None)
        paths = argument.expressions if isinstance(argument, exp.Array) else [argument]
        if all(path and path.is_string and "://" not in path.name for path in paths):
            self._names["files"] += [path.name for path in paths if path]
        else:
            self._is_volatile = True


def parse_statement(sql: str, dialect: Dialect) -> exp.Expr | None:
    """Return the syntax tree of `sql`, whose positions are offsets in `sql`, or None if SQLGlot cannot parse it."""
    # SQLGlot parses a PIVOT after CREATE ... AS only within parentheses.
    if (prefix := CREATE_AS_PATTERN.match(sql)) and re.match(r"(?i)\s+(UN)?PIVOT\b", sql[prefix.end() :]):
        sql = f"{prefix[0]}({sql[prefix.end() + 1 :]}\n)"
    try:
        tree = dialect.parse(sql)[0]
    except SqlglotError, RecursionError:
        return None
    return None if isinstance(tree, exp.Command) else tree


def is_cte(table: exp.Table) -> bool:
    """Return whether `table` names a CTE. Within a CTE that is not recursive, its own name means the real table."""
    node: exp.Expr = table
    while not table.db and (parent := node.parent):
        if isinstance(parent, exp.With):
            visible_ctes = parent.expressions if parent.recursive else parent.expressions[: node.index]
        else:
            clause = parent.args.get("with_")
            visible_ctes = clause.expressions if clause and clause is not node else []
        if any(cte.alias.lower() == table.name.lower() for cte in visible_ctes):
            return True
        node = parent
    return False


def _get_name_parts(table: exp.Table) -> list[tuple[str, bool]]:
    """Return each part of the name of `table`, and whether it is quoted."""
    return [(part.name, bool(part.args.get("quoted"))) for part in table.parts]


def _get_first_table(node: exp.Expr) -> exp.Table:
    table = node.find(exp.Table)
    assert table
    return table


def _tokenize_sql(text: str, dialect: Dialect) -> list[Token]:
    try:
        return _create_tokenizer_class(type(dialect))(dialect).tokenize(text)  # type: ignore[no-any-return]
    except SqlglotError:
        raise ConfigError("the SQL has an unclosed quote or comment. Close it.") from None


@lru_cache
def _create_tokenizer_class(dialect_class: type[Dialect]) -> Any:
    """Return a tokenizer class that does not read the remainder of a command, such as CALL, as a single token."""
    return type("Tokenizer", (dialect_class.tokenizer_class,), {"COMMANDS": set()})


def _find_placeholder_roles(text: str, tokens: list[Token]) -> dict[str, str]:
    """Return the role of each placeholder by its number. A placeholder in a comment has none."""
    roles = {}
    for token in tokens:
        token_text = text[token.start : token.end + 1]
        adjacent_characters = text[token.start - 1 : token.start] + text[token.end + 1 : token.end + 2]
        for placeholder in PLACEHOLDER_PATTERN.finditer(token_text):
            if token_text[0] in "'\"":
                roles[placeholder[1]] = "text" if token_text[0] == "'" else "quoted"
            elif not re.fullmatch(r"\w+", token_text):
                roles[placeholder[1]] = "plain"
            else:
                is_name_part = token_text != placeholder[0] or re.search(r"[\w.]", adjacent_characters)
                roles[placeholder[1]] = "part" if is_name_part else "literal"
    return roles
