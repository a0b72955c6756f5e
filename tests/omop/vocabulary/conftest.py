"""A project directory in which tests create resolvers and look up codes."""

from pathlib import Path

import polars as pl
import pytest

from carrot.engine.ledger import Ledger
from carrot.omop.mapping.code_resolver import TARGET_SCHEMA
from carrot.omop.rules.model import CodeSystem
from carrot.omop.vocabulary.index import Vocabulary
from carrot.omop.vocabulary.resolver import create_resolver
from tests.support.vocabulary import AthenaWriter


class LookupProject:
    """The working directory. It has a vocabulary if `athena` has concepts, or if `vocabulary_directory` is set."""

    def __init__(self):
        self.athena, self.ledger, self.vocabulary_directory = AthenaWriter(), Ledger(Path(".carrot")), None

    def write_map(self, *lines, name="map.csv"):
        Path(name).write_text("".join(f"{line}\n" for line in lines))
        return name

    def open_vocabulary(self):
        directory = self.vocabulary_directory or (self.athena.concepts and self.athena.write(Path("athena")))
        return Vocabulary(directory, self.ledger) if directory else None

    def create_resolver(self, *systems):
        return create_resolver(self.open_vocabulary(), systems, self.ledger)

    def resolve_codes(self, codes, *vocabulary_ids, maps=(), values=()):
        """Return the rows as dicts, after checking the protocol's schema and order. This sets `resolver`."""
        system = CodeSystem(vocabulary_ids, tuple(maps), tuple(values))
        self.resolver = self.create_resolver(system)
        targets = self.resolver.resolve_codes(pl.Series(codes, dtype=pl.String), system)
        assert targets.schema == TARGET_SCHEMA
        assert targets.equals(targets.unique().sort(pl.all()))
        assert targets["code_index"].unique().sort().to_list() == list(range(len(codes)))
        assert targets["hint"].is_not_null().equals(targets["concept_id"] == 0, check_names=False)
        return targets.to_dicts()

    def resolve_code(self, code, *vocabulary_ids, columns="concept_id", **system):
        """Return the space-separated `columns` of each row: a tuple, or the value of a single column."""
        rows = self.resolve_codes([code], *vocabulary_ids, **system)
        names = columns.split()
        return [tuple(row[name] for name in names) if len(names) > 1 else row[columns] for row in rows]


@pytest.fixture
def lookups(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    project = LookupProject()
    yield project
    project.ledger.close()
