"""Builds the `Project` of a config. Each section's modules are imported only if the config has that section."""

from collections.abc import Collection, Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from carrot.config.connections import BclinkOutput
from carrot.config.loader import Config
from carrot.engine.context import Context
from carrot.engine.graph import Graph, Project
from carrot.engine.ledger import Ledger


def build_project(config: Config, params: Mapping[str, str] | None = None, flags: Collection[str] = ()) -> Project:
    """Return the graph and the run settings of `config`, or raise `ConfigError`.

    `params` override the config's own. `flags` may hold `grapher` and `private`, which enable those dataset steps.
    """
    settings, graph_config, definition_paths = config.settings, config.graph, list[Path](config.graph.includes)
    if graph_config.dags:
        from carrot.pipeline.owid_dags import OwidDagLoader

        dags = OwidDagLoader(graph_config, flags)
        graph_config = replace(graph_config, assets=[*graph_config.assets, *dags.assets])
        definition_paths += dags.files
    with closing(Ledger(settings.state_dir)) as ledger:
        omop_assets = []
        if config.omop_items:
            from carrot.pipeline.omop_assets import create_omop_assets

            omop_assets = create_omop_assets(config, ledger)
        if graph_config.assets or graph_config.jobs or graph_config.partitions or params:
            from carrot.pipeline.asset_factory import AssetFactory
            from carrot.pipeline.schedules import add_jobs

            factory = AssetFactory(graph_config, params or {}, omop_assets, Context(ledger))
            graph = add_jobs(factory.build_graph(), graph_config)
            definition_paths += factory.definition_paths
        else:
            graph = Graph(omop_assets)
    outputs = [entry.item.output for entry in config.omop_items]
    return Project(
        graph,
        state_directory=settings.state_dir,
        clean=settings.clean or any(isinstance(output, BclinkOutput) and output.bclink.clean for output in outputs),
        listen_for_changes=settings.listen_for_changes,
        debounce_seconds=settings.quiet_seconds,
        poll_interval_seconds=settings.sweep_seconds,
        max_concurrency=settings.assets_at_once,
        definition_paths=tuple(dict.fromkeys(definition_paths)),
        cache_entries=ledger.new_cache_entries,
        cluster_address=settings.cluster,
        config_path=config.path,
    )
