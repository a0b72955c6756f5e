"""Builds a dataset's standardized view and clean table from the user's SQL."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from carrot.errors import CarrotError, suggest_name
from carrot.load.warehouse.base import translate_database_errors
from carrot.load.warehouse.transaction import WarehouseTransaction
from carrot.sql.identifiers import quote_columns, quote_identifier
from carrot.transform.open_data.tables import CHECKED_COLUMN, UPDATED_COLUMN, TableLayers


@dataclass(frozen=True)
class CleanTableBuilder:
    """The view is `select_sql` over all versions of all records, and the table is the same over the current ones."""

    transaction: WarehouseTransaction
    layers: TableLayers
    select_sql: str
    # The file of `select_sql`, for error messages.
    sql_path: Path
    key_columns: Sequence[str]

    def build_tables(self) -> list[str]:
        """Create or replace the view and the table, and return warnings about the key."""
        transaction, layers = self.transaction, self.layers
        for name in (layers.standardized, layers.clean):
            transaction.raise_if_unmanaged(name)
        with translate_database_errors(str(self.sql_path)):
            view_sql = f"VIEW {layers.standardized.sql} AS {self.select_sql}\n"
            record = transaction.catalog.get_record(layers.standardized)
            if record and record.task_state.get("select") == self.select_sql:
                # This keeps the view's grants.
                transaction.query(f"CREATE OR REPLACE {view_sql}")
            else:
                with transaction.replace_relation(layers.standardized):
                    transaction.query(f"CREATE {view_sql}")
            transaction.refresh_catalog()
            transaction.create_table(layers.clean, f"AS {self._build_clean_sql()}")
            return self._deduplicate_by_key() if self.key_columns else []

    def _build_clean_sql(self) -> str:
        """Return `select_sql` with the raw table's schema removed, so that a CTE of the current rows shadows it."""
        raw = self.layers.raw
        qualifier_regex = rf'(?i)(?:"?\w+"?\.)?"?\b{raw.schema}"?\s*\.\s*(?="?{raw.name}\b)'
        select_sql = re.sub(rf"{qualifier_regex}|('[^']*')", lambda match: match[1] or "", self.select_sql)
        cte_sql = f"{quote_identifier(raw.name)} AS {self.layers.current_rows_sql}"
        return f"WITH {cte_sql} SELECT * FROM ({select_sql}\n) AS current"

    def _deduplicate_by_key(self) -> list[str]:
        """Keep the newest row for each key, and all rows whose key is entirely null. Return warnings."""
        transaction, clean = self.transaction, self.layers.clean
        names = [name for name, _ in transaction.database.get_columns(clean)]
        name_by_lowercase = {name.lower(): name for name in names}
        if unknown_names := [name for name in self.key_columns if name not in name_by_lowercase]:
            # A response with no rows may omit columns.
            if not transaction.query(f"SELECT 1 FROM {clean.sql} LIMIT 1"):
                return []
            suggestion = suggest_name(unknown_names[0], names)
            raise CarrotError(f"`key` names '{unknown_names[0]}', which {self.sql_path} does not select. {suggestion}")
        key = [name_by_lowercase[name] for name in self.key_columns]
        key_sql, is_null_key = quote_columns(key), " AND ".join(f"{quote_identifier(name)} IS NULL" for name in key)
        [(null_key_count, duplicate_count)] = transaction.query(
            f"SELECT coalesce(sum(n) FILTER (WHERE {is_null_key}), 0), "
            f"coalesce(sum(n - 1) FILTER (WHERE NOT ({is_null_key})), 0) "
            f"FROM (SELECT {key_sql}, count(*) AS n FROM {clean.sql} GROUP BY {key_sql}) AS counted"
        )
        warnings = [f"rows of {clean} that have no `key`: {null_key_count:,}."] if null_key_count else []
        if not duplicate_count:
            return warnings
        newest_first = [f"{name} DESC" for name in (CHECKED_COLUMN, UPDATED_COLUMN) if name in names]
        order_sql = ", ".join([*newest_first, *(f"CAST({quote_identifier(name)} AS text)" for name in names)])
        rank_sql = f"row_number() OVER (PARTITION BY {key_sql} ORDER BY {order_sql})"
        transaction.create_table(
            clean,
            f"AS SELECT {quote_columns(names)} FROM (SELECT *, {rank_sql} AS carrot_rank "
            f"FROM ({self._build_clean_sql()}) AS unranked) AS ranked WHERE carrot_rank = 1 OR {is_null_key}",
        )
        return [*warnings, f"records excluded from {clean} for a duplicate `key`: {duplicate_count:,}."]
