"""Infers the dependencies between assets from the files and tables that their tasks read and write."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import pairwise, takewhile
from pathlib import Path, PurePath

from carrot.engine.globs import get_glob_root, is_glob
from carrot.engine.graph import Asset, find_reachable_keys, index_assets
from carrot.engine.task import DataReference
from carrot.errors import raise_config_errors


@dataclass
class AssetDependencies:
    """Accumulates the `Asset` fields of the same names. A dict with None values is an ordered set."""

    # The parents whose effect shows in the content of an input, or that only have to run first.
    content_tracked_parents: set[str] = field(default_factory=set)
    untracked_inputs: set[str] = field(default_factory=set)
    parents_to_restore: dict[str, None] = field(default_factory=dict)
    parents_to_rerun: dict[str, None] = field(default_factory=dict)
    modified_by: list[str] = field(default_factory=list)
    is_ephemeral: bool = False


class DependencyResolver:
    """Adds the inferred edges to a list of assets.

    The assets that use one table or file run in this order: the producer that creates it, the modifiers in the order
    of the config, the readers, and any asset that drops it. Only an edge to a producer may form a cycle, which `Graph`
    then reports. Any other edge that would form one is skipped.
    """

    def __init__(self, assets: list[Asset]) -> None:
        self._assets = list(index_assets(assets).values())
        self._parents = {asset.key: dict.fromkeys(asset.depends_on) for asset in assets}
        self._dependencies = {asset.key: AssetDependencies() for asset in assets}
        self._producers = WriterIndex((asset, asset.io.creates) for asset in assets)
        self._modifiers = WriterIndex((asset, asset.io.modifies) for asset in assets)
        self._droppers = WriterIndex((asset, asset.io.drops) for asset in assets)
        self._shared_writers = WriterIndex((asset, asset.io.shared_tables) for asset in assets)
        self._errors: list[str] = []

    def resolve_dependencies(self) -> list[Asset]:
        """Return the assets with their dependency fields set. Raise `ConfigError` if their outputs conflict."""
        for first, second, reference in self._producers.find_conflicts():
            if second.policy.has_exact_io:
                message = f"both {first.key} and {second.key} write {reference}. Give each its own output."
                self._errors.append(second.prefix_location(message))
        # An inexact input directory may hold files that the task never reads, so its edges are added last.
        for asset in sorted(self._assets, key=lambda asset: not asset.policy.has_exact_io):
            self._link_producers(asset)
        for link in (
            self._link_earlier_modifiers,
            self._link_modifiers,
            self._link_shared_writers,
            self._link_droppers,
        ):
            for asset in self._assets:
                link(asset)
        raise_config_errors(self._errors)
        return list(map(self._apply_dependencies, self._assets))

    def _apply_dependencies(self, asset: Asset) -> Asset:
        parent_keys, dependencies = self._parents[asset.key], self._dependencies[asset.key]
        tracked_keys = dependencies.content_tracked_parents - dependencies.parents_to_restore.keys()
        is_invalidated = asset.task.is_invalidated_by_parents or dependencies.untracked_inputs
        has_unstable_output = any(
            self._is_ephemeral(output) or self._modifiers.find_writers(output) for output in asset.io.creates
        )
        return replace(
            asset,
            depends_on=tuple(parent_keys),
            invalidated_by=tuple(key for key in parent_keys if is_invalidated and key not in tracked_keys),
            untracked_inputs=frozenset(dependencies.untracked_inputs),
            parents_to_restore=tuple(dependencies.parents_to_restore),
            parents_to_rerun=tuple(dependencies.parents_to_rerun),
            modified_by=tuple(dependencies.modified_by),
            is_ephemeral=dependencies.is_ephemeral,
            is_reloadable=not (dependencies.parents_to_restore or has_unstable_output),
        )

    def _link_producers(self, asset: Asset) -> None:
        io, dependencies = asset.io, self._dependencies[asset.key]
        for reference in (*io.inputs, *io.called_functions, *io.modifies, *io.drops):
            for producer in self._producers.find_writers(reference):
                if not self._add_edge(asset, producer, allows_cycle=asset.policy.has_exact_io):
                    continue
                if reference in io.inputs:
                    dependencies.content_tracked_parents.add(producer.key)
                if self._is_ephemeral(reference):
                    self._add_ephemeral_input(asset, reference, producer)
                    dependencies.is_ephemeral |= reference in io.modifies
                if reference in io.modifies and self._is_recreatable(reference, asset):
                    dependencies.parents_to_rerun[producer.key] = None
                    self._dependencies[producer.key].modified_by.append(asset.key)

    def _link_earlier_modifiers(self, asset: Asset) -> None:
        """Order the assets that modify one table as they are in the config."""
        parent_keys, dependencies = self._parents[asset.key], self._dependencies[asset.key]
        for reference in asset.io.modifies:
            for modifier in takewhile(lambda modifier: modifier is not asset, self._modifiers.find_writers(reference)):
                is_new_parent = modifier.key not in parent_keys
                if self._add_edge(asset, modifier) and is_new_parent and modifier.io.is_append_only:
                    dependencies.content_tracked_parents.add(modifier.key)
        for reference in asset.io.modifies:
            is_recreatable, is_ephemeral = self._is_recreatable(reference, asset), self._is_ephemeral(reference)
            for modifier in self._modifiers.find_writers(reference):
                if is_recreatable and modifier.key in parent_keys:
                    dependencies.parents_to_rerun[modifier.key] = None
                if is_ephemeral and modifier.key in parent_keys:
                    self._add_ephemeral_input(asset, reference, modifier)

    def _link_modifiers(self, asset: Asset) -> None:
        dependencies = self._dependencies[asset.key]
        for reference in (*asset.io.inputs, *asset.io.drops):
            for modifier in self._modifiers.find_writers(reference):
                if not self._add_edge(asset, modifier):
                    continue
                if self._is_ephemeral(reference):
                    self._add_ephemeral_input(asset, reference, modifier)
                elif asset.partitions and modifier.partitions:
                    dependencies.untracked_inputs.add(os.fspath(reference))
                else:
                    dependencies.content_tracked_parents.add(modifier.key)

    def _link_shared_writers(self, asset: Asset) -> None:
        for reference in asset.io.inputs:
            for writer in self._shared_writers.find_writers(reference):
                if self._add_edge(asset, writer):
                    self._dependencies[asset.key].content_tracked_parents.add(writer.key)

    def _link_droppers(self, asset: Asset) -> None:
        """Make each asset that drops an input of `asset` run after it."""
        for reference in asset.io.inputs:
            for dropper in self._droppers.find_writers(reference):
                if asset.key not in self._parents[dropper.key] and self._add_edge(dropper, asset):
                    self._dependencies[dropper.key].content_tracked_parents.add(asset.key)

    def _is_ephemeral(self, reference: DataReference) -> bool:
        """Return whether `reference` is overwritten by the next partition, or dropped, after it is used."""
        producers = self._producers.find_writers(reference)
        is_overwritten = any(producer.reuses_output for producer in producers)
        return is_overwritten or bool(producers and self._droppers.find_writers(reference))

    def _is_recreatable(self, reference: DataReference, modifier: Asset) -> bool:
        """Return whether running the producer of `reference` again would undo only the runs of its modifiers."""
        return any(
            reference in producer.io.derived_outputs and producer.partitions == modifier.partitions
            for producer in self._producers.find_writers(reference)
        )

    def _add_ephemeral_input(self, asset: Asset, reference: DataReference, writer: Asset) -> None:
        if writer.partitions and writer.partitions != asset.partitions:
            message = (
                f"each partition of {writer.key} overwrites {reference}, so {asset.key} would see only one. Put the "
                "partition key in that name, or give it the same partitions and have it add each one's rows to a "
                "permanent table."
            )
            self._errors.append(asset.prefix_location(message))
        self._dependencies[asset.key].untracked_inputs.add(os.fspath(reference))
        self._dependencies[asset.key].parents_to_restore[writer.key] = None
        self._dependencies[writer.key].is_ephemeral = True

    def _add_edge(self, asset: Asset, parent: Asset, allows_cycle: bool = False) -> bool:
        """Make `asset` depend on `parent`, and return True, unless the edge has to be skipped."""
        # Between two assets with inexact I/O, only `depends_on` counts.
        if parent is asset or not (asset.policy.has_exact_io or parent.policy.has_exact_io):
            return False
        if not allows_cycle and asset.key in find_reachable_keys(self._parents, [parent.key]):
            return False
        self._parents[asset.key][parent.key] = None
        return True


class WriterIndex:
    """Finds the assets that write a table, a path, or a directory above or a file below that path."""

    def __init__(self, outputs: Iterable[tuple[Asset, Iterable[DataReference]]]) -> None:
        # By normalized name, each writer with its own spelling of the reference.
        self._writers: dict[str, list[tuple[Asset, DataReference]]] = defaultdict(list)
        self._names_by_directory: dict[str, list[str]] = defaultdict(list)
        self._resolve_directory = cache(os.path.realpath)
        for asset, references in outputs:
            reference_by_name = {self._normalize_reference(reference): reference for reference in references}
            for name, reference in reference_by_name.items():
                self._writers[name].append((asset, reference))
                for directory in _iter_parent_directories(name):
                    self._names_by_directory[directory].append(name)

    def find_writers(self, reference: DataReference) -> list[Asset]:
        """Return the writers of `reference`, which may be a glob."""
        root = self._normalize_reference(reference if isinstance(reference, str) else get_glob_root(reference))
        nested_names = self._names_by_directory.get(root, [])
        if isinstance(reference, Path) and is_glob(reference):
            pattern = PurePath(root, reference.relative_to(get_glob_root(reference)))
            # An output with no suffix may be a directory between `root` and the matching files.
            prefixes = [pattern, *pattern.parents[: len(pattern.parts) - len(PurePath(root).parts) - 1]]
            nested_names = [
                name
                for name in nested_names
                if any(map(PurePath(name).full_match, [pattern] if PurePath(name).suffix else prefixes))
            ]
        names = (root, *_iter_parent_directories(root), *nested_names)
        return [asset for name in names for asset, _ in self._writers.get(name, ())]

    def find_conflicts(self) -> Iterator[tuple[Asset, Asset, DataReference]]:
        """Yield each two consecutive writers of one output, and that output."""
        for writers in self._writers.values():
            for (first, _), (second, reference) in pairwise(writers):
                yield first, second, reference

    def _normalize_reference(self, reference: DataReference) -> str:
        if isinstance(reference, str):
            return reference
        directory, name = os.path.split(reference)
        return os.path.normpath(f"{self._resolve_directory(directory)}/{name}")


def _iter_parent_directories(name: str) -> Iterator[str]:
    while name.startswith("/") and (name := name.rpartition("/")[0]):
        yield name
