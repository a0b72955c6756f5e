"""Tests that a model's PostgreSQL expressions, listed in expressions.txt, give the same results on DuckDB."""

from decimal import Decimal
from pathlib import Path

import pytest
import yaml

from tests.support.asset_project import AssetProject, make_task_asset

EXPRESSIONS = Path(__file__).with_name("expressions.txt").read_text().splitlines()
COLUMN_TYPES = {
    **{"n": "int", "nothing": "int", "big": "bigint", "x": "float", "price": "numeric(5,2)"},
    **{"word": "text", "day": "date", "seen": "timestamp"},
}
INPUT_CSV = """n,nothing,big,x,price,word,day,seen
7,,9000000001,2.5,2.50,hello,2024-01-31,2024-01-31 10:20:30.25
5,,6,-0.5,-1.25,Big end,2023-01-01,2023-12-31 23:59:59
"""


def approximate_if_numeric(value):
    return pytest.approx(float(value)) if isinstance(value, Decimal | float) else value


def test_model_expressions_match_native_postgres_on_both_warehouses(tmp_path, postgres_server):
    columns = [{f"c{index}": {"source": expression}} for index, expression in enumerate(EXPRESSIONS)]
    tables = {
        "t": {"columns": [{name: data_type} for name, data_type in COLUMN_TYPES.items()]},
        "v": {"create": {"type": "view", "from": "t"}, "columns": ["n", *columns]},
    }
    rows_by_warehouse = []
    for url in (None, postgres_server.create_database()):
        project = AssetProject(tmp_path / ("postgres" if url else "duckdb"), url)
        project.write("model.yml", yaml.safe_dump({"d": {"tables": tables}}))
        project.write("in.csv", INPUT_CSV)
        project.define_assets(make_task_asset("m", "model", {"registry": "model.yml", "inputs": {"t": "in.csv"}}))
        project.run()
        rows_by_warehouse.append(project.query("SELECT * FROM v ORDER BY n"))
    # The last project is on PostgreSQL, which evaluates the original expressions as the reference.
    expected_rows = project.query(f"SELECT n, {', '.join(EXPRESSIONS)} FROM t ORDER BY n")
    mismatches = [
        (expression, value, expected)
        for rows in rows_by_warehouse
        for row, expected_row in zip(rows, expected_rows, strict=True)
        for expression, value, expected in zip(["n", *EXPRESSIONS], row, expected_row, strict=True)
        if (float(value) if isinstance(value, Decimal) else value) != approximate_if_numeric(expected)
    ]
    assert mismatches == []
