"""Check that two directories of CDM tables have the same content, whatever their ids and row order.

python -m benchmarks.cdm_comparison DIRECTORY OTHER_DIRECTORY
"""

from pathlib import Path

import click
import duckdb

from carrot.omop.cdm import DOMAINS_BY_TABLE

# Each table follows those that it refers to.
TABLES = (
    *("location", "care_site", "provider", "person", "visit_occurrence", "visit_detail", "payer_plan_period", "death"),
    *("condition_occurrence", "drug_exposure", "procedure_occurrence", "device_exposure", "measurement", "observation"),
    *("cost", "observation_period", "condition_era", "drug_era"),
)
NUMBER_COLUMNS = ("value_as_number", "total_cost", "paid_by_payer")


def hash_rows(connection: duckdb.DuckDBPyConnection, path: Path) -> list[str]:
    """Add each row's id and content hash to the table `hashes`, and return the column names.

    A foreign key contributes the hash of the row that it refers to.
    """
    table = path.stem
    source = connection.read_csv(str(path), sep="\t", header=True, all_varchar=True, quotechar='"')
    source.create_view("source")
    values, joins = [], []
    for column in source.columns:
        referenced_table = column.removesuffix("_id")
        if referenced_table == table:
            continue
        if referenced_table in TABLES or column == "cost_event_id":
            cases = " ".join(f"WHEN '{domain}' THEN '{name}'" for name, (domain, _) in DOMAINS_BY_TABLE.items())
            target = f"CASE cost_domain_id {cases} END" if column == "cost_event_id" else f"'{referenced_table}'"
            alias = f"{column}_row"
            joins.append(f"LEFT JOIN hashes {alias} ON {alias}.name = {target} AND {alias}.id = {column}::BIGINT")
            values += [f"{alias}.hash", f"{column} IS NULL"]
        else:
            values.append(f"{column}::DOUBLE" if column in NUMBER_COLUMNS else column)
    row_hash = f"hash(row({', '.join(values)})::VARCHAR)"
    connection.execute(
        f"INSERT INTO hashes SELECT '{table}', {source.columns[0]}::BIGINT, {row_hash} FROM source {' '.join(joins)}"
    )
    return source.columns


def summarize_tables(directory: Path) -> dict[str, object]:
    """Return the columns, row count, distinct id count and content checksum of each table."""
    with duckdb.connect() as connection:
        connection.execute("CREATE TABLE hashes (name VARCHAR, id BIGINT, hash UBIGINT)")
        columns = {table: hash_rows(connection, directory / f"{table}.tsv") for table in TABLES}
        totals = connection.sql("SELECT name, count(*), count(DISTINCT id), sum(hash) FROM hashes GROUP BY name")
        return {table: (columns[table], *table_totals) for table, *table_totals in totals.fetchall()}


@click.command()
@click.argument("directories", nargs=2, type=click.Path(path_type=Path))
def main(directories: tuple[Path, Path]) -> None:
    """Exit with status 1 if a table differs between the two DIRECTORIES."""
    first, second = map(summarize_tables, directories)
    if different_tables := [table for table in TABLES if first.get(table) != second.get(table)]:
        raise SystemExit(
            f"These tables differ in {directories[0]} and {directories[1]}: {', '.join(different_tables)}."
        )


if __name__ == "__main__":
    main()
