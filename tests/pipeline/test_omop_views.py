"""SQL assets read the OMOP output through views."""

import pytest

from tests.support.asset_project import make_export_asset, make_sql_asset, on_warehouses

COUNTS_QUERY = """CREATE OR REPLACE TABLE counts AS SELECT count(*) AS n, min(condition_start_date) AS day
    FROM {0}person JOIN {0}condition_occurrence USING (person_id)"""


@on_warehouses
@pytest.mark.parametrize("target", ["directory", "other database", "same database"])
def test_sql_asset_reads_omop_output_from_each_target(asset_project, target):
    asset_project.run_cli("init", ".")
    destination = {"directory": "omop", "other database": "other.duckdb"}.get(
        target, asset_project.url or "warehouse.duckdb"
    )
    transform = {"data": {"input": "dumps", "rules": "rules.json", "output": destination}}
    assets = [
        make_sql_asset("counts", COUNTS_QUERY.format(""), depends_on=["omop"]),
        make_sql_asset("deaths", "CREATE VIEW deaths AS SELECT count(*) AS n FROM omop.death"),
        make_export_asset("ids", "omop.person_ids", "ids.csv"),
    ]
    if target == "same database":
        assets.append(make_sql_asset("direct", "CREATE TABLE direct AS SELECT count(*) AS n FROM cdm.person"))
    asset_project.define_assets(*assets, transform=transform)
    asset_project.run()
    [(count, day)] = asset_project.read_rows("counts")
    assert count > 0 and day.year > 2000
    assert asset_project.read_rows("deaths") == [(0,)]
    header, *id_lines = asset_project.read_text("ids.csv").splitlines()
    patient_lines = asset_project.read_text("dumps/2024-01/patients.csv").splitlines()[1:]
    assert header == "source_subject,target_subject"
    assert sorted(line.split(",")[0] for line in id_lines) == sorted(line.split(",")[0] for line in patient_lines)
    assert set(asset_project.build_assets()) <= {"omop"}
    assert asset_project.build_assets() == []

    header, first_row, *_ = asset_project.read_text("dumps/2024-01/diagnoses.csv").splitlines()
    asset_project.write("dumps/2024-02/diagnoses.csv", f"{header}\n{first_row.replace('202', '199')}\n")
    assert "counts" in asset_project.build_assets()
    [(new_count, new_day)] = asset_project.read_rows("counts")
    assert (new_count, new_day.year < 2000) == (count + 1, True)
