"""The checks and the analysis of a SELECT that must depend only on its tables, and the sandbox that runs it."""

import duckdb
import pyarrow as pa
import pytest

from carrot.sql.column_origins import ColumnOrigins
from carrot.sql.sandbox import SqlError, open_sandbox
from carrot.sql.select_analysis import IMPURE_FUNCTION, analyze_select


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT 1; SELECT 2",
        "DELETE FROM t",
        "SET threads = 2",
        "INSTALL spatial",
        "WITH gone AS (DELETE FROM t RETURNING *) FROM gone",
        "DESCRIBE t",
        "FROM read_text('notes.txt')",
        "FROM 'data/t.csv'",
        "FROM information_schema.tables",
        "FROM duckdb_settings()",
        "FROM query('SELECT 1')",
        "FROM t USING SAMPLE 1",
        "SELECT ?",
        "SELECT current_date",
        "SELECT LOCALTIMESTAMP",
        "SELECT NOW()",
        "SELECT age(a) FROM t",
        "SELECT a.age() FROM t",
        "SELECT ago(INTERVAL 1 DAY)",
        "SELECT current_setting('threads')",
        "SELECT getenv('HOME')",
        "FROM t ORDER BY list_transform([1], lambda x: uuid())",
    ],
)
def test_analyze_select_impure_statement_raises(sql):
    with pytest.raises(SqlError, match=r"not allowed|one SELECT|not a table|parameters"):
        analyze_select(sql)


def test_impure_function_pattern_covers_volatile_functions_of_installed_duckdb():
    rows = duckdb.sql("SELECT DISTINCT function_name FROM duckdb_functions() WHERE stability = 'VOLATILE'").fetchall()
    assert [name for (name,) in rows if not IMPURE_FUNCTION.fullmatch(name)] == ["error"]


@pytest.mark.parametrize(
    ("sql", "tables", "driving_tables"),
    [
        ("SELECT age(x, y) FROM A JOIN b USING (k), a; -- é;", "A b", "a"),
        ("WITH a AS (FROM a), c AS (FROM a, b) FROM c, d", "a b d", "a"),
        ("WITH RECURSIVE r AS (FROM r UNION ALL FROM r) FROM r", "r", "r"),
        ("FROM (WITH b AS (FROM a) FROM b), b", "a b", "a"),
        ("FROM a UNION ALL FROM b UNION ALL (FROM a EXCEPT FROM c)", "a b c", "a b a"),
        ("SELECT (FROM b) FROM 'a.csv'", "a.csv b", "a.csv"),
        ("UNPIVOT a ON x, y", "a", "a"),
    ],
)
def test_analyze_select_finds_tables_outside_cte_scope(sql, tables, driving_tables):
    analysis = analyze_select(sql)
    assert sorted(analysis.tables) == tables.split()
    assert list(analysis.driving_tables) == driving_tables.split()


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("SELECT a.*, count(*) OVER () FROM a JOIN b USING (k) WHERE EXISTS (FROM c)", False),
        ("WITH c AS (FROM a) SELECT * EXCLUDE (x) FROM c ORDER BY y", False),
        ("SELECT DISTINCT x FROM a UNION SELECT y FROM b", False),
        ("SELECT DISTINCT * FROM a", True),
        ("FROM a UNION ALL FROM b", True),
        ("FROM a ORDER BY 2", True),
        ("FROM a NATURAL JOIN b", True),
        ("SELECT *, count(*) FROM a GROUP BY ALL", True),
        ("SELECT COLUMNS('x.*') FROM a", True),
        ("SELECT hash(t) FROM a t", True),
        ("SELECT x FROM a t(x)", True),
        ("SELECT #2 FROM a", True),
        ("SELECT x FROM a WHERE x IN (FROM b)", True),
    ],
)
def test_analyze_select_detects_dependence_on_unnamed_columns(sql, expected):
    assert analyze_select(sql).needs_all_columns is expected


def test_sandbox_denies_file_access_without_analysis(tmp_path):
    (path := tmp_path / "t.csv").write_text("a\n1\n")
    with open_sandbox(None) as sandbox, pytest.raises(SqlError, match="Permission"):
        list(sandbox.stream_query(f"FROM read_csv('{path}')", 10))


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT k, first(v), string_agg(v), sum(v::DOUBLE / 7) FROM t GROUP BY k",
        "SELECT v, row_number() OVER (PARTITION BY k), lag(v) OVER (ORDER BY k) FROM t",
        "SELECT a.v, b.v FROM t a JOIN (SELECT DISTINCT ON (k) * FROM t) b USING (k) LIMIT 140000",
    ],
)
def test_sandbox_order_dependent_query_is_independent_of_batch_size(sql):
    table = pa.table({"k": [str(n * 7919 % 1009) for n in range(150_000)], "v": list(map(str, range(150_000)))})

    def run_query(batch_size):
        with open_sandbox(None) as sandbox:
            sandbox.create_table("t", table.column_names)
            sandbox.insert_batches("t", table.column_names, table.to_batches(batch_size))
            return pa.Table.from_batches(list(sandbox.stream_query(sql, batch_size)))

    assert run_query(777) == run_query(150_000)


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ('SELECT "Person" AS id FROM a JOIN b USING (k)', {("b", "person")}),
        ("WITH c AS (SELECT min(person) AS id FROM b GROUP BY k) SELECT c.* FROM c", {("b", "person")}),
        ("SELECT x AS id FROM a UNION ALL SELECT person::TEXT FROM b", {("a", "x"), ("b", "person")}),
        ("SELECT 'n' || person AS id FROM b", None),
        ("SELECT person::INT AS id FROM b", None),
    ],
)
def test_column_origins_traces_only_unchanged_values(sql, expected):
    assert ColumnOrigins(sql, {"a": ["k", "x"], "B": ["k", "Person"]}).find_origins("ID") == expected
