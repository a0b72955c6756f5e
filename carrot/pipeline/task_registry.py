"""Maps each `task_type` to its class. Register a new built-in task in `BUILT_IN_TASKS`."""

from functools import cache, cached_property
from importlib import import_module
from pathlib import Path

from carrot.config.assets import UNSUPPORTED_TASKS, GraphConfig
from carrot.engine.plugins import load_entry_point_tasks, load_plugin, unload_plugins
from carrot.engine.task import Task
from carrot.errors import ConfigError, collect_errors, prefix_location, suggest_name

# Each value is `module:class` within the package `carrot`. A module is imported only if its task is used.
BUILT_IN_TASKS = {
    "url_file_download": "extract.download:DownloadTask",
    "shell_command": "extract.shell_command:ShellCommandTask",
    "file_to_table": "transform.tables.file_to_table:FileToTableTask",
    "sql": "transform.tables.sql_task:SqlTask",
    "table_to_file": "transform.tables.table_to_file:TableToFileTask",
    "model": "transform.models.task:ModelTask",
    "gridmet": "transform.climate.download_tasks:Gridmet",
    "census_shapes": "transform.climate.download_tasks:CensusShapes",
    "zonal_statistics": "transform.climate.task:ZonalStatistics",
    "socrata": "transform.open_data.socrata_task:SocrataTask",
    "census_catalog": "transform.open_data.census_tasks:CensusCatalogTask",
    "census_variables": "transform.open_data.census_tasks:CensusVariablesTask",
    "census": "transform.open_data.census_tasks:CensusTask",
    "snapshot": "transform.datasets.tasks:SnapshotTask",
    "dataset_step": "transform.datasets.tasks:StepTask",
    "grapher": "transform.datasets.tasks:GrapherTask",
}
DUCKDB_TASK_ALIASES = {
    "file_to_duckdb": "file_to_table",
    "duckdb_query": "sql",
    "duckdb_table_to_file": "table_to_file",
}


class TaskRegistry:
    """Loads the config's plugins. A plugin's task overrides an entry point's, which overrides a built-in task."""

    def __init__(self, config: GraphConfig, errors: list[str]) -> None:
        self._plugin_tasks: dict[str, type[Task]] = {}
        self.plugin_files: list[Path] = []
        unload_plugins()
        for plugin in config.plugins:
            with collect_errors(errors), prefix_location(plugin.get_location()):
                tasks, files = load_plugin(plugin.value)
                self._plugin_tasks |= tasks
                self.plugin_files += files

    @cached_property
    def _custom_tasks(self) -> dict[str, type[Task]]:
        return load_entry_point_tasks() | self._plugin_tasks

    def get_task_class(self, task_type: str) -> type[Task]:
        """Return the class of `task_type`, or raise `ConfigError` if there is none."""
        if task_type in self._custom_tasks:
            return self._custom_tasks[task_type]
        if class_path := BUILT_IN_TASKS.get(DUCKDB_TASK_ALIASES.get(task_type, task_type)):
            return import_task_class(class_path)
        if task_type in UNSUPPORTED_TASKS:
            raise ConfigError(f"the task '{task_type}' is not supported. {UNSUPPORTED_TASKS[task_type]}")
        hint = suggest_name(task_type, [*BUILT_IN_TASKS, *DUCKDB_TASK_ALIASES, *self._custom_tasks])
        raise ConfigError(f"unknown task_type '{task_type}'. {hint} The file of a custom task goes under `plugins`.")


@cache
def import_task_class(class_path: str) -> type[Task]:
    """Import the class that a value of `BUILT_IN_TASKS` names."""
    module_name, class_name = class_path.split(":")
    task_class: type[Task] = getattr(import_module(f"carrot.{module_name}"), class_name)
    return task_class
