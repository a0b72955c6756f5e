"""Chooses the adapter for the `database` setting of an OMOP input or output."""

from pathlib import Path

from carrot.config.connections import DatabaseSettings, IniSection
from carrot.files import compute_digest
from carrot.sql.adapter import DatabaseAdapter
from carrot.sql.duckdb_adapter import DuckDbAdapter


def create_adapter(
    settings: DatabaseSettings, read_only: bool = False, state_directory: Path | None = None
) -> DatabaseAdapter:
    """Return an adapter that is not connected yet. DuckDB spills rows to `state_directory`, which is private.

    Raises:
        ConfigError: The URL or the ini file is invalid.
    """
    if isinstance(address := settings.database, Path):
        database = DuckDbAdapter(address, read_only)
        if state_directory:
            database.spill_directory = state_directory / f"duckdb-{compute_digest(address.absolute())[:16]}.tmp"
        return database
    from carrot.sql.postgres_adapter import PostgresAdapter
    from carrot.sql.postgres_parameters import parse_connection_url, read_ini_parameters

    if isinstance(address, IniSection):
        return PostgresAdapter(read_ini_parameters(address))
    return PostgresAdapter(parse_connection_url(address.get_secret_value()))
