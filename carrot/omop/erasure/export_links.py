"""Works out from the plans how the rows of each exported table of a database input belong to persons."""

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from carrot.extract.discovery import find_table_file
from carrot.extract.readers.header import normalize_name
from carrot.extract.readers.options import ReadOptions
from carrot.extract.readers.table import open_table
from carrot.omop.mapping.plan import SourcePlan

if TYPE_CHECKING:
    from carrot.omop.source_sql.clauses import SqlClause


class PersonColumn(NamedTuple):
    """A column of source person ids, and the `person_id_prefix` that mapping adds to them."""

    name: str
    id_prefix: str


class TableLink(NamedTuple):
    """A query joins a table's `columns` to the `parent_columns` of the export `parent_file`."""

    parent_file: str
    parent_columns: tuple[str, ...]
    columns: tuple[str, ...]


class ExportLinks:
    """Classifies the exports that have `headers`. Each attribute is by file name. A file in none has no persons.

    Attributes:
        person_columns: The columns that hold person ids.
        table_links: For a file with no such column, its joins to files that have one or that come earlier here.
        untraceable_files: The error message of each file whose persons cannot be found.
        query_files: The files that a query reads.
    """

    def __init__(self, headers: dict[str, list[str]], plans: list[SourcePlan]) -> None:
        self._headers = headers
        self.person_columns: dict[str, set[PersonColumn]] = {}
        self.table_links: dict[str, list[TableLink]] = {}
        self.untraceable_files: dict[str, str] = {}
        self.query_files: set[str] = set()
        self._joins: list[tuple[str, TableLink]] = []
        # The files whose rows are needed even if they join only erased rows.
        self._independent_files: set[str] = set()
        for plan in plans:
            if plan.query:
                self._add_query(plan, plan.query)
            elif file := self._find_file(plan.name):
                self._add_mapped_file(plan, file)
        for file in headers.keys() - self.person_columns.keys() - self._independent_files - self.query_files:
            self.untraceable_files[file] = f"The export {file} has no column of person ids. Check the rules."
        self.person_columns = {
            file: columns for file, columns in self.person_columns.items() if file not in self.untraceable_files
        }
        self._follow_joins()

    def _find_file(self, table_name: str) -> str | None:
        return find_table_file(table_name, Path(), self._headers)

    def _find_column(self, file: str, name: str) -> str | None:
        return next((other for other in self._headers[file] if normalize_name(other) == normalize_name(name)), None)

    def _add_person_column(self, file: str, name: str, prefix: str) -> None:
        if column := self._find_column(file, name):
            self.person_columns.setdefault(file, set()).add(PersonColumn(column, prefix))

    def _add_mapped_file(self, plan: SourcePlan, file: str) -> None:
        if not plan.person:
            self._independent_files.add(file)
        for name in _list_person_columns(plan):
            self._add_person_column(file, name, plan.options.person_id_prefix)

    def _add_query(self, plan: SourcePlan, query: SqlClause) -> None:
        from carrot.sql.column_origins import ColumnOrigins

        files = {table.name.lower(): file for table in query.dump_tables if (file := self._find_file(table.name))}
        if len(files) < len(query.dump_tables):
            return
        self.query_files.update(files.values())
        if not plan.person:
            self._independent_files.update(files.values())
            return
        columns_by_table = {name: self._headers[file] for name, file in files.items()}
        for table in query.tables:
            if table.reference_path:
                with open_table(table.reference_path, [], ReadOptions.from_config(table.reader_options)) as reference:
                    columns_by_table[table.name] = [name.strip() for name in reference.column_names if name.strip()]
        origins = ColumnOrigins(query.analysis.sql, columns_by_table)
        for name in _list_person_columns(plan):
            columns = origins.find_origins(name)
            if not columns or not all(table in files and self._find_column(files[table], c) for table, c in columns):
                message = (
                    f"{query.label}: erased people cannot be removed from the exports of the database, because the "
                    f"person column '{name}' is not a plain copy of a column of its tables. Compute that column in a "
                    "view of the database."
                )
                self.untraceable_files |= dict.fromkeys(files.values(), message)
                return
            for table_name, column in columns:
                self._add_person_column(files[table_name], column, plan.options.person_id_prefix)
        # By the two files of a join: its pairs of columns, which together are one key.
        pairs_by_files: dict[tuple[str, str], dict[tuple[str, str], None]] = {}
        for equality in origins.list_equalities():
            sides = [
                (files[table], self._find_column(files[table], name)) for table, name in equality if table in files
            ]
            for (file, column_name), (parent, parent_name) in (sides, sides[::-1]) if len(sides) == 2 else ():
                if file != parent and column_name and parent_name:
                    pairs_by_files.setdefault((file, parent), {})[parent_name, column_name] = None
        for (file, parent), pairs in pairs_by_files.items():
            self._joins.append((file, TableLink(parent, *zip(*pairs, strict=True))))
        self._independent_files |= set(files.values()) - {file for file, _ in pairs_by_files}

    def _follow_joins(self) -> None:
        """Give person columns or links to the files that join those with persons, and then to those that join them."""
        while True:
            traced_files = self.person_columns.keys() | self.table_links.keys()
            finished_files = traced_files | self._independent_files | self.untraceable_files.keys()
            joins = [
                (file, link)
                for file, link in self._joins
                if link.parent_file in traced_files and file not in finished_files
            ]
            if not joins:
                return
            for file, link in joins:
                for parent_name, prefix in list(self.person_columns.get(link.parent_file, ())):
                    if parent_name in link.parent_columns:
                        self._add_person_column(file, link.columns[link.parent_columns.index(parent_name)], prefix)
            for file, link in joins:
                if file not in self.person_columns:
                    self.table_links.setdefault(file, []).append(link)


def _list_person_columns(plan: SourcePlan) -> list[str]:
    matcher_sets = (matcher_set for table_plan in plan.table_plans for matcher_set in table_plan.matcher_sets)
    return sorted({matcher_set.person.column for matcher_set in matcher_sets if matcher_set.person})
