"""Makes file loads run as under an earlier `READER_VERSION`."""

from contextlib import contextmanager

import pytest

from carrot.extract.typed_table import TypedTable

MODULES_WITH_READER_VERSION = ("tables.file_to_table", "models.task", "models.file_loader")


@contextmanager
def use_older_reader(loses_last_row=False):
    """Patch `READER_VERSION`. With `loses_last_row`, also simulate a reader bug that drops each batch's last row."""
    real_read = TypedTable.read_into

    def read_without_last_row(table, consume):
        real_read(table, lambda types, schema, batches: consume(types, schema, (batch[:-1] for batch in batches)))

    with pytest.MonkeyPatch.context() as patch:
        for module in MODULES_WITH_READER_VERSION:
            patch.setattr(f"carrot.transform.{module}.READER_VERSION", -1)
        if loses_last_row:
            patch.setattr(TypedTable, "read_into", read_without_last_row)
        yield
