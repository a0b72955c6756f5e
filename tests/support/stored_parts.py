"""Builds a catalog with real parts in a real store, so that tests can resolve them without mapping a file."""

import numpy as np
import polars as pl
import pyarrow as pa

from carrot.arrays import MILLISECONDS_PER_DAY
from carrot.config.omop import OutputOptions
from carrot.omop import cdm
from carrot.omop.resolve.resolver import Resolver
from carrot.omop.state.catalog import Dump, MappingResult, OutputCatalog, Part, SourceFile
from carrot.omop.state.parts import KEY_COLUMN, PartWriter, build_part_batch
from carrot.omop.state.store import ContentStore
from carrot.omop.state.stored_names import FileSuffix

OPTIONS = OutputOptions()
CDM_TABLES = cdm.get_tables(OPTIONS.cdm_version)


class StoredParts:
    """A `ContentStore` and an `OutputCatalog`, to which a test adds dumps of ready-made records."""

    def __init__(self, store_directory):
        self.store, self.catalog = ContentStore(store_directory), OutputCatalog()

    def add_dump(self, table, persons, days=None, keys=None, file="", **fields):
        """Add a dump whose only file has a record for each of `persons`, and return its source.

        `days` are the start days, `keys` the record keys, and `fields` integer CDM fields.
        """
        row_count, date_columns = len(persons), {}
        columns = {"row": pa.array(np.arange(2, row_count + 2, dtype=np.uint32)), "person": pa.array(persons)}
        if days:
            date_columns[CDM_TABLES[table].start_date_field] = "start"
            columns["start"] = pa.array([day * MILLISECONDS_PER_DAY for day in days], pa.timestamp("ms"))
        if keys:
            columns[KEY_COLUMN] = pa.array(keys, pa.string())
        records = {"rule": pa.array([0] * row_count, pa.uint32())}
        records |= {field: pa.array(values, pa.int32()) for field, values in fields.items()}
        with PartWriter(self.store, date_columns, {}) as writer:
            writer.write(build_part_batch(columns, np.ones(row_count, np.int32), records))
            part_file = writer.finish_file(FileSuffix.PART)
        rules_file = self.store.save_table(pl.DataFrame({"column": ["code"], "value": ["A"]}), FileSuffix.RULES)
        part = Part(table, part_file, rules_file, "id", row_count, row_count, "visit" if keys else "")
        source = SourceFile(file or f"{table}.csv", "", "plan", MappingResult([part], row_count))
        number = len(self.catalog.dumps) + 1
        self.catalog.dumps.append(Dump(number, f"d{number}", f"d{number}", "rules", {source.table_key: source}))
        return source

    def add_persons(self, *persons):
        """Add a dump with a `person` record for each of `persons`, and return its source."""
        return self.add_dump("person", persons, year_of_birth=[1950] * len(persons))

    def resolve_parts(self):
        """Run the resolver over all dumps, and return its result."""
        return Resolver(self.store, self.catalog, OPTIONS).resolve_parts({}, lambda names: None)
