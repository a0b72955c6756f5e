"""The config sections that define an asset graph, in dagster-odp's syntax, and the parser that follows `include`.

`carrot.pipeline` turns the resulting `GraphConfig` into assets.
"""

import glob
import re
from dataclasses import dataclass, field
from datetime import UTC, tzinfo
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from zoneinfo import ZoneInfo

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from carrot.config.base import LIST_REQUIREMENT, ConfigModel, ConfigReader, StringList, UserPath, parse_user_path
from carrot.config.yaml_loader import UNREADABLE_PLACEHOLDER, KeyPath, YamlFile
from carrot.errors import collect_errors
from carrot.files import natural_sort_key

MAX_KEY_LENGTH = 500
GRAPH_SECTIONS = ["resources", "assets", "jobs", "partitions", "params", "include", "plugins", "dags"]

# The features of dagster-odp that carrot does not support, each with a hint that names the alternative.
CLOUD_HINT = "carrot has no Google Cloud tasks. Fetch files with `url_file_download` or `shell_command`."
SENSORS_HINT = "carrot has no sensors. Its daemon watches the files that assets read."
SODA_HINT = "List `checks` on the asset that creates the table."
DBT_HINT = "Write the models as `sql` assets, or run dbt with `shell_command`."
DLT_HINT = "Run dlt from a custom task, or with `shell_command`."
UNSUPPORTED_TASKS = {
    "dbt": DBT_HINT,
    "dlt": DLT_HINT,
    **dict.fromkeys(("gcs_file_to_bq", "bq_table_to_gcs", "gcs_file_download"), CLOUD_HINT),
}
UNSUPPORTED_RESOURCES = {"bigquery": CLOUD_HINT, "gcs": CLOUD_HINT, "dbt": DBT_HINT, "dlt": DLT_HINT, "soda": SODA_HINT}
UNSUPPORTED_SECTIONS = {"soda_checks": SODA_HINT, "sensors": SENSORS_HINT}


def get_time_zone(name: str) -> tzinfo:
    """Return the IANA time zone `name`. `UTC` works even without a time zone database."""
    return UTC if name == "UTC" else ZoneInfo(name)


def _validate_time_zone(name: str) -> str:
    try:
        get_time_zone(name)
    except LookupError, ValueError, OSError:
        raise ValueError("must name a time zone, such as Europe/London") from None
    return name


def _validate_graph_key(key: str) -> str:
    if not re.fullmatch(r"\w[\w./-]*", key) or len(key) > MAX_KEY_LENGTH:
        raise ValueError("must be a name of letters, digits, `_`, `-`, `.` and `/`")
    return key


GraphKey = Annotated[str, AfterValidator(_validate_graph_key)]
TimeZoneName = Annotated[str, AfterValidator(_validate_time_zone)]
Minute = Annotated[int, Field(ge=0, le=59)]
Hour = Annotated[int, Field(ge=0, le=23)]
ScheduleType = Annotated[Literal["HOURLY", "DAILY", "WEEKLY", "MONTHLY"], BeforeValidator(lambda raw: str(raw).upper())]


class AssetConfig(ConfigModel):
    """One item of `assets`."""

    asset_key: GraphKey
    """The asset's unique name, made of letters, digits, `_`, `-`, `.` and `/`."""
    task_type: str
    """The built-in or custom [task](tasks.md) that builds the asset."""
    params: dict[str, Any] = Field(default_factory=dict)
    """The task's parameters. Their values may contain template variables."""
    description: str = ""
    """A description for the generated site. Changing it does not rebuild the asset."""
    group_name: str = ""
    """The name of the asset's group, which the generated site shows."""
    depends_on: StringList = ()
    """The keys of assets that must be built first, in addition to the dependencies that carrot infers."""
    checks: tuple[Any, ...] = ()
    """The [checks](tasks.md#checks) that run before the asset's change to the warehouse is committed."""
    retries: Annotated[int, Field(ge=0, le=100)] | None = None
    """The number of retries after any failure. By default, only a transient failure is retried, twice."""
    resource: str | None = None
    """The warehouse to use, `duckdb` or `postgres`. It is required if `resources` defines both."""


class ResourceConfig(ConfigModel):
    """One item of `resources`."""

    resource_kind: str
    """The type of warehouse: `duckdb` or `postgres`."""
    params: dict[str, str] = Field(default_factory=dict)
    """The warehouse's connection settings."""


class DuckDbParams(ConfigModel):
    """The `params` of a `duckdb` resource."""

    database_path: UserPath = Path("warehouse.duckdb")
    """The path of the DuckDB file."""
    memory_limit: str | None = None
    """DuckDB's memory limit, such as `4GB`. The default is 80% of RAM."""


class PostgresParams(ConfigModel):
    """The `params` of a `postgres` resource."""

    url: str | None = None
    """A `postgresql://` URL. Set either this key or `connection_name`."""
    ini: UserPath = Path("database.ini")
    """The INI file that holds the connection settings."""
    connection_name: str | None = None
    """The section of the INI file to use."""

    @model_validator(mode="after")
    def _require_single_address(self) -> Self:
        if (self.url is None) == (self.connection_name is None):
            raise ValueError("set either `url`, or `ini` and `connection_name`")
        return self


class ScheduleParams(ConfigModel):
    """The times at which a trigger fires."""

    cron_schedule: str | None = None
    """For a `cron` schedule, the cron expression or an alias such as `@daily`."""
    timezone: TimeZoneName = "UTC"
    """For a `cron` schedule, the time zone of `cron_schedule`."""
    minute_of_hour: Minute | None = None
    """For a `partition` schedule, the minute at which a finished partition is built."""
    hour_of_day: Hour | None = None
    """For a `partition` schedule, the hour at which a finished partition is built."""
    day_of_week: Annotated[int, Field(ge=0, le=6)] | None = None
    """For a `partition` schedule, the day of the week on which a finished partition is built. Sunday is 0."""
    day_of_month: Annotated[int, Field(ge=1, le=31)] | None = None
    """For a `partition` schedule, the day of the month on which a finished partition is built."""


class TriggerParams(ConfigModel):
    """The `params` of a trigger."""

    schedule_kind: Literal["cron", "partition"]
    """`cron` fires at fixed times. `partition` fires after each partition's time window ends."""
    schedule_params: ScheduleParams = Field(default_factory=ScheduleParams)
    """The times at which the trigger fires."""

    @model_validator(mode="after")
    def _validate_schedule_keys(self) -> Self:
        keys = self.schedule_params.model_fields_set
        if self.schedule_kind == "partition" and keys & {"cron_schedule", "timezone"}:
            raise ValueError("a partition schedule takes its times and time zone from the partitions")
        if self.schedule_kind == "cron" and keys - {"timezone"} != {"cron_schedule"}:
            raise ValueError("a cron schedule takes `cron_schedule`, and optionally `timezone`")
        return self


class TriggerConfig(ConfigModel):
    """One item of a job's `triggers`."""

    trigger_id: GraphKey
    """The trigger's name."""
    trigger_type: Literal["schedule"]
    """The type of trigger. Sensors are not supported."""
    params: TriggerParams
    """The trigger's schedule."""
    description: str = ""
    """A description of the trigger."""

    @model_validator(mode="before")
    @classmethod
    def _reject_sensor(cls, content: Any) -> Any:
        if isinstance(content, dict) and content.get("trigger_type") == "sensor":
            raise ValueError(f"has a 'sensor', which is not supported. {SENSORS_HINT.removesuffix('.')}")
        return content


class JobConfig(ConfigModel):
    """One item of `jobs`."""

    job_id: GraphKey
    """The job's name, as used by `run --job`."""
    asset_selection: Annotated[StringList, Field(min_length=1)]
    """The assets that the job builds, in the [selection syntax](assets.md) of `run`."""
    description: str = ""
    """A description of the job."""
    triggers: tuple[TriggerConfig, ...] = ()
    """The schedules on which the daemon runs the job."""


class PartitionParams(ConfigModel):
    """The time windows of a group of partitioned assets."""

    start: str
    """The first window starts at or after this date or time."""
    end: str | None = None
    """The last window ends at or before this date or time. By default there is no end."""
    timezone: TimeZoneName = "UTC"
    """The time zone of the windows and their keys."""
    fmt: str | None = None
    """The strftime format of a partition's key, which is the start of its window. The default is `%Y-%m-%d`, or
    `%Y-%m-%d-%H:%M` for hourly windows."""
    end_offset: Annotated[int, Field(ge=-10_000, le=10_000)] = 0
    """If positive, the number of unfinished windows to include. If negative, the number of the latest finished windows
    to leave out."""
    schedule_type: ScheduleType | None = None
    """The length of each window. Set either this key or `cron_schedule`."""
    minute_offset: Minute = 0
    """With `schedule_type`, the minute at which each window starts."""
    hour_offset: Hour = 0
    """With `schedule_type`, the hour at which each daily, weekly or monthly window starts."""
    day_offset: Annotated[int, Field(ge=0, le=28)] | None = None
    """With `schedule_type`, the day on which each window starts: a day of the week for `WEEKLY` (by default 0, Sunday),
    or a day of the month for `MONTHLY` (by default 1)."""
    cron_schedule: str | None = None
    """A cron expression for the start of each window, instead of `schedule_type` and the offsets."""

    @model_validator(mode="after")
    def _require_single_schedule(self) -> Self:
        if (self.schedule_type is None) == (self.cron_schedule is None):
            raise ValueError("must have either `schedule_type` or `cron_schedule`")
        if self.cron_schedule and self.model_fields_set & {"minute_offset", "hour_offset", "day_offset"}:
            raise ValueError("may not have offsets together with `cron_schedule`")
        return self


class PartitionConfig(ConfigModel):
    """One item of `partitions`."""

    assets: StringList
    """The keys of the assets that are built once for each time window."""
    params: PartitionParams
    """The definition of the time windows."""


@dataclass(frozen=True)
class Located[Value]:
    """A config value, with the file and key path that it came from."""

    value: Value
    file: YamlFile
    key_path: KeyPath

    def get_location(self, *child_keys: str | int) -> str:
        """Return the `file:line` of the value, or of its descendant at `child_keys`."""
        return self.file.get_location((*self.key_path, *child_keys))


@dataclass
class GraphConfig:
    """The graph sections of a config, merged with those of every file that it includes."""

    resources: list[Located[ResourceConfig]] = field(default_factory=list)
    assets: list[Located[AssetConfig]] = field(default_factory=list)
    jobs: list[Located[JobConfig]] = field(default_factory=list)
    partitions: list[Located[PartitionConfig]] = field(default_factory=list)
    plugins: list[Located[str]] = field(default_factory=list)
    dags: list[Located[str]] = field(default_factory=list)
    params: dict[str, Located[str]] = field(default_factory=dict)
    # The glob patterns under `include`, not the files that they match.
    includes: list[Path] = field(default_factory=list)


def parse_graph_config(reader: ConfigReader, sections: dict[str, Any]) -> GraphConfig:
    """Parse the graph `sections` of the main file, and then those of the included files, breadth first.

    The errors of all files are added to `reader.errors`. If several files define a param, the first definition wins.
    """
    config, visited_paths = GraphConfig(), {reader.file.path.resolve()}
    pending_paths = _add_sections(config, reader, sections)
    budget = reader.file.budget
    while pending_paths and not budget.is_exceeded:
        if (path := pending_paths.pop(0)).resolve() in visited_paths:
            continue
        visited_paths.add(path.resolve())
        with collect_errors(reader.errors):
            file_reader = ConfigReader(YamlFile(path, budget=budget))
            content = file_reader.file.content or {}
            file_sections = file_reader.parse_known_keys(content, (), GRAPH_SECTIONS, UNSUPPORTED_SECTIONS)
            pending_paths += _add_sections(config, file_reader, file_sections)
            reader.errors += file_reader.errors
    return config


def _add_sections(config: GraphConfig, reader: ConfigReader, sections: dict[str, Any]) -> list[Path]:
    """Add the `sections` of one file to `config`, and return the paths of the files that it includes."""

    def parse_models[Model: ConfigModel](section: str, model_class: type[Model]) -> list[Located[Model]]:
        if not isinstance(items := sections.get(section, []), list):
            reader.add_error((section,), f"'{section}' {LIST_REQUIREMENT}.")
            return []
        models = [reader.parse_model(model_class, item, (section, index)) for index, item in enumerate(items)]
        return [Located(model, reader.file, (section, index)) for index, model in enumerate(models) if model]

    def parse_strings(section: str) -> list[Located[str]]:
        items = reader.parse_strings(sections.get(section, []), (section,), "must be a list of names")
        return [Located(item, reader.file, (section, index)) for index, item in enumerate(items)]

    config.resources += parse_models("resources", ResourceConfig)
    config.assets += parse_models("assets", AssetConfig)
    config.jobs += parse_models("jobs", JobConfig)
    config.partitions += parse_models("partitions", PartitionConfig)
    config.plugins += parse_strings("plugins")
    config.dags += parse_strings("dags")
    for name, value in reader.parse_mapping(sections.get("params", {}), ("params",)).items():
        if not isinstance(value, str):
            reader.add_error(("params", name), f"the param '{name}' must be a single value.")
        text = value if isinstance(value, str) else UNREADABLE_PLACEHOLDER
        config.params.setdefault(name, Located(text, reader.file, ("params", name)))
    included_paths: list[Path] = []
    for include in parse_strings("include"):
        if (pattern := parse_user_path(include.value)) in config.includes:
            continue
        config.includes.append(pattern)
        matches = glob.glob(str(pattern), recursive=True)  # noqa: PTH207 (`pattern` may be absolute)
        if not matches:
            reader.add_error(include.key_path, f"no file matches {pattern}. Paths start from the working directory.")
        included_paths += map(Path, sorted(matches, key=natural_sort_key))
    return included_paths
