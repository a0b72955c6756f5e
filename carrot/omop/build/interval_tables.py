"""Decides which tables of eras and periods an output gets, and brings them up to date."""

from dataclasses import dataclass
from functools import cache, partial

from carrot.config.omop import OutputOptions
from carrot.omop import cdm
from carrot.omop.publish.cdm_tables import PublishedPartition
from carrot.omop.resolve.external_rows import ExternalRows
from carrot.omop.resolve.interval_specs import (
    ERA_SOURCES,
    build_condition_era_spec,
    build_drug_era_spec,
    build_period_spec,
)
from carrot.omop.resolve.intervals import IntervalSpec, update_intervals
from carrot.omop.resolve.resolver import Resolution
from carrot.omop.state.catalog import IdHistory, IntervalTableState, OutputCatalog
from carrot.omop.state.store import ContentStore
from carrot.omop.vocabulary.index import Vocabulary


@dataclass
class IntervalTableBuilder:
    """Updates the interval tables of one output. For an era table that it cannot build, it appends to `warnings`."""

    store: ContentStore
    options: OutputOptions
    external_rows: ExternalRows
    vocabulary: Vocabulary | None
    warnings: list[str]

    def update_tables(
        self, catalog: OutputCatalog, resolution: Resolution, output_tables: set[str], first_ids: dict[str, int]
    ) -> dict[str, list[PublishedPartition]]:
        """Update `catalog.interval_tables` for an output that has `output_tables`, and return their partitions."""
        old_states, catalog.interval_tables = catalog.interval_tables, {}
        partitions_by_table = {}
        for spec in self._prepare_specs(resolution, output_tables):
            state = catalog.interval_tables[spec.table] = old_states.get(spec.table, IntervalTableState())
            history = catalog.id_histories.setdefault(spec.table, IdHistory())
            # The ids of intervals are allocated, and no longer derived from person ids.
            history.person_offset = history.person_range = None
            update_intervals(self.store, state, spec, history, first_ids.get(spec.table, 1))
            partitions_by_table[spec.table] = [
                PublishedPartition(
                    source.source_label, stored, partial(self.store.iter_batches, stored.file), source.type_concept_id
                )
                for source in spec.event_sources
                if (stored := state.partitions.get(source.name))
            ]
        return partitions_by_table

    def _prepare_specs(self, resolution: Resolution, output_tables: set[str]) -> list[IntervalSpec]:
        tables, vocabulary, specs = cdm.get_tables(self.options.cdm_version), self.vocabulary, []
        gap_days = self.options.observation_period_gap
        # Otherwise each person has at most one period, which `CdmTableBuilder` takes from the observation bounds.
        if gap_days or resolution.parts_by_table[cdm.PERIOD_TABLE]:
            is_covered = self.external_rows.select_persons_without_periods(resolution.registry)
            specs.append(build_period_spec(self.store, tables, resolution, is_covered, gap_days))
        if self._allow_eras_or_warn("condition_era", output_tables):
            specs.append(build_condition_era_spec(tables["condition_occurrence"], resolution))
        if vocabulary and self._allow_eras_or_warn("drug_era", output_tables):
            if vocabulary.has_hierarchy:
                load_ingredient_pairs, digest = (
                    cache(vocabulary.load_ingredient_pairs),
                    vocabulary.get_hierarchy_digest(),
                )
                specs.append(build_drug_era_spec(tables["drug_exposure"], resolution, load_ingredient_pairs, digest))
            else:
                self.warnings.append(f"{vocabulary.directory} has no CONCEPT_ANCESTOR file, so there is no drug_era.")
        return specs

    def _allow_eras_or_warn(self, era_table: str, output_tables: set[str]) -> bool:
        if not self.options.eras or ERA_SOURCES[era_table] not in output_tables:
            return False
        if location := self.external_rows.find_external_location(era_table):
            self.warnings.append(
                f"{location}: {era_table} has rows from another loader, so carrot adds no eras to it. "
                "Empty the table to get carrot's eras, or set `eras: false`."
            )
        return not location
