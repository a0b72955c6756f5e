"""Turns the config's `partitions` and `jobs` into the engine's time partitions, jobs and cron schedules."""

import time
from contextlib import suppress
from dataclasses import replace
from datetime import datetime

from carrot.config.assets import GraphConfig, JobConfig, PartitionParams, TriggerParams, get_time_zone
from carrot.engine.graph import Asset, Graph, Job
from carrot.engine.schedules import CronSchedule, TimePartitions
from carrot.engine.templating import ParameterRenderer
from carrot.errors import ConfigError, collect_errors, prefix_location, raise_config_errors, suggest_name
from carrot.pipeline.selection import select_assets


def create_partitions(config: GraphConfig, renderer: ParameterRenderer, errors: list[str]) -> dict[str, TimePartitions]:
    """Return the partitions by asset key, and append to `errors`."""
    asset_keys = {entry.value.asset_key for entry in config.assets}
    partitions_by_key: dict[str, TimePartitions] = {}
    for entry in config.partitions:
        with collect_errors(errors), prefix_location(entry.get_location()):
            partitions = _parse_partitions(entry.value.params, renderer)
            # This validates the number of windows and their keys.
            partitions.list_windows(time.time())
            for key in entry.value.assets:
                if key not in asset_keys:
                    raise ConfigError(f"there is no asset '{key}' under `assets`. {suggest_name(key, asset_keys)}")
                if partitions_by_key.setdefault(key, partitions) is not partitions:
                    raise ConfigError(f"{key} is under two `partitions`. Remove it from one.")
    return partitions_by_key


def _parse_partitions(params: PartitionParams, renderer: ParameterRenderer) -> TimePartitions:
    time_zone = get_time_zone(params.timezone)
    key_format = params.fmt or ("%Y-%m-%d-%H:%M" if params.schedule_type == "HOURLY" else "%Y-%m-%d")

    def parse_bound(name: str, template: str) -> datetime:
        text = renderer.render_text(template)
        for parse in (lambda text: datetime.strptime(text, key_format), datetime.fromisoformat):
            with suppress(ValueError):
                bound = parse(text)
                return bound if bound.tzinfo else bound.replace(tzinfo=time_zone)
        raise ConfigError(f"`{name}` must be a date such as 2024-01-31, or fit `fmt`.")

    start, end = parse_bound("start", params.start), parse_bound("end", params.end) if params.end else None
    if end and end <= start:
        raise ConfigError("`end` must be after `start`. The last partition ends there.")
    cron = CronSchedule(params.cron_schedule or _get_cron_expression(params), time_zone)
    return TimePartitions(cron, start, end, key_format, params.end_offset)


def _get_cron_expression(params: PartitionParams) -> str:
    minute, hour, day = params.minute_offset, params.hour_offset, params.day_offset
    return {
        "HOURLY": f"{minute} * * * *",
        "DAILY": f"{minute} {hour} * * *",
        "WEEKLY": f"{minute} {hour} * * {day or 0}",
        "MONTHLY": f"{minute} {hour} {day or 1} * *",
    }[str(params.schedule_type)]


def add_jobs(graph: Graph, config: GraphConfig) -> Graph:
    """Return `graph` with the config's jobs, and with the release schedules that their triggers set."""
    errors: list[str] = []
    used_names, assets, jobs = set(graph.assets), dict(graph.assets), {}
    for entry in config.jobs:
        with collect_errors(errors):
            with prefix_location(entry.get_location()):
                _add_job_names(entry.value, used_names)
                _validate_triggers(entry.value)
            with prefix_location(entry.get_location("asset_selection")):
                keys = select_assets(graph, entry.value.asset_selection)
            schedules = []
            for index, trigger in enumerate(entry.value.triggers):
                params = trigger.params.schedule_params
                with prefix_location(entry.get_location("triggers", index)):
                    if params.cron_schedule:
                        schedules.append(CronSchedule(params.cron_schedule, get_time_zone(params.timezone)))
                    else:
                        assets |= _apply_partition_trigger(graph, keys, trigger.params)
            jobs[entry.value.job_id] = Job(keys, tuple(schedules))
    raise_config_errors(errors)
    return Graph(assets.values(), graph.resources, jobs) if jobs else graph


def _add_job_names(job: JobConfig, used_names: set[str]) -> None:
    """Add the ids of `job` and its triggers to `used_names`. Raise `ConfigError` if one is already there."""
    for name in (job.job_id, *(trigger.trigger_id for trigger in job.triggers)):
        if name in used_names:
            raise ConfigError(f"'{name}' already names an asset, a job or a trigger. Rename one.")
        used_names.add(name)


def _validate_triggers(job: JobConfig) -> None:
    if sum(trigger.params.schedule_kind == "partition" for trigger in job.triggers) > 1:
        raise ConfigError("a job may have one partition schedule. Remove the others.")


def _apply_partition_trigger(graph: Graph, keys: frozenset[str], trigger: TriggerParams) -> dict[str, Asset]:
    """Return the assets that share partitions with `keys`, changed so that new partitions wait for `trigger`."""
    job_partitions = {graph.assets[key].partitions for key in keys} - {None}
    if not job_partitions:
        raise ConfigError("a partition schedule needs assets that are under `partitions`.")
    return {
        key: replace(asset, partitions=_add_release_schedule(asset.partitions, trigger))
        for key, asset in graph.assets.items()
        if asset.partitions and asset.partitions in job_partitions
    }


def _add_release_schedule(partitions: TimePartitions, trigger: TriggerParams) -> TimePartitions:
    """Return `partitions` with a release schedule: their own cron schedule, with the fields that `trigger` sets."""
    params, fields = trigger.schedule_params, partitions.cron.fields
    overrides = [params.minute_of_hour, params.hour_of_day, params.day_of_month, None, params.day_of_week]
    # An expression may start with a sixth field, for seconds.
    for index, value in enumerate(overrides, len(fields) - len(overrides)):
        if value is not None:
            if fields[index] == "*":
                raise ConfigError("this schedule sets a unit of time that its partitions do not span.")
            fields[index] = str(value)
    return replace(partitions, release_schedule=CronSchedule(" ".join(fields), partitions.cron.time_zone))
