"""The `sql` task: inferred dependencies, staleness, transactions, table ownership and parameter quoting."""

import subprocess
import sys
import time
from contextlib import suppress
from datetime import date

import pytest

from tests.support.asset_project import (
    make_export_asset,
    make_load_asset,
    make_shell_asset,
    make_sql_asset,
    make_task_asset,
    on_postgres,
    on_warehouses,
)
from tests.support.daemon import wait_until
from tests.support.postgres import execute_sql
from tests.support.project import CARROT_EXECUTABLE

TOTALS_QUERY = "CREATE OR REPLACE TABLE totals AS SELECT k, sum(n) AS n FROM raw GROUP BY k ORDER BY k"


def define_pipeline(asset_project, query=TOTALS_QUERY, **options):
    """Define assets that load in.csv, run `query`, and export the table `totals` to out.csv."""
    asset_project.define_assets(
        make_export_asset("out", "totals", "out.csv"),
        make_sql_asset("totals", query, **options),
        make_load_asset("raw", "in.csv"),
    )


@on_warehouses
def test_sql_dependencies_are_inferred_and_only_stale_assets_run(asset_project):
    asset_project.write("in.csv", "k,n\na,1\na,2\nb,5\n")
    define_pipeline(asset_project)
    assert asset_project.run_for_results()["totals"]["metadata"]["row_count"] == 2
    assert asset_project.read_text("out.csv") == "k,n\na,3\nb,5\n"
    assert asset_project.build_assets() == []

    define_pipeline(asset_project, f"-- by key\n{TOTALS_QUERY.replace(' FROM', '\n  FROM')};", description="Sums")
    assert asset_project.build_assets() == []
    define_pipeline(asset_project, TOTALS_QUERY + " DESC")
    assert asset_project.build_assets() == ["out", "totals"]
    asset_project.write("in.csv", "k,n\nc,7\n")
    assert asset_project.build_assets() == ["out", "raw", "totals"]
    assert asset_project.read_text("out.csv") == "k,n\nc,7\n"


@on_warehouses
@pytest.mark.parametrize("statement", ["DROP TABLE totals", "UPDATE totals SET n = 0"])
def test_sql_dropped_or_modified_table_is_rebuilt(asset_project, statement):
    asset_project.write("in.csv", "k,n\na,1\n")
    define_pipeline(asset_project)
    asset_project.run()
    asset_project.query(statement)
    assert "totals" in asset_project.build_assets()
    assert asset_project.read_rows("totals") == [("a", 1)]
    assert asset_project.build_assets() == []


@on_warehouses
def test_sql_external_table_change_is_detected_through_view(asset_project):
    asset_project.query("CREATE TABLE theirs AS SELECT 1 AS n; CREATE VIEW seen AS SELECT n FROM theirs")
    asset_project.define_assets(
        make_sql_asset("mine", "CREATE TABLE mine AS WITH seen AS (SELECT * FROM seen) SELECT n FROM seen")
    )
    assert (asset_project.build_assets(), asset_project.build_assets()) == (["mine"], [])
    asset_project.query("CREATE TABLE unrelated (n int)")
    assert asset_project.build_assets() == []
    asset_project.query("UPDATE theirs SET n = 2")
    assert asset_project.build_assets() == ["mine"]
    assert asset_project.read_rows("mine") == [(2,)]


@on_warehouses
def test_sql_nondeterministic_query_runs_every_time(asset_project):
    asset_project.define_assets(
        make_sql_asset("clock", "CREATE VIEW clock AS SELECT current_date AS day"),
        make_sql_asset("dated", "CREATE OR REPLACE TABLE dated AS SELECT * FROM clock"),
        make_sql_asset("drawn", "CREATE OR REPLACE TABLE drawn AS SELECT random() AS r"),
        make_sql_asset("stamped", "CREATE TABLE stamped (at_time timestamp DEFAULT now())"),
    )
    asset_project.run()
    assert asset_project.build_assets() == ["dated", "drawn"]


@on_warehouses
def test_sql_script_is_atomic_and_rerunnable(asset_project):
    script = """BEGIN; CREATE SCHEMA mart; CREATE TABLE mart.t (n int PRIMARY KEY, s text);
        CREATE TEMP TABLE fill AS SELECT {} AS n, 'a;b' AS s; INSERT INTO mart.t SELECT * FROM fill;
        CREATE INDEX by_s ON mart.t (s); CREATE VIEW mart.v AS SELECT n FROM mart.t;
        {}; COMMIT;"""
    for value in (1, 2):
        asset_project.define_assets(make_sql_asset("script", script.format(value, "SELECT n, s FROM mart.t")))
        metadata = asset_project.run_for_results()["script"]["metadata"]
        assert metadata == {"row_count": 1, "column_names": ["n", "s"]}
    assert asset_project.build_assets() == []
    asset_project.define_assets(make_sql_asset("script", script.format(3, "SELECT missing FROM mart.t")))
    message = asset_project.run_failing()
    assert "line 4 of `query`" in message and "missing" in message
    assert (asset_project.read_rows("mart.t"), asset_project.read_rows("mart.v")) == ([(2, "a;b")], [(2,)])


@on_warehouses
def test_sql_failure_blocks_only_dependents_and_prints_no_source_value(asset_project):
    asset_project.write("in.csv", "k,n\nSmith,1\n")
    asset_project.define_assets(
        make_load_asset("raw", "in.csv"),
        make_sql_asset("bad", "CREATE TABLE bad AS SELECT CAST(k AS int) AS k FROM raw"),
        make_export_asset("out", "bad", "out.csv"),
        make_sql_asset("good", "CREATE TABLE good AS SELECT n FROM raw"),
    )
    result = asset_project.run(status=1)
    assert "out was not built, because bad failed" in result.stderr
    assert "Smith" not in result.output and "Smith" in asset_project.read_text(".carrot/logs/bad.log")
    assert asset_project.read_rows("good") == [(1,)]


@on_warehouses
def test_sql_modifying_assets_run_after_producer_and_before_readers(asset_project):
    asset_project.write("in.csv", "n\n1\n1\n")
    asset_project.define_assets(
        make_export_asset("out", "raw", "out.csv"),
        make_sql_asset("distinct", "CREATE OR REPLACE TABLE raw AS SELECT DISTINCT n FROM raw"),
        make_sql_asset("doubled", "UPDATE raw SET n = n * 2"),
        make_load_asset("raw", "in.csv"),
    )
    asset_project.run()
    assert (asset_project.read_text("out.csv"), asset_project.build_assets()) == ("n\n2\n", [])
    asset_project.write("in.csv", "n\n4\n4\n")
    asset_project.run()
    assert asset_project.read_text("out.csv") == "n\n8\n"


@on_warehouses
@pytest.mark.parametrize(
    "asset",
    [make_load_asset("theirs", "in.csv"), make_sql_asset("theirs", "CREATE TABLE theirs AS SELECT 2 AS n")],
    ids=["file_to_table", "sql"],
)
def test_asset_targeting_unmanaged_table_fails_and_keeps_rows(asset_project, asset):
    asset_project.query("CREATE TABLE theirs AS SELECT 1 AS n")
    asset_project.write("in.csv", "n\n2\n")
    asset_project.define_assets(asset)
    assert "carrot did not create" in asset_project.run_failing()
    assert asset_project.read_rows("theirs") == [(1,)]


@on_warehouses
def test_sql_forced_rebuild_with_external_rows_fails_and_keeps_rows(asset_project):
    asset_project.define_assets(make_sql_asset("log", "CREATE TABLE log (n int)"))
    asset_project.run()
    asset_project.query("INSERT INTO log VALUES (5)")
    assert asset_project.build_assets() == []
    assert "its rows have changed" in asset_project.run_failing("--force")
    assert asset_project.read_rows("log") == [(5,)]


@on_warehouses
def test_sql_parameter_is_rendered_as_one_literal_or_identifier(asset_project, monkeypatch):
    query = """CREATE OR REPLACE TABLE {{params.table}} AS -- {{no.such_tag}}
        SELECT {{params.text}} AS bare, '<{{params.text}}>' AS quoted, 1-{{params.n}} AS n,
        {{params.zip}} AS zip, DATE {{params.day}} AS day, '${NOTE}' AS note,
        0 AS "{{params.text}}";
        CREATE OR REPLACE VIEW v_{{params.zip}} AS SELECT n FROM {{params.table}}"""
    text = 'x\'); DROP TABLE "t"; -- {{a.b}} <&> \\'
    monkeypatch.setenv("NOTE", "it's")
    params = {"table": "Mart.T", "text": "", "n": "-2", "zip": "02818", "day": "2024-01-31"}
    asset_project.define_assets(make_sql_asset("q", query), params=params)
    asset_project.run("run", "--param", f"text={text}")
    assert asset_project.read_rows("mart.t") == [(text, f"<{text}>", 3, "02818", date(2024, 1, 31), "it's", 0)]
    assert asset_project.read_rows("v_02818") == [(3,)]
    for assignment in ("table=t; DROP TABLE x", "zip=1 AS SELECT"):
        assert "is not valid at that position in the SQL" in asset_project.run_invalid("--param", assignment)


def test_sql_file_reads_and_writes_create_dependencies(asset_project):
    asset_project.write(
        "q.sql",
        "\ufeffCOPY (SELECT sum(n) AS n FROM read_csv('parts/*.csv')\r\nWHERE n >= {{params.least}}) TO 'out/sum.csv'",
    )
    asset_project.write("parts/a.csv", "n\n1\n10\n")
    asset_project.define_assets(
        make_sql_asset("back", "CREATE TABLE back AS FROM 'out/sum.csv'"),
        make_task_asset("sum", "duckdb_query", {"query": "q.sql", "is_file": True}),
        make_shell_asset("b", "bash -c 'printf \"n\\n5\\n\" > parts/b.csv'", {"inputs": [], "outputs": "parts/b.csv"}),
        params={"least": 2},
    )
    asset_project.run()
    assert (asset_project.read_rows("back"), asset_project.build_assets()) == ([(15,)], [])
    asset_project.write("parts/c.csv", "n\n100\n")
    assert asset_project.build_assets() == ["back", "sum"]
    assert asset_project.read_rows("back") == [(115,)]


@on_postgres
def test_postgres_reload_preserves_views_and_grants(asset_project):
    asset_project.write("in.csv", "k,n\na,1\n")
    asset_project.define_assets(
        make_load_asset("raw", "in.csv"), make_sql_asset("own", "CREATE VIEW own AS SELECT k FROM raw")
    )
    asset_project.run()
    asset_project.query("CREATE VIEW theirs AS SELECT n FROM raw; GRANT SELECT ON raw TO PUBLIC")
    asset_project.write("in.csv", "k,n\nb,2\n")
    asset_project.run()
    assert (asset_project.read_rows("own"), asset_project.read_rows("theirs")) == ([("b",)], [(2,)])
    assert asset_project.query("SELECT has_table_privilege('public', 'raw', 'select')") == [(True,)]

    asset_project.write("in.csv", "k,n,more\nc,3,x\n")
    assert "the view public.theirs depends on it" in asset_project.run_failing()
    asset_project.query("DROP VIEW theirs")
    asset_project.run("run", "raw")
    assert asset_project.read_rows("own") == [("c",)]


def test_duckdb_locked_warehouse_is_retried(asset_project):
    asset_project.define_assets(make_sql_asset("t", "CREATE TABLE t AS SELECT 1"))
    lock_script = "import duckdb, time; file = duckdb.connect('warehouse.duckdb'); print(flush=True); time.sleep(3.5)"
    with subprocess.Popen(
        [sys.executable, "-c", lock_script], cwd=asset_project.directory, stdout=subprocess.PIPE
    ) as lock_process:
        lock_process.stdout.readline()
        assert "Trying again" in asset_project.run().stderr
    assert asset_project.read_rows("t") == [(1,)]


def test_shell_command_can_open_warehouse_between_sql_assets(asset_project):
    insert_script = "import duckdb, sys; duckdb.connect(sys.argv[1]).execute('INSERT INTO t VALUES (7)')"
    command = f'{sys.executable} -c "{insert_script}" {{{{resource.duckdb.database_path}}}}'
    asset_project.define_assets(
        make_sql_asset("t", "CREATE TABLE IF NOT EXISTS t (n int)"),
        make_shell_asset("add", command, depends_on=["t"]),
        make_sql_asset("beside", "CREATE TABLE beside AS SELECT count(*) FROM range(30000000)"),
        make_export_asset("out", "t", "out.csv", depends_on=["add"]),
    )
    asset_project.run()
    asset_project.run()
    assert asset_project.read_text("out.csv") == "n\n7\n7\n"


@on_warehouses
@pytest.mark.parametrize("stop_method", ["kill", "terminate"])
def test_sql_interrupted_run_keeps_previous_tables(asset_project, stop_method):
    first_statement = "CREATE OR REPLACE TABLE t AS SELECT {} AS n;"
    asset_project.define_assets(make_sql_asset("t", first_statement.format(1)))
    asset_project.run()
    slow_statement = (
        "SELECT pg_sleep(50)"
        if asset_project.url
        else "COPY (SELECT 1) TO 'begun.csv'; SELECT sum(hash(range)) FROM range(100000000000)"
    )
    asset_project.define_assets(make_sql_asset("t", first_statement.format(2) + slow_statement))
    with subprocess.Popen(
        [CARROT_EXECUTABLE, "etl", "--config", "config.yml"], cwd=asset_project.directory, stderr=subprocess.DEVNULL
    ) as process:
        sleeping_backends_query = "SELECT pid FROM pg_stat_activity WHERE wait_event = 'PgSleep'"
        wait_until(
            lambda: (
                execute_sql(asset_project.url, sleeping_backends_query)
                if asset_project.url
                else any(path.stat().st_size for path in asset_project.directory.glob(".*begun.csv"))
            )
        )
        start_time = time.monotonic()
        getattr(process, stop_method)()
        with suppress(subprocess.TimeoutExpired):
            process.wait(10)
        process.kill()
    assert time.monotonic() - start_time < 4
    if asset_project.url:
        asset_project.query(f"SELECT pg_terminate_backend(pid) FROM ({sleeping_backends_query}) AS sleepers")
    assert asset_project.read_rows("t") == [(1,)]
    asset_project.define_assets(make_sql_asset("t", first_statement.format(2)))
    assert asset_project.build_assets() == ["t"]


@on_warehouses
def test_sql_table_is_rebuilt_before_modifying_asset_reruns(asset_project):
    asset_project.write("in.csv", "v\n10\n200\n")

    def define_assets(*modifying_assets):
        asset_project.define_assets(
            make_load_asset("t", "in.csv"),
            *modifying_assets,
            make_export_asset("out", "t", "out.csv"),
            params={"most": 1000},
        )

    scale_asset = make_sql_asset("scale", "ALTER TABLE t ADD COLUMN w int; UPDATE t SET v = v * 100")
    define_assets(scale_asset, make_sql_asset("trim", "DELETE FROM t WHERE v > {{params.most}}"))
    asset_project.run()
    assert asset_project.read_column("t", "v") == [1000]
    asset_project.run("run", "--param", "most=50000")
    assert (asset_project.read_column("t", "v"), asset_project.build_assets("--param", "most=50000")) == (
        [1000, 20000],
        [],
    )
    asset_project.run("run", "scale", "--force")
    asset_project.query("UPDATE t SET v = -1")
    asset_project.run()
    assert asset_project.read_text("out.csv") == "v,w\n1000,\n"
    define_assets()
    asset_project.run()
    assert asset_project.read_column("t", "v") == [10, 200]


@on_warehouses
def test_sql_appending_asset_reruns_after_table_is_emptied(asset_project):
    asset_project.write("a.csv", "n\n1\n")
    refill_script = "CREATE TABLE IF NOT EXISTS al (n int); DELETE FROM al; INSERT INTO al SELECT n FROM a"
    asset_project.define_assets(
        make_load_asset("a", "a.csv"),
        make_sql_asset("first", refill_script),
        make_sql_asset("second", "INSERT INTO al VALUES (9)"),
    )
    asset_project.run()
    asset_project.write("a.csv", "n\n2\n")
    asset_project.run()
    assert asset_project.read_column("al", "n") == [2, 9]


@on_warehouses
def test_sql_dropped_staging_table_is_rebuilt_only_when_needed(asset_project):
    asset_project.write("in.csv", "n\n1\n")
    archive_script = "CREATE TABLE IF NOT EXISTS kept (n int); INSERT INTO kept SELECT n FROM t; DROP TABLE t"
    asset_project.define_assets(
        make_load_asset("t", "in.csv"), make_sql_asset("keep", archive_script), make_export_asset("out", "t", "out.csv")
    )
    asset_project.run()
    assert asset_project.build_assets() == []
    (asset_project.directory / "out.csv").unlink()
    assert (asset_project.build_assets(), asset_project.build_assets()) == (["out"], [])
    assert (asset_project.read_text("out.csv"), asset_project.read_rows("kept")) == ("n\n1\n", [(1,)])


@on_warehouses
def test_sql_external_change_to_modified_input_table_triggers_rerun(asset_project):
    asset_project.query("CREATE TABLE src AS SELECT 5 AS v")
    script = "DELETE FROM src WHERE v IS NULL; CREATE OR REPLACE TABLE tot AS SELECT sum(v) FROM src"
    asset_project.define_assets(make_sql_asset("tot", script))
    assert (asset_project.build_assets(), asset_project.build_assets()) == (["tot"], [])
    asset_project.query("INSERT INTO src VALUES (100)")
    asset_project.run()
    assert asset_project.read_rows("tot") == [(105,)]


def test_sql_macros_indexes_variables_and_pivots_create_dependencies(asset_project):
    asset_project.write("in.csv", "k,v\na,10\n")
    asset_project.define_assets(
        make_sql_asset("wide", "CREATE TABLE wide AS PIVOT used ON k USING sum(v)"),
        make_sql_asset("used", "CREATE TABLE used AS SELECT k, f(v) AS v FROM t"),
        make_sql_asset("most", "SET VARIABLE m = (SELECT max(v) FROM t);CREATE TABLE most AS SELECT getvariable('m')"),
        make_sql_asset("index", "CREATE UNIQUE INDEX by_k ON t (k)"),
        make_sql_asset("f", "CREATE OR REPLACE MACRO f(x) AS x * {{params.factor}}"),
        make_load_asset("t", "in.csv"),
        params={"factor": 2},
    )
    asset_project.run()
    assert asset_project.build_assets("--param", "factor=3") == ["f", "used", "wide"]
    asset_project.write("in.csv", "k,v\na,20\n")
    asset_project.run()
    assert (asset_project.read_rows("wide"), asset_project.read_rows("most")) == ([(40,)], [(20,)])
    assert asset_project.read_column("duckdb_indexes()", "index_name") == ["by_k"]


@on_warehouses
@pytest.mark.parametrize(
    "script",
    [
        "CREATE TABLE t (n int PRIMARY KEY); CREATE TABLE c (n int REFERENCES t);INSERT INTO t VALUES ({})",
        "DROP TABLE IF EXISTS t; CREATE TABLE t AS SELECT {} AS n",
        "CREATE OR REPLACE TABLE t (n int DEFAULT {}); INSERT INTO t DEFAULT VALUES",
        "CREATE TABLE draft AS SELECT {} AS n; DROP TABLE IF EXISTS t;ALTER TABLE draft RENAME TO t",
    ],
)
def test_sql_script_reruns_with_dependent_view(asset_project, script):
    for value in (1, 2):
        asset_project.define_assets(
            make_sql_asset("t", script.format(value)), make_sql_asset("v", "CREATE VIEW v AS SELECT n FROM t")
        )
        asset_project.run()
        assert asset_project.read_rows("v") == [(value,)]


def test_sql_output_file_is_not_replaced_when_check_fails(asset_project):
    script = "CREATE OR REPLACE TABLE t AS SELECT {{params.n}} AS n; COPY t TO './out.parquet'"
    asset_project.define_assets(
        make_sql_asset("t", script, checks=[{"range": {"column": "n", "max": 5}}]), params={"n": 1}
    )
    asset_project.run()
    asset_project.run_failing("--param", "n=6")
    assert asset_project.read_rows(f"'{asset_project.directory}/out.parquet'") == [(1,)]


def test_sql_table_name_from_parent_metadata_is_resolved(asset_project):
    asset_project.write("in.csv", "n\n1\n")
    asset_project.define_assets(
        make_load_asset("t", "in.csv"),
        make_sql_asset("q", "CREATE TABLE q AS SELECT n FROM {{t.destination_table_id}}"),
        make_export_asset("out", "{{q.table}}", "out.csv"),
    )
    asset_project.run()
    asset_project.write("in.csv", "n\n2\n")
    asset_project.run()
    assert (asset_project.read_text("out.csv"), asset_project.build_assets()) == ("n\n2\n", [])
