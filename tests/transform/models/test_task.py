"""Tests of the `model` task: loading files, derived tables, constraints, indexes and ZIP code look-ups."""

import shutil
import zipfile
from datetime import date
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from tests.support.asset_project import AssetProject, make_sql_asset, make_task_asset, on_postgres, on_warehouses

READINGS_TABLE = {
    "columns": [{"site": "varchar(3)"}, {"day": "date"}, {"kelvin": "float"}],
    "primary_key": ["site", "day"],
}
MEDALLION_TABLES = {
    "bronze": READINGS_TABLE,
    "silver": {
        "create": {"type": "view", "from": "bronze"},
        "columns": ["day", {"area": {"source": "NULLIF(left(site, 1), 'x')"}}, {"C": {"source": "kelvin - 273"}}],
    },
    "gold": {
        "create": {"type": "materialized view", "from": "silver", "group by": ["area"]},
        "columns": ["area", {"mean": {"source": "avg(C)"}}, {"n": {"source": "count(*)"}}],
    },
}


def define_model(asset_project, tables, inputs, params=None, other_assets=(), checks=(), **domain_keys):
    """Write model.yml with `tables` in the domain `lab`, and a config whose asset `m` builds it."""
    asset_project.write("model.yml", yaml.safe_dump({"lab": {"tables": tables} | domain_keys}, sort_keys=False))
    task_params = {"registry": "model.yml", "inputs": inputs} | (params or {})
    asset_project.define_assets(make_task_asset("m", "model", task_params, checks=list(checks)), *other_assets)


def write_readings(asset_project, name, *rows):
    asset_project.write(f"in/{name}.csv", "\n".join(["site,day,kelvin", *rows, ""]))


def test_model_tutorial_gives_equal_gold_table_on_both_warehouses(tmp_path, postgres_server, shared_data):
    gold_rows = []
    for url in (None, postgres_server.create_database()):
        project = AssetProject(tmp_path / ("postgres" if url else "duckdb"), url)
        rows = ["02818,280.1", "02903,283.4", "20024,290", "99999,300", "20001,"]
        lines = [f"{row.split(',')[1]},2019-01-{day},{row[:5]}" for row in rows for day in (15, 16)]
        project.write("tmmx.csv", "\n".join(["tmmx,date,zcta", *lines]))
        params = {
            "registry": str(shared_data / "climate/example1_model.yml"),
            "domain": "tutorial",
            "inputs": {"bronze_temperature": "tmmx.csv"},
            "zip_table": str(shared_data / "climate/geonames_us_zips.csv"),
        }
        project.define_assets(make_task_asset("tutorial", "model", params))
        assert "2 for null group key" in project.run().stderr
        assert project.build_assets() == []
        assert project.read_rows("silver_temperature WHERE zcta = 2818", "DISTINCT city") == [("East Greenwich",)]
        assert project.read_rows("bronze_temperature")[0] == (280.1, date(2019, 1, 15), 2818)
        gold_rows.append(
            project.read_rows("gold_temperature_by_state", "us_state, date, t_span, t_mean_in_C, t_mean_in_F")
        )
    assert gold_rows[0] == gold_rows[1]
    assert gold_rows[0][2] == ("RI", date(2019, 1, 15), *map(pytest.approx, (3.3, 8.6, 47.48)))
    assert project.query("SELECT count(*) FROM pg_indexes WHERE indexname LIKE '%temperature%idx'") == [(8,)]


@on_warehouses
def test_model_changed_file_replaces_its_rows_and_refreshes_derived_tables(asset_project):
    write_readings(asset_project, "1", "a1,2024-01-01,274", "x1,2024-01-01,0")
    define_model(asset_project, MEDALLION_TABLES, {"bronze": "in/*.csv"}, schema="lab")
    tables = asset_project.run_for_results()["m"]["metadata"]["tables"]
    assert tables["lab.gold"] == {"rows": 1, "left_out": {"null group key": 1}}
    write_readings(asset_project, "2", "a2,2024-01-01,276", "b1,2024-01-01,283")
    asset_project.run()
    assert asset_project.read_rows("lab.gold") == [("a", 2.0, 2), ("b", 10.0, 1)]
    write_readings(asset_project, "1", "a1,2024-01-02,278")
    asset_project.run()
    assert asset_project.read_rows("lab.gold") == [("a", 4.0, 2), ("b", 10.0, 1)]

    (asset_project.directory / "in/2.csv").rename(asset_project.directory / "in/3.csv")
    (asset_project.directory / "in/1.csv").unlink()
    shutil.rmtree(asset_project.directory / ".carrot")
    asset_project.query("DELETE FROM lab.bronze")
    asset_project.run()
    assert asset_project.read_column("lab.bronze", "site") == ["a1", "a2", "b1"]
    define_model(asset_project, MEDALLION_TABLES, {"bronze": "in/*.csv"}, {"write_mode": "w"}, schema="lab")
    asset_project.run()
    assert (asset_project.read_rows("lab.gold"), asset_project.build_assets()) == ([("a", 3.0, 1), ("b", 10.0, 1)], [])


@on_warehouses
def test_model_edit_keeps_rows_of_deleted_files(asset_project):
    write_readings(asset_project, "1", "a1,2024-01-01,274")
    asset_project.write("in/2.csv", "site,day,kelvin,note\nb1,2024-01-01,283,NA\n")
    dependent_assets = [make_sql_asset("v", "CREATE VIEW v AS SELECT area FROM gold")]
    define_model(asset_project, MEDALLION_TABLES, {"bronze": "in/1.csv"}, other_assets=dependent_assets)
    asset_project.run()
    tables_with_description = MEDALLION_TABLES | {"bronze": READINGS_TABLE | {"description": "As measured"}}
    define_model(asset_project, tables_with_description, {"bronze": "in/1.csv"}, other_assets=dependent_assets)
    assert asset_project.build_assets() == []
    (asset_project.directory / "in/1.csv").unlink()
    tables_with_new_column = MEDALLION_TABLES | {
        "bronze": READINGS_TABLE | {"columns": [*READINGS_TABLE["columns"], "note"]}
    }
    define_model(asset_project, tables_with_new_column, {"bronze": "in/2.csv"}, other_assets=dependent_assets)
    assert "in/1.csv was deleted or changed" in asset_project.run().stderr
    assert asset_project.read_rows("bronze", "site, note") == [("a1", None), ("b1", "NA")]
    assert asset_project.read_rows("v") == [("a",), ("b",)]


@on_warehouses
def test_model_invalid_file_or_failed_check_leaves_tables_unchanged(asset_project):
    write_readings(asset_project, "1", "a1,2024-01-01,274")
    checks = [{"table": "gold", "range": {"column": "mean", "max": 60}}]
    define_model(asset_project, MEDALLION_TABLES, {"bronze": "in/*.csv"}, checks=checks, schema="lab")
    asset_project.run()
    for row, expected_message in {
        "a1,2024-01-01,275": "site, day, as in in/1.csv, row 2 and in/2.csv, row 3",
        ",2024-01-01,275": "have a null in the primary key site, day, as in in/2.csv, row 3",
        "a3,2024-01-01,Smith": "in/2.csv, row 3, column 'kelvin': this value is not a number",
        "a3,2024-02-30,1": "column 'day': this value is not a date",
        "Smith,2024-01-01,1": "more than 3 characters",
        "a3,2024-01-01,999": "the check range failed",
    }.items():
        write_readings(asset_project, "2", "b1,2024-01-01,283", row)
        stderr = asset_project.run_failing()
        assert expected_message in stderr
        assert "Smith" not in stderr
        assert asset_project.read_column("lab.bronze", "site") == ["a1"]
        assert asset_project.read_rows("lab.gold") == [("a", 1.0, 1)]


PARENT_CHILD_TABLES = {
    "people": {
        "columns": [{"id": "int"}, "name"],
        "primary_key": ["id"],
        "invalid.records": {"action": "IGNORE"},
        "children": {
            "stays": {
                "columns": [{"day": "date"}, "ward"],
                "primary_key": ["id", "day"],
                "invalid.records": {"action": "INSERT", "target": {"schema": "$schema.audit"}},
            }
        },
    }
}


@on_warehouses
def test_model_invalid_records_are_audited_and_revalidated_on_file_change(asset_project):
    asset_project.write("people.csv", "id,name\n1,first\n1,second\nNA,none\n")
    asset_project.write("stays.csv", "id,day,ward\n1,2024-01-01,A\n1,2024-01-01,B\n2,2024-01-01,C\n1,,D\n")
    define_model(
        asset_project, PARENT_CHILD_TABLES, {"people": "people.csv", "stays": "stays.csv"}, **{"schema.audit": "audit"}
    )
    assert "people: 1 for DUPLICATE, 1 for PRIMARY KEY" in asset_project.run().stderr
    assert (asset_project.read_rows("people"), asset_project.read_column("stays", "ward")) == ([(1, "first")], ["A"])
    assert asset_project.read_rows("audit.stays", "ward, reason, source_file, source_row") == [
        ("B", "DUPLICATE", "stays.csv", 3),
        ("C", "FOREIGN KEY", "stays.csv", 4),
        ("D", "PRIMARY KEY", "stays.csv", 5),
    ]
    asset_project.write("people.csv", "id,name\n2,late\n")
    asset_project.run()
    assert asset_project.read_column("stays", "ward") == ["C"]
    assert asset_project.read_column("audit.stays WHERE reason = 'FOREIGN KEY'", "ward") == ["A", "B"]
    if asset_project.url:
        column_keys = asset_project.read_column("pg_constraint WHERE conrelid = 'stays'::regclass", "conname")
        assert column_keys == ["stays_pkey", "stays_to_people"]


@on_warehouses
def test_model_deleting_referenced_parent_row_fails(asset_project):
    tables = {"people": {"columns": [{"id": "int"}], "primary_key": "id", "children": {"stays": {"columns": ["ward"]}}}}
    asset_project.write("people.csv", "id\n1\n")
    asset_project.write("stays.csv", "id,ward\n1,A\n")
    define_model(asset_project, tables, {"people": "people.csv", "stays": "stays.csv"})
    asset_project.run()
    asset_project.write("people.csv", "id\n2\n1\n")
    asset_project.run()
    asset_project.write("people.csv", "id\n2\n")
    assert "stays: 1 rows have no row in people, as in stays.csv, row 2" in asset_project.run_failing()
    assert asset_project.read_column("people", "id") == [1, 2]


@on_warehouses
def test_model_column_sources_rename_generate_and_unpivot(asset_project):
    months = {
        "hard_linked": True,
        "columns": [
            {"month": {"type": "int", "source": {"type": "range", "values": [1, 2]}}},
            {"dose": {"type": "numeric(4,1)", "source": {"type": "multi_column", "pattern": "Dose {:02d}"}}},
        ],
        "primary_key": ["id", "month"],
    }
    columns = [
        {"id": {"type": "int", "source": {"type": "column", "column": "Patient ID"}}},
        {"record": "serial"},
        {"file": {"source": {"type": "file"}}},
        {"sex": {"source": 1}},
        {"dx[$n=1:2]": {"source": ["diag$n", "DX_$n"], "optional": True}},
        {"half": {"type": "int", "source": {"type": "generated", "code": "GENERATED ALWAYS AS (id / 2) STORED"}}},
        {"user": "varchar(9) NOT NULL DEFAULT 'Nobody'"},
        {"unused": {"source": "None"}},
    ]
    asset_project.write("in.csv", "Patient ID;S;dx_1;Dose 01;Dose 02\n7;F;E11;1,5;NA\n")
    define_model(
        asset_project,
        {"people": {"columns": columns, "primary_key": "id", "children": {"months": months}}},
        {"people": "in.csv"},
    )
    asset_project.run()
    assert asset_project.read_rows("people") == [(7, 1, "in.csv", "F", "E11", None, 3, "Nobody")]
    assert asset_project.read_rows("months") == [(1, Decimal("1.5"), 7), (2, None, 7)]


@on_warehouses
def test_model_derived_tables_support_select_join_and_subquery(asset_project):
    asset_project.query("CREATE TABLE sites AS SELECT 'a1' AS site, 'Leeds' AS town")
    tables = {
        "towns": {
            "create": {
                "type": "table",
                "select": "town, kelvin",
                "from": "bronze natural join public.sites",
                "populate": False,
            },
            "columns": [
                {"quality": "varchar(12) DEFAULT 'PASS'"},
                {"twice": {"type": "float", "source": {"type": "generated", "code": "kelvin * 2"}}},
            ],
            "primary_key": ["town"],
            "invalid.records": {"action": "insert"},
        },
        "years": {
            "create": {"type": "view", "from": "bronze", "nullable group by": ["site"]},
            "columns": [
                {"site": {"identifier": True}},
                {"ids": {"source": "count(DISTINCT {identifiers})"}},
                {"warm": {"source": {"select": "count(*)", "from": "bronze", "where": "kelvin > 280"}}},
            ],
        },
        "bronze": READINGS_TABLE,
    }
    write_readings(asset_project, "1", "a1,2024-01-01,274", "a1,2024-01-02,284", "b1,2024-01-01,1")
    define_model(asset_project, tables, {"bronze": "in/1.csv"})
    asset_project.run()
    assert asset_project.read_rows("towns") == [("Leeds", 274.0, "DUPLICATE", 548.0)]
    assert asset_project.read_rows("towns_audit", "kelvin, reason") == [(284.0, "DUPLICATE")]
    assert asset_project.read_rows("years") == [("a1", 1, 1), ("b1", 1, 0)]
    asset_project.query("UPDATE sites SET town = 'York'")
    asset_project.run()
    assert asset_project.read_column("towns", "town") == ["York"]


@on_warehouses
def test_model_zip_functions_read_geonames_archive(asset_project):
    lines = [
        "US\t02818\tEast Greenwich\tRhode Island\tRI",
        "PR\t00601\tAdjuntas\tAdjuntas\t001",
        "DE\t10115\tBerlin\tBerlin\tBE",
    ]
    with zipfile.ZipFile(asset_project.directory / "US.zip", "w") as archive:
        archive.writestr("readme.txt", "")
        archive.writestr("US.txt", "".join(line + "\t" * 7 + "\n" for line in lines))
    tables = {
        "homes": {"columns": ["zip"]},
        "starred": {
            "create": {"type": "view", "from": "homes", "select": "*"},
            "columns": [{"city": {"source": "zip_to_city(2020, zip)"}}],
        },
        "states": {
            "create": {"type": "table", "from": "homes", "group by": ["state"]},
            "columns": [
                {"state": {"source": "public.zip_to_state(2020, zip)"}},
                {"n": {"type": "int", "source": "count(*)"}},
            ],
        },
    }
    asset_project.write("in.csv", "02818-1234\n601\n10115\n2818\n")
    define_model(asset_project, tables, {"homes": "in.csv"}, {"zip_table": "US.zip"}, header=False)
    asset_project.run()
    assert asset_project.read_rows("states") == [("PR", 1), ("RI", 2)]
    assert asset_project.read_rows("starred")[:2] == [("02818-1234", "East Greenwich"), ("10115", None)]


@on_warehouses
def test_model_parquet_input_is_converted_to_declared_types(asset_project):
    rows = {
        "SITE": pa.array(["007"]).dictionary_encode(),
        "day": ["2024-01-31"],
        "kelvin": pa.array([0.1], pa.float32()),
    }
    pq.write_table(pa.table(rows), asset_project.directory / "1.parquet")
    pq.write_table(
        pa.table({"site": [8], "day": [date(2024, 2, 1)], "kelvin": [0.3]}), asset_project.directory / "2.parquet"
    )
    define_model(asset_project, {"bronze": READINGS_TABLE}, {"bronze": ["1.parquet", "2.parquet"]})
    asset_project.run()
    assert asset_project.read_rows("bronze") == [("007", date(2024, 1, 31), 0.1), ("8", date(2024, 2, 1), 0.3)]


@on_postgres
@pytest.mark.parametrize(
    ("policy", "expected_indexes"),
    [("explicit", []), ("selected", ["t_zip_code_idx"]), ("all", ["t_other_idx", "t_zip_code_idx"])],
)
def test_model_index_policy_selects_indexed_columns(asset_project, policy, expected_indexes):
    columns = ["zip_code", "other", {"name": "text"}, {"state": {"index": False}}, {"asked": {"index": "own_name"}}]
    indices = {"pair": {"columns": ["other", "state"], "unique": False, "include": "asked"}}
    define_model(asset_project, {"t": {"columns": columns, "indices": indices}}, {}, index=policy)
    asset_project.run()
    asset_project.run("run", "--force")
    index_rows = asset_project.read_rows(
        "pg_indexes WHERE tablename = 't' AND indexdef NOT LIKE '%UNIQUE%'", "indexname"
    )
    assert sorted(name for (name,) in index_rows) == sorted(["own_name", "t_pair_idx", *expected_indexes])


def make_tables_with_column(**column_keys):
    return {"bronze": {"columns": [{"a": column_keys}]}}


def make_tables_with_view(source="bronze", expression="1"):
    create = {"type": "view", "from": source}
    return {"bronze": READINGS_TABLE, "v": {"create": create, "columns": [{"a": {"source": expression}}]}}


@pytest.mark.parametrize(
    ("tables", "expected_message"),
    [
        (make_tables_with_column(source={"type": "compute", "code": "open('x', 'w')"}), "'compute' is not supported"),
        (make_tables_with_column(cast={"text": "{0}"}), "'cast' is not supported"),
        (make_tables_with_column(typ="int"), "Did you mean 'type'?"),
        (make_tables_with_column(type="int REFERENCES t"), "only NOT NULL"),
        (make_tables_with_column(type="int[]"), "arrays are not supported"),
        (
            make_tables_with_column(source={"type": "multi_column", "pattern": "a{}"}),
            "needs a column of the type `range`",
        ),
        ({"bronze": {"columns": [{"a": None, "type": "int"}]}}, "indented past the name"),
        ({"bronze": READINGS_TABLE | {"primary_key": "sit"}}, "Did you mean 'site'?"),
        ({"bronze": READINGS_TABLE | {"type": "view"}}, "Put it under `create`"),
        (make_tables_with_view(source=["a", "b"]), "several tables is not supported"),
        (make_tables_with_view(source="v"), "form a cycle"),
        (make_tables_with_view(expression="kelvn + 1"), "Did you mean 'kelvin'?"),
        (make_tables_with_view(expression="1; 2"), "no semicolon"),
        (make_tables_with_view(expression="(1 +"), "not valid SQL"),
        (make_tables_with_view(expression="to_char(kelvin, '999D9')"), "no DuckDB translation"),
    ],
)
def test_model_invalid_definition_is_rejected_with_location(asset_project, tables, expected_message):
    define_model(asset_project, tables, {})
    stderr = asset_project.run_invalid()
    assert expected_message in stderr
    assert "model.yml:" in stderr


@on_warehouses
def test_model_column_edits_keep_values_of_deleted_files(asset_project):
    def rebuild_with_columns(*columns):
        define_model(asset_project, {"b": {"columns": [{"id": "int"}, *columns]}}, {"b": "in/*.csv"})
        asset_project.run()
        return asset_project.read_rows("b")[0]

    asset_project.write("in/1.csv", first_content := "id,v,x,late\n1,abc,2.5,y\n")
    asset_project.write("in/2.csv", "id,v,x,late\n2,b,3,z\n")
    assert rebuild_with_columns("v", {"x": "float"}) == (1, "abc", 2.5)
    (asset_project.directory / "in/1.csv").unlink()
    assert rebuild_with_columns({"w": {"source": "V"}}, {"x": "int"}) == (1, "abc", 2)
    assert rebuild_with_columns() == (1,)
    assert rebuild_with_columns("v", {"x": "float"}, "late") == (1, "abc", 2.5, None)
    asset_project.write("in/1.csv", first_content)
    asset_project.write("in/copy.csv", first_content)
    assert rebuild_with_columns("v", {"x": "float"}, "late") == (1, "abc", 2.5, "y")
    (asset_project.directory / "in/copy.csv").unlink()
    asset_project.run()
    assert asset_project.read_column("b", "id") == [1, 2]
    asset_project.query("DROP TABLE carrot_rows_b")
    assert "carrot_rows_b is missing" in asset_project.run_failing()


@on_warehouses
def test_model_defaults_and_constraints_apply_to_loaded_and_derived_tables(asset_project):
    columns = [{"id": "int NOT NULL"}, {"x": "numeric(3,1)"}, {"u": "uuid DEFAULT gen_random_uuid()"}]
    derived = {"create": {"from": "b", "select": "id, x"}, "columns": [{"x": "int CHECK (x > 1)"}]}
    define_model(asset_project, {"b": {"columns": columns, "primary_key": "u"}, "g": derived}, {"b": "in.csv"})
    for row in ("1,2.4", "2,3.4"):
        asset_project.write("in.csv", f"id,x\n{row}\n")
        asset_project.run()
    assert asset_project.read_rows("g") == [(2, 3)]
    for row, expected_message in {
        ",2": "violate the NOT NULL constraint of column id, as in in.csv, row 2",
        "1,100": "row 2, column 'x': this value does not fit",
        "1,1": "g: 1 rows violate the CHECK constraint of column x",
    }.items():
        asset_project.write("in.csv", f"id,x\n{row}\n")
        assert expected_message in asset_project.run_failing()


@on_warehouses
def test_model_nullable_group_by_supports_subquery_and_zip_function(asset_project):
    asset_project.write("zips.csv", "zip,city,state\n02903,Providence,RI\n")
    asset_project.write("in.csv", "z\n2903\n29031234\nNA\n")
    columns = ["z", {"s": {"source": "zip_to_state(2020, z)"}}, {"n": {"source": {"select": "count(*)"}}}]
    grouped = {"create": {"type": "view", "from": "b", "nullable group by": "z"}, "columns": columns}
    define_model(
        asset_project, {"b": {"columns": [{"z": "float"}]}, "g": grouped}, {"b": "in.csv"}, {"zip_table": "zips.csv"}
    )
    asset_project.run()
    assert asset_project.read_rows("g", "s, n") == [("RI", 1), ("RI", 1), (None, 1)]


@on_warehouses
def test_model_child_table_can_be_added_and_removed(asset_project):
    parent = {"columns": [{"id": "int"}], "primary_key": "id"}
    asset_project.write("1.csv", "id,dx\n1,A\n")
    asset_project.write("2.csv", "id,dx\n2,B\n")
    define_model(asset_project, {"b": parent}, {"b": "1.csv"})
    asset_project.run()
    child = {"k": {"hard_linked": True, "columns": ["dx"]}}
    define_model(asset_project, {"b": parent | {"children": child}}, {"b": "2.csv"})
    asset_project.run()
    assert asset_project.read_column("k", "dx") == ["A", "B"]
    asset_project.write("2.csv", "id,dx\n3,C\n")
    define_model(asset_project, {"b": parent}, {"b": "2.csv"})
    asset_project.run()
    assert asset_project.read_column("b", "id") == [1, 3]


def define_zip_model(asset_project, zip_rows):
    """Define a model whose view `v` looks up three ZIP codes in a table of `zip_rows`. Return the project."""
    asset_project.write("zips.csv", f"zip,city,state\n{zip_rows}")
    asset_project.write("in.csv", "z\n02818\n02903\n10115\n")
    view_table = {"create": {"type": "view", "from": "b"}, "columns": ["z", {"s": {"source": "zip_to_state(2020, z)"}}]}
    define_model(asset_project, {"b": {"columns": ["z"]}, "v": view_table}, {"b": "in.csv"}, {"zip_table": "zips.csv"})
    return asset_project


@pytest.mark.parametrize("code", ["02818", "2818", "2818.0", "02818-1234", "028181234"])
def test_zip_table_accepts_each_code_format_and_counts_skipped_rows(asset_project, code):
    stderr = (
        define_zip_model(asset_project, f"02903,P,\n{code},E,ri\nO2903,P,RI\n02818,E,MA\n02903,P,RI\n").run().stderr
    )
    assert asset_project.read_rows("v") == [("02818", "RI"), ("02903", "RI"), ("10115", None)]
    assert "no ZIP code: 1, from row 4" in stderr
    assert "another state: 1, from row 5" in stderr


@pytest.mark.parametrize(
    ("zip_rows", "expected_message"),
    [
        ("", "has no row with a ZIP code"),
        ("02818,E,RI\n02903,P,R.I.\n", "row 3: its state is not a two-letter code"),
        ("02818,E,RI\n02903\n", "row 3: it has fewer fields"),
    ],
)
def test_zip_table_invalid_content_fails_with_row_number(asset_project, zip_rows, expected_message):
    assert expected_message in define_zip_model(asset_project, zip_rows).run_failing()


def test_model_deleted_input_file_is_named_in_warning(asset_project):
    old_path = asset_project.write("in/a.csv", "id\n1\n")
    define_model(asset_project, {"b": {"columns": ["id"]}}, {"b": "in/*.csv"})
    assert "were deleted" not in asset_project.run().stderr
    old_path.unlink()
    asset_project.write("in/a_v2.csv", "id\n2\n")
    assert "unless `write_mode` is `w`: in/a.csv." in asset_project.run().stderr
