"""Finds the vocabulary's files. A run with nothing to do uses this module, so it imports no data library."""

from pathlib import Path

from carrot.errors import ConfigError, InputError, format_os_error
from carrot.extract.discovery import find_table_file, list_table_files
from carrot.omop.table_specs import VOCABULARY_TABLES

# Athena ships the CPT4 concepts in this file, without their licensed names. Its cpt.sh downloads the names, appends the
# concepts to CONCEPT.csv, and leaves this file unchanged.
CPT4_FILE = "concept_cpt4"
# Within the state directory, the parent of each export of a vocabulary in a database.
VOCABULARY_EXPORTS_DIRECTORY = "vocabulary_exports"


def is_database_export(directory: Path) -> bool:
    """Return whether `directory` is one that `VocabularyExportTask` writes."""
    return directory.parent.name == VOCABULARY_EXPORTS_DIRECTORY


def find_vocabulary_files(directory: Path) -> dict[str, Path]:
    """Return the files in `directory` by table name, and the file of CPT4 concepts under the key `CPT4_FILE`.

    The result is empty for a vocabulary in a database that has not been exported yet.

    Raises:
        ConfigError: `directory` cannot be listed, has no concept table, or has several files for one table.
    """
    if is_database_export(directory) and not (directory / "concept.csv").exists():
        return {}
    try:
        file_names = list_table_files(directory)
        files = {name: find_table_file(name, directory, file_names) for name in (*VOCABULARY_TABLES, CPT4_FILE)}
    except OSError as error:
        raise ConfigError(
            f"Cannot list the vocabulary {format_os_error(error)}. "
            "Set `vocabulary` to the directory into which Athena's download is unzipped."
        ) from None
    except InputError as error:
        raise ConfigError(str(error)) from None
    if not files["concept"]:
        raise ConfigError(f"The vocabulary {directory} has no CONCEPT.csv. Unzip Athena's files there.")
    return {table_name: directory / file for table_name, file in files.items() if file}
