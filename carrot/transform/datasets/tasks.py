"""The tasks for `snapshot://`, `data://` and `grapher://` assets, which `pipeline.owid_dags` creates from dag files.

A run with nothing to do imports this module, so the code that loads a data or HTTP library is imported on use.
"""

from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from carrot.config.reader_defaults import READER_VERSION
from carrot.engine.context import Context, Outcome
from carrot.engine.ledger import Ledger
from carrot.engine.managed_files import ListedDirectory, RecordedFile
from carrot.engine.task import Task, TaskIO
from carrot.errors import CarrotError, ConfigError
from carrot.files import compute_digest, get_stat_signature
from carrot.load.warehouse.task import TableAccess, WarehouseTask
from carrot.load.warehouse.transaction import open_transaction
from carrot.transform.datasets.dvc import DvcFile
from carrot.transform.datasets.grapher_tables import GRAPHER_TABLES
from carrot.transform.datasets.step_process import StepProcess
from carrot.transform.datasets.storage import INDEX_FILE_NAME, DatasetDirectory
from carrot.transform.datasets.uris import StepUri


class SnapshotTask(Task):
    """The task fetches a source file, and pins or verifies its checksum."""

    fingerprint_id = "SnapshotTask"

    uri: str

    @property
    def step_uri(self) -> StepUri:
        return StepUri.parse(self.uri)

    def get_parameters(self, context: Context) -> object:
        return [self.uri, self._compute_source_digest()]

    def reads(self, context: Context) -> Iterable[Path]:
        """Return no files, because editing the script must not change a pinned snapshot."""
        return ()

    def get_watched_paths(self) -> Iterable[Path]:
        return [self.step_uri.dvc_path, self.step_uri.code_path]

    def writes(self) -> Iterable[Path]:
        return [self.step_uri.output_path]

    def can_open_database(self, file: Path | None) -> bool:
        return False

    def get_output_signature(self, context: Context) -> str:
        """Return a signature of the file and of its pinned checksum, which is also an output."""
        try:
            return compute_digest(get_stat_signature(self.step_uri.output_path), DvcFile(self.step_uri).md5)
        except ConfigError:
            return ""

    def run(self, context: Context) -> Outcome:
        uri, dvc_file, warnings = self.step_uri, DvcFile(self.step_uri), []
        # A file that the user put at the output path is pinned without being fetched.
        is_managed = RecordedFile(uri.output_path, context.ledger).is_recorded()
        is_user_provided = not dvc_file.md5 and not is_managed and uri.output_path.is_file()
        ledger_key, source_digest = f"source of {uri}", self._compute_source_digest().encode()
        # A changed source is fetched, to verify that it still gives the pinned content.
        must_refetch = context.clean or context.ledger.load_state(ledger_key) not in (None, source_digest)
        if uri.output_path.is_file() and not source_digest:
            dvc_file.verify_checksum(uri.output_path)
        elif not is_user_provided and (must_refetch or not dvc_file.matches_checksum(uri.output_path)):
            warnings = self._fetch_source(dvc_file, context)
        if not dvc_file.md5:
            dvc_file.pin_checksum(uri.output_path)
            context.log.info("Pinned its checksum in %s", dvc_file.path)
        context.ledger.save_state(ledger_key, source_digest)
        return Outcome({"md5": dvc_file.md5, "file_size": uri.output_path.stat().st_size}, warnings=warnings)

    def _compute_source_digest(self) -> str:
        """Identify the source by a digest, because its URL may be secret. Return "" if the user provides the file."""
        with suppress(ConfigError):
            url, has_script = DvcFile(self.step_uri).download_url, self.step_uri.code_path.is_file()
            return compute_digest(url, has_script) if url or has_script else ""
        return ""

    def _fetch_source(self, dvc_file: DvcFile, context: Context) -> list[str]:
        """Run the script, or else download the URL, and return any warnings. A failure leaves the output unchanged."""
        from carrot.transform.datasets.download import download_snapshot

        uri, warnings = self.step_uri, []
        with RecordedFile(uri.output_path, context.ledger).open_replacement() as file:
            if uri.code_path.is_file():
                warnings = StepProcess(self.uri, file.name).run(context)
            else:
                download_snapshot(uri, file)
            if not Path(file.name).stat().st_size:
                raise CarrotError(f"its source gave an empty file. Check {dvc_file.path} and any {uri.code_path}.")
            dvc_file.verify_checksum(Path(file.name))
        return warnings


class StepTask(Task):
    """The task runs a step's code in a child process, and replaces the step's dataset if it succeeds."""

    fingerprint_id = "StepTask"
    is_invalidated_by_parents = False

    uri: str
    needs: tuple[str, ...] = ()

    @property
    def step_uri(self) -> StepUri:
        return StepUri.parse(self.uri)

    def get_reader_version(self) -> int:
        return READER_VERSION

    def reads(self, context: Context) -> Iterable[Path]:
        code_files = dict.fromkeys([*self.step_uri.find_source_files(), *self.step_uri.find_python_files()])
        return [*code_files, *(path for uri in self.needs for path in _list_output_files(StepUri.parse(uri)))]

    def get_definition_files(self) -> Iterable[Path]:
        """Return the step's Python files, because a new import in one of them adds an input."""
        return self.step_uri.find_python_files()

    def writes(self) -> Iterable[Path]:
        return [self.step_uri.output_path]

    def get_io(self, context: Context) -> TaskIO:
        dependencies = list(map(StepUri.parse, self.needs))
        inputs = [uri.output_path for uri in dependencies] + [uri.dvc_path for uri in dependencies if uri.is_snapshot]
        inputs += self.step_uri.find_python_files()
        return TaskIO([*inputs, *self.step_uri.source_patterns], [self.step_uri.output_path])

    def can_open_database(self, file: Path | None) -> bool:
        return False

    def get_output_signature(self, context: Context) -> str:
        return compute_digest([(path, get_stat_signature(path)) for path in _list_output_files(self.step_uri)])

    def get_result_version(self, context: Context) -> str:
        return compute_digest(list(map(context.ledger.get_file_digest, _list_output_files(self.step_uri))))

    def inspect_inputs(self, context: Context, stale_paths: Collection[Path]) -> Outcome:
        if not self.step_uri.code_path.is_file():
            raise CarrotError(f"there is no {self.step_uri.code_path}. Write it, or correct the dag.")
        return Outcome()

    def run(self, context: Context) -> Outcome:
        self.inspect_inputs(context, ())
        uri = self.step_uri
        # Both end with the same components as the output path, from which a step may derive the dataset's name.
        staging_path, backup_path = (Path("data", name, uri.catalog_path) for name in (".drafts", ".replaced"))
        with ListedDirectory(uri.output_path).replace(staging_path, backup_path):
            checksum = compute_digest([(path, context.ledger.get_file_digest(path)) for path in self.reads(context)])
            warnings = StepProcess(self.uri, str(staging_path.absolute()), list(self.needs), checksum).run(context)
            if not (staging_path / INDEX_FILE_NAME).is_file():
                raise CarrotError(f"{uri.code_path} saved no dataset. Call `create_dataset(dest_dir, tables)`.")
        table_names = DatasetDirectory(uri.output_path).table_names
        return Outcome({"destination": str(uri.output_path), "tables": table_names}, warnings=warnings)


class GrapherTask(WarehouseTask):
    """The task upserts a grapher dataset into the warehouse schema `grapher`, in one transaction."""

    fingerprint_id = "GrapherTask"
    is_invalidated_by_parents = False

    uri: str

    def get_table_access(self, ledger: Ledger) -> TableAccess:
        return TableAccess(
            [StepUri.parse(self.uri).output_path], shared_tables=[table.name for table in GRAPHER_TABLES]
        )

    def run(self, context: Context) -> Outcome:
        from carrot.transform.datasets.grapher_upsert import upsert_dataset
        from carrot.transform.datasets.grapher_variables import read_variables

        uri = StepUri.parse(self.uri)
        variables = read_variables(dataset := DatasetDirectory(uri.output_path))
        with open_transaction(self.warehouse, context, [table.name for table in GRAPHER_TABLES]) as transaction:
            # Other projects may share the warehouse, and must not assign ids concurrently.
            transaction.database.acquire_lock("grapher")
            dataset_id = upsert_dataset(transaction, uri, dataset.read_index(), variables)
        row_count = sum(len(variable.values) for variable in variables)
        return Outcome({"dataset_id": dataset_id, "variables": len(variables), "row_count": row_count})


def _list_output_files(uri: StepUri) -> list[Path]:
    """Return all files of `uri` that a dependent step may read."""
    if uri.is_snapshot:
        return [uri.output_path, uri.dvc_path]
    return sorted(filter(Path.is_file, uri.output_path.glob("**/[!.]*")))
