"""The public API with which a running step finds its files, loads its dependencies and saves its dataset."""

from typing import Any

from carrot.errors import CarrotError, suggest_name
from carrot.transform.datasets.metadata import Metadata
from carrot.transform.datasets.readers import Dataset, Snapshot, loaded_dataset_metadata
from carrot.transform.datasets.step_process import StepProcess, current_step
from carrot.transform.datasets.templates import TemplateRenderer
from carrot.transform.datasets.uris import StepUri
from carrot.transform.datasets.writer import CreatedDataset, DatasetTables, DatasetWriter


class PathFinder:
    """A path finder gives the running step its URI's components, its sidecar files and its dependencies.

    Args:
        file: Ignored, and accepted for compatibility with OWID's `PathFinder(__file__)`. The instance always describes
            the running step, even in a shared module.
    """

    def __init__(self, file: str = "") -> None:
        uri = StepUri.parse(_get_current_step().uri)
        self.channel, self.namespace = uri.channel, uri.namespace
        self.version, self.short_name = uri.version, uri.short_name
        self.metadata_path = uri.get_sidecar_path(".meta.yml").absolute()
        self.country_mapping_path = uri.get_sidecar_path(".countries.json").absolute()
        self.excluded_countries_path = uri.get_sidecar_path(".excluded_countries.json").absolute()

    def load_dependency(self, short_name: str | None = None, **filters: str) -> Any:
        """Return one of the step's dependencies in the dag, as a `Snapshot` or a `Dataset`.

        Args:
            short_name: The dependency's short name, or a snapshot's file name. None matches any name.
            filters: The `channel`, `namespace` or `version` that the dependency must have.

        Raises:
            CarrotError: No dependency matches, or several do.
        """
        dependencies = list(map(StepUri.parse, _get_current_step().dependency_uris))
        candidates = [uri for uri in dependencies if uri.matches_filters(filters)]
        matches = [uri for uri in candidates if short_name in (None, uri.short_name, uri.output_path.name)]
        if not matches:
            hint = suggest_name(short_name or "", (uri.output_path.name for uri in dependencies))
            raise CarrotError(f"the step's dag entry has no dependency '{short_name or filters}'. Add it there. {hint}")
        if len(matches) > 1:
            raise CarrotError(
                f"the dependencies {matches[0]} and {matches[1]} both match. "
                "Pass a name, `channel`, `namespace` or `version`."
            )
        dependency = Snapshot(matches[0]) if matches[0].is_snapshot else Dataset(matches[0].output_path.absolute())
        loaded_dataset_metadata.append(dependency.metadata)
        return dependency

    # OWID's steps use these names too.
    load_snapshot = load_dataset = load_dependency

    def create_dataset(
        self, tables: DatasetTables, default_metadata: Metadata | None = None, yaml_params: Metadata | None = None
    ) -> CreatedDataset:
        """Call the function `create_dataset` with the step's `dest_dir`."""
        return create_dataset(_get_current_step().staging_path, tables, default_metadata, yaml_params)


def create_dataset(
    dest_dir: str, tables: DatasetTables, default_metadata: Metadata | None = None, yaml_params: Metadata | None = None
) -> CreatedDataset:
    """Save `tables` as the running step's dataset.

    Args:
        dest_dir: The argument of the step's `run` function.
        tables: One DataFrame, several, or a mapping by name. The index of each is its primary key.
        default_metadata: Supplies the title and description if the .meta.yml has none. The default is the metadata of
            the first dependency that the step loaded.
        yaml_params: Values that the .meta.yml can refer to as `{name}`.
    """
    step = _get_current_step()
    if str(dest_dir) != step.staging_path:
        raise CarrotError("`create_dataset` must be called with the `dest_dir` that was passed to `run`.")
    with TemplateRenderer() as renderer:
        return DatasetWriter(step, default_metadata, yaml_params or {}, renderer).write_tables(tables)


def _get_current_step() -> StepProcess:
    if not (step := current_step.get()):
        raise CarrotError("a step cannot run outside carrot. Use `carrot etl --config FILE run URI`.")
    return step
