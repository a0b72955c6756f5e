"""`sql`: the tables that a query sees, the rows that it gives to mapping, and its errors."""

import gzip
import io
import signal
import subprocess
import sys
import zipfile

import polars as pl
import pytest

from tests.support.daemon import wait_until
from tests.support.rules import EVENTS, PEOPLE, make_person_rules, write_clinic
from tests.support.source_sql import (
    DIAGNOSES,
    JOIN_SQL,
    JOINED_CONDITIONS,
    STAYS,
    configure_query,
    read_conditions,
    read_summary,
    write_join_project,
)

SECRET = "zq7Xk93Lw"


def evaluate_expression(project, expression, values=("x",), field="value_as_string", **item_keys):
    """Return what `field` of `observation` gets from `expression`, for each of `values` in the column `v`."""
    project.write_dump("d1", people=PEOPLE, facts="".join(f'p1,"{value}"\n' for value in values).join(["id,v\n", ""]))
    project.write_rules(make_person_rules())
    mappings = {"person_id": "id", "observation_date": "day", field: "result"}
    query = {
        "sql": f"SELECT id, DATE '2020-01-01' AS day, {expression} AS result FROM facts",
        "observation": {"field_mappings": mappings, "constant_mappings": {"observation_concept_id": 1}},
    }
    status = item_keys.pop("status", 0)
    project.configure(sources={"results": query}, **item_keys)
    output = project.run(status=status).output
    return output if status else [row[field] for row in project.read_table("observation")]


def test_query_join_that_multiplies_rows_shows_in_summary(project):
    write_join_project(project, stays=STAYS + "s1,p1,2020-01-05\n").run()
    assert read_conditions(project) == sorted([*JOINED_CONDITIONS, ("p1", "2020-01-05", "A")])
    assert read_summary(project, "rows_in", "rows_out", "rows_read") == ("2", "3", "3")
    assert list(project.read_report("summary")[0])[-3:] == ["rows_filtered", "rows_in", "rows_out"]


def test_query_join_that_drops_all_rows_warns(project):
    output = write_join_project(project, JOIN_SQL + " WHERE code = 'Z'").run().output
    assert "the query returns no rows, from 2" in output


def write_binary(method_name):
    def serialize_table(text):
        content = io.BytesIO()
        getattr(pl.read_csv(text.encode(), try_parse_dates=True), method_name)(content)
        return content.getvalue()

    return serialize_table


@pytest.mark.parametrize(
    ("files", "settings"),
    [
        ({"Stays.csv.gz": gzip.compress(STAYS.encode())}, {}),
        ({"stays.xlsx": write_binary("write_excel")(STAYS)}, {}),
        ({"stays.parquet": write_binary("write_parquet")(STAYS)}, {}),
        ({"stays.csv": "Stay export\n\n STAY ;Id;Date\n s1 ;p1;2020-01-03\n\ns2;p2;2020-02-04\n"}, {}),
        ({"stays.csv": STAYS.partition("\n")[2]}, {"reader": {"column_names": ["stay", "id", "date"]}}),
        ({"stays.csv": "stay,id,date\ns1,p1,01/03/2020\ns2,p2,02/04/2020\n"}, {"reader": {"date_order": "mdy"}}),
        (
            {"a1.csv": "stay,id,date\ns1,p1,2020-01-03\n", "a2.csv": "date,id,stay\n2020-02-04,p2,s2\n"},
            {"files": ["a*.csv"]},
        ),
    ],
    ids=["gzip", "excel", "parquet", "title", "no header", "date order", "parts"],
)
def test_query_table_in_any_format_gives_same_records(project, files, settings):
    project.write_dump("d1", people=PEOPLE, diagnoses=DIAGNOSES)
    for name, content in files.items():
        project.write(f"dumps/d1/{name}", content)
    configure_query(project, sources={"stays": settings})
    project.run("validate")
    project.run()
    assert read_conditions(project) == JOINED_CONDITIONS


def test_query_in_zipped_dump_leaves_no_temporary_file(project):
    with zipfile.ZipFile(project.write("dumps/d1.zip", b""), "w") as archive:
        for name, text in {"people": PEOPLE, "stays": STAYS, "diagnoses": DIAGNOSES}.items():
            archive.writestr(f"export/{name}.csv", text)
    configure_query(project)
    project.run()
    assert read_conditions(project) == JOINED_CONDITIONS
    assert not [*project.directory.glob(".carrot/unpacked/*"), *project.directory.glob(".carrot/scratch/sql-*")]


def test_query_on_hook_output_joins_its_files(project):
    write_join_project(project, input={"input": "dumps", "output": "copies", "bash": "cp {input} {output}"}).run()
    assert read_conditions(project) == JOINED_CONDITIONS


def test_query_with_name_of_its_file_reads_that_file(project):
    sql = "SELECT events.* FROM events JOIN people USING (id) WHERE sex = 'F'"
    write_clinic(project, events=EVENTS, sources={"events.csv": {"sql": sql}}).run()
    assert read_conditions(project) == JOINED_CONDITIONS[:1]
    assert len(project.read_table("person")) == 2


@pytest.mark.parametrize(
    ("suffix", "expected_days"),
    [("", [1, 2, 3, 4]), (" ORDER BY code DESC; -- B first", [2, 4, 1, 3]), (" ORDER BY date DESC LIMIT 2", [4, 3])],
)
def test_query_rows_follow_order_by_and_then_first_table(project, suffix, expected_days):
    diagnoses = "stay,code,date\ns9,A,2020-01-01\nx,B,2020-01-02\ns9,A,2020-01-03\ns1,B,2020-01-04\n"
    stays = "stay\n" + "".join(f"s{number}\n" for number in range(5000))
    sql = f"SELECT 'p1' AS id, code, date FROM diagnoses LEFT JOIN stays USING (stay){suffix}"
    write_join_project(project, sql, stays=stays, diagnoses=diagnoses).run()
    rows = sorted(project.read_table("condition_occurrence"), key=lambda row: int(row["condition_occurrence_id"]))
    assert [int(row["condition_start_date"][-2:]) for row in rows] == expected_days


@pytest.mark.parametrize(
    ("expression", "field", "expected"),
    [
        ("9007199254740993", "value_as_string", "9007199254740993"),
        ("sum(2) OVER ()", "value_as_string", "2"),
        ("1 = 1", "value_as_string", "true"),
        ("TIMESTAMP '2020-02-01 10:00:00'", "value_as_string", "2020-02-01 10:00:00"),
        ("TIMESTAMPTZ '2020-02-01 10:00:00.5+01'", "observation_datetime", "2020-02-01 09:00:00"),
        ("1.234", "value_as_number", "1.234"),
        ("1234 / 1000", "value_as_number", "1.234"),
        ("NULL", "value_as_number", ""),
    ],
)
def test_query_typed_column_ignores_text_conventions(project, expression, field, expected):
    assert evaluate_expression(project, expression, field=field, decimal_mark=",", date_order="mdy") == [expected]


@pytest.mark.parametrize(
    ("expression", "options", "expected_by_value"),
    [
        ("v IS NULL", {}, {"": "true", " ": "true", "NULL": "true", "null": "false"}),
        ("parse_date(v)", {}, {"3 Feb 2020": "2020-02-03", "2020": "", "9999-12-31": "", "soon": "", "": ""}),
        ("parse_datetime(v)", {"date_order": "mdy"}, {"02/03/2020 1:05 PM": "2020-02-03 13:05:00"}),
        ("parse_date(v)", {"date_format": "%d%m%y", "max_two_digit_year": 2030}, {"030231": "1931-02-03"}),
        ("parse_number(v) * 2", {}, {"1.025": "2.05", "1 000": "2000", "<5": "", "5 mg": "", "nan": "", "": ""}),
        ("parse_number(v) * 2", {"decimal_mark": ","}, {"1.025": "2050", "2,5": "5"}),
    ],
)
def test_query_functions_parse_like_mapping(project, expression, options, expected_by_value):
    assert evaluate_expression(project, expression, expected_by_value, **options) == list(expected_by_value.values())


@pytest.mark.parametrize(
    ("expression", "value", "expected"),
    [
        ("parse_date(v)", "01/02/2020", "Set `date_order`"),
        ("parse_date(v)", "3-Feb-20", "two-digit years"),
        ("parse_number(v)", "1,234", "Set `decimal_mark`"),
        ("\nCAST(v AS INTEGER)", SECRET, "line 2: a value cannot be converted"),
        ("strptime(v, '%Y')", SECRET, "a function does not accept"),
        ("error(v)", SECRET, "a function does not accept"),
        ("[v]", SECRET, "has the type VARCHAR[]"),
    ],
)
def test_query_runtime_error_fails_dump_and_quotes_no_value(project, expression, value, expected):
    output = evaluate_expression(project, expression, [value], status=1)
    assert expected in output
    assert "`sql` of results" in output
    assert value not in output
    assert not any(value.encode() in path.read_bytes() for path in project.directory.glob(".carrot/**/*.*"))


def test_query_error_after_first_batch_quotes_no_value(project):
    output = evaluate_expression(project, "v::INTEGER", ["1"] * 300_000 + [SECRET], status=1)
    assert "a value cannot be converted" in output
    assert SECRET not in output


@pytest.mark.parametrize("command", ["run", "validate"])
@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("SELECT *\nFROM stays WHERE WHERE", "`sql` of events.csv, line 2: syntax error"),
        ("SELECT id, date,\ncodes FROM stays, diagnoses", 'line 2: Referenced column "codes" not found'),
        ("SELECT id, date, uper(id) AS code FROM stays", "uper does not exist"),
        ("SELECT id, date, id AS codes FROM stays", "no column 'code', which the rules read. Did you mean 'codes'?"),
        ("SELECT *, 'A' AS code FROM stays a, stays b", "2 columns named 'id'"),
        (JOIN_SQL.replace("stays", "stay"), "but no stay. The query events.csv (config.yml:9)"),
        ("SELECT 1", "reads no table of the dump"),
        ("FROM read_csv('dumps/d1/stays.csv')", "read_csv is not allowed"),
    ],
)
def test_query_invalid_for_headers_fails_with_config_line(project, command, sql, expected):
    result = write_join_project(project, sql).run(command, status=None)
    assert result.exit_code
    assert expected in result.output
    assert "config.yml:9" in result.output
    assert not project.read_table("person")


@pytest.mark.parametrize(
    ("item_keys", "expected"),
    [
        ({"sources": {"stays": {"sql": "FROM people"}}}, "stays is another query"),
        ({"sources": {"unread": {"sql": "FROM people"}}}, "`sql` under `sources.unread` has no effect"),
        ({"sources": {"events.csv": {"files": ["a*"]}}}, "events.csv is a query"),
        ({"reference_tables": {"stays": "missing.csv"}}, "missing.csv, which is not a file"),
        (
            {"sources": {"stays": {"reader": {"date_order": "dmy"}}, "diagnoses": {"reader": {"date_order": "mdy"}}}},
            "set `date_order` to different values",
        ),
    ],
)
def test_query_invalid_setting_is_config_error(project, item_keys, expected):
    assert expected in write_join_project(project, **item_keys).run(status=2).output


@pytest.mark.parametrize(
    ("stays", "expected"),
    [
        (STAYS + "s3,p1\n", "stays.csv, row 4: it has fewer fields"),
        ("stay,id,date,ID\ns1,p1,2020-01-03,p1\n", "columns 2 and 4"),
        (f"s1,{SECRET},2020-01-03\n", "set `header_row`"),
    ],
)
def test_query_malformed_table_fails_dump(project, stays, expected):
    output = write_join_project(project, stays=stays).run(status=1).output
    assert expected in output
    assert SECRET not in output


def test_query_result_larger_than_memory_limit_spills_in_state_directory(project, monkeypatch):
    from carrot.sql import sandbox

    monkeypatch.setitem(sandbox.CONNECTION_SETTINGS, "memory_limit", "40MB")
    spilled_paths, stream_query = [], sandbox.SqlSandbox.stream_query

    def record_spill_files(self, *arguments):
        spilled_paths.extend(project.directory.glob(".carrot/scratch/sql-*/*/*"))
        return stream_query(self, *arguments)

    monkeypatch.setattr(sandbox.SqlSandbox, "stream_query", record_spill_files)
    diagnoses = "stay,code,note\n" + "".join(f"s1,A,{number:0300}\n" for number in range(200_000))
    write_join_project(project, JOIN_SQL + " WHERE note LIKE '%99999'", diagnoses=diagnoses).run()
    assert len(read_conditions(project)) == 2
    assert spilled_paths
    assert not spilled_paths[0].parents[1].exists()


@pytest.mark.parametrize("is_only_job", [False, True])
def test_endless_query_stops_on_one_sigint_and_deletes_spill_directory(project, is_only_job):
    write_join_project(project)
    if is_only_job:
        project.run()
    configure_query(project, JOIN_SQL + ", (SELECT max(hash(range)) AS m FROM range(900000000000)) WHERE m > 1")
    command = [sys.executable, "-m", "carrot", "etl", "--config", "config.yml"]
    with subprocess.Popen(command, cwd=project.directory, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_until(lambda: list(project.directory.glob(".carrot/scratch/sql-*")))
            process.send_signal(signal.SIGINT)
            assert process.wait(timeout=20) == 1
            assert "Stopped before the end" in process.stderr.read()
        finally:
            process.kill()
    assert not list(project.directory.glob(".carrot/scratch/sql-*"))


def list_imported_libraries(project):
    script = (
        "import sys; from carrot.cli.main import main; main(['etl', '--config', 'config.yml'], standalone_mode=False); "
        "print('Imported:', *sorted({'duckdb', 'sqlglot'} & set(sys.modules)))"
    )
    result = subprocess.run([sys.executable, "-c", script], cwd=project.directory, capture_output=True, text=True)
    return result.stdout.split("Imported:")[1].split()


def test_run_without_sql_imports_no_sql_library(project):
    assert list_imported_libraries(write_clinic(project)) == []


def test_run_with_sql_and_nothing_to_do_imports_no_sql_library(project):
    project.write("codes.csv", "code\nA\n")
    sources = {"people.csv": {"where": "sex NOT IN (FROM codes)"}}
    write_join_project(project, sources=sources, reference_tables={"codes": "codes.csv"}).run()
    assert list_imported_libraries(project) == []
