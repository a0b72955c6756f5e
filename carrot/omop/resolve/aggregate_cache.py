"""Caches tables that combine a list of inputs, so that appending an input requires reading only that input.

With a cached table of the inputs [a, b], a request for [a, b, c] combines that table with c. A request for [a, c] or
[b, a] starts from an empty table, because the cached inputs are not a prefix of it.
"""

from collections.abc import Callable
from dataclasses import dataclass

import polars as pl

from carrot.files import compute_digest
from carrot.omop.state.catalog import IncrementalAggregate
from carrot.omop.state.store import ContentStore
from carrot.omop.state.stored_names import FileSuffix

# A table, and frames of the conflicts between its inputs.
type AggregateResult = tuple[pl.DataFrame, list[pl.DataFrame]]
# Adds inputs to a table, which has no columns at first. It returns only the conflicts that those inputs add.
type CombineInputs[Input] = Callable[[pl.DataFrame, list[Input]], AggregateResult]


@dataclass(frozen=True)
class AggregateCache:
    """Reads and updates the catalog's `aggregates`. An input's token must change whenever its content does."""

    store: ContentStore
    aggregates: dict[str, IncrementalAggregate]

    def count_cached_inputs[Input](self, name: str, inputs: list[Input], get_token: Callable[[Input], str]) -> int:
        """Return how many inputs the aggregate `name` combines, or 0 if those are not a prefix of `inputs`."""
        cached = self.aggregates.get(name)
        if cached and cached.input_digest == compute_digest(list(map(get_token, inputs[: cached.input_count]))):
            return cached.input_count
        return 0

    def update_aggregate[Input](
        self, name: str, inputs: list[Input], get_token: Callable[[Input], str], combine: CombineInputs[Input]
    ) -> AggregateResult:
        """Return the combination of all `inputs` with all their conflicts, and cache it as `name`."""
        table, conflicts = pl.DataFrame(), []
        if cached_count := self.count_cached_inputs(name, inputs, get_token):
            cached = self.aggregates[name]
            table = self.store.load_table(cached.file)
            conflicts = [self.store.load_table(cached.conflicts_file)] if cached.conflicts_file else []
        else:
            self.aggregates.pop(name, None)
        if cached_count < len(inputs):
            table, new_conflicts = combine(table, inputs[cached_count:])
            conflicts += filter(len, new_conflicts)
            self.aggregates[name] = IncrementalAggregate(
                len(inputs),
                compute_digest(list(map(get_token, inputs))),
                self.store.save_table(table, name),
                self.store.save_table(pl.concat(conflicts), FileSuffix.CONFLICTS) if conflicts else "",
            )
        return table, conflicts
