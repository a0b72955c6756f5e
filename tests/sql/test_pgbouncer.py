"""Outputs, inputs and warehouses behind PgBouncer in transaction mode."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import psycopg2
import pytest

from carrot.sql.postgres_adapter import PostgresAdapter
from carrot.sql.postgres_parameters import parse_connection_url
from tests.support.asset_project import AssetProject, make_load_asset, make_sql_asset, make_task_asset
from tests.support.daemon import wait_until
from tests.support.pgbouncer import run_pgbouncer
from tests.support.postgres import execute_sql
from tests.support.rules import PEOPLE, make_events_in_year, write_clinic
from tests.support.targets import on_targets

POOL_SIZE = 2
# PgBouncer itself sets the excluded settings for each client.
SESSION_STATE_QUERY = """
SELECT name FROM pg_settings
WHERE source = 'session' AND name NOT IN ('application_name', 'client_encoding')
UNION ALL SELECT relname FROM pg_class WHERE relnamespace = pg_my_temp_schema()
UNION ALL SELECT name FROM pg_prepared_statements
UNION ALL SELECT locktype FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()
"""
MODEL = """\
hospital:
  tables:
    stays:
      columns: [{id: int}]
      primary_key: [id]
      invalid.records: {action: INSERT}
"""


@pytest.fixture(scope="module")
def get_pooled_url(postgres_server):
    with run_pgbouncer(postgres_server, POOL_SIZE) as get_pooled_url:
        yield get_pooled_url


def read_session_state(pooled_url):
    """Return the session state of all pooled connections. As a side effect, this opens all of them."""
    with ExitStack() as stack:
        state = []
        for _ in range(POOL_SIZE):
            connection = stack.enter_context(closing(psycopg2.connect(pooled_url)))
            stack.callback(connection.rollback)
            (cursor := connection.cursor()).execute(SESSION_STATE_QUERY)
            state += cursor.fetchall()
        return state


def set_nonstandard_defaults(url):
    database = url.rpartition("/")[2]
    execute_sql(url, f"ALTER DATABASE {database} SET extra_float_digits = -10")
    execute_sql(url, f"ALTER DATABASE {database} SET default_transaction_isolation = serializable")


@on_targets("postgres")
def test_omop_output_behind_pooler_loads_twice_and_leaves_no_state(project, get_pooled_url):
    pooled_url = get_pooled_url(project.url)
    assert read_session_state(pooled_url) == []
    write_clinic(project, output={"database": pooled_url}).run()
    assert read_session_state(pooled_url) == []
    # A changed person is merged through a temporary table.
    project.write_dump("d1", people=PEOPLE.replace("1980", "1981"), events=make_events_in_year(2021))
    project.run()
    project.run("check-tables")
    assert project.read_values("person", "year_of_birth") == ["1975", "1981"]
    dates = project.read_values("condition_occurrence", "condition_start_date")
    assert dates == ["2021-01-03", "2021-02-04"]
    assert read_session_state(pooled_url) == []


def test_database_input_behind_pooler_applies_time_zone(project, postgres_server, get_pooled_url):
    pooled_url = get_pooled_url(url := postgres_server.create_database())
    execute_sql(
        url,
        "CREATE TABLE people AS SELECT 'p1' AS id, 'F' AS sex, DATE '1980-01-02' AS born;"
        "CREATE TABLE events AS SELECT 'p1' AS id, 'A' AS code, "
        "TIMESTAMPTZ '2020-01-03 20:00Z' AS date",
    )
    write_clinic(project, input={"database": pooled_url, "time_zone": "Asia/Tokyo"}).run()
    times = project.read_values("condition_occurrence", "condition_start_datetime")
    assert times == ["2020-01-04 05:00:00"]
    assert read_session_state(pooled_url) == []


def test_warehouse_tasks_behind_pooler_run_twice_and_leave_no_state(tmp_path, postgres_server, get_pooled_url):
    project = AssetProject(tmp_path, get_pooled_url(postgres_server.create_database()))
    project.write("model.yml", MODEL)
    project.define_assets(
        make_load_asset("visits", "visits.csv"),
        make_task_asset("hospital", "model", {"registry": "model.yml", "inputs": {"stays": "visits.csv"}}),
        make_sql_asset("total", "CREATE OR REPLACE TABLE total AS SELECT count(*) AS n FROM visits, stays"),
    )
    project.write("visits.csv", "id\n1\n1\n")
    project.run()
    project.write("visits.csv", "id\n1\n1\n2\n")
    project.run()
    assert (project.read_rows("total"), read_session_state(project.url)) == ([(6,)], [])


@pytest.mark.parametrize(("last_statement", "status"), [("SELECT 1", 0), ("SELECT 1 / 0", 1)])
@pytest.mark.parametrize(
    "statement",
    [
        "SET search_path = pg_catalog",
        "SET work_mem = '9MB'",
        "SELECT set_config('work_mem', '9MB', false)",
        "SELECT pg_advisory_lock(1)",
        "CREATE TEMPORARY TABLE scratch (id int)",
        "CREATE TEMPORARY SEQUENCE numbers",
        "PREPARE lookup AS SELECT 1",
    ],
)
def test_sql_session_state_does_not_reach_other_clients(
    tmp_path, postgres_server, get_pooled_url, statement, last_statement, status
):
    project = AssetProject(tmp_path, get_pooled_url(postgres_server.create_database()))
    project.define_assets(make_sql_asset("script", f"{statement}; {last_statement}"))
    project.run(status=status)
    assert read_session_state(project.url) == []


def test_postgres_settings_apply_in_each_pooled_session(postgres_server, get_pooled_url):
    set_nonstandard_defaults(url := postgres_server.create_database())
    pooled_url = get_pooled_url(url)
    assert read_session_state(pooled_url) == []
    with closing(PostgresAdapter(parse_connection_url(pooled_url))) as database:
        rows = [database.query("SELECT pg_backend_pid(), 1 / 3::float8")[0] for _ in range(4)]
    assert len({pid for pid, _ in rows}) == POOL_SIZE
    assert {value for _, value in rows} == {1 / 3}


def test_postgres_lock_behind_pooler_blocks_until_commit(postgres_server, get_pooled_url):
    set_nonstandard_defaults(url := postgres_server.create_database())
    execute_sql(url, "CREATE TABLE writes (id int)")
    first, second = (PostgresAdapter(parse_connection_url(get_pooled_url(url))) for _ in range(2))

    def read_under_lock():
        second.acquire_lock("cdm")
        return second.query("TABLE writes")

    with ThreadPoolExecutor(1) as pool, closing(second), closing(first):
        first.acquire_lock("cdm")
        rows = pool.submit(read_under_lock)
        wait_until(lambda: execute_sql(url, "SELECT 1 FROM pg_locks WHERE NOT granted"))
        with first.transaction():
            first.query("INSERT INTO writes VALUES (1)")
        assert rows.result(timeout=30) == [(1,)]
