"""Replaces the country names in a table by canonical names, using the step's mapping and exclusion files."""

import json
import unicodedata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from carrot.errors import CarrotError, format_names, suggest_name
from carrot.transform.datasets.step_process import add_step_warning

if TYPE_CHECKING:
    import pandas as pd

MAX_LISTED_NAMES = 10


def harmonize_countries(
    df: pd.DataFrame,
    countries_file: Path | str,
    excluded_countries_file: Path | str | None = None,
    country_col: str = "country",
) -> pd.DataFrame:
    """Return `df` with canonical country names, and without the rows of excluded countries.

    Args:
        df: The table, which is not modified.
        countries_file: A JSON object that maps each raw name to its canonical name.
        excluded_countries_file: A JSON list of raw names. The default is `NAME.excluded_countries.json`, in the
            directory of `countries_file`.
        country_col: The column or index level that has the names.

    Raises:
        CarrotError: A name is neither mapped nor excluded, or a file is invalid.
    """
    mapping_path = Path(countries_file)
    exclusions_path = Path(excluded_countries_file or get_exclusions_path(mapping_path))
    index_names = list(df.index.names) if country_col in df.index.names else []
    rows = df.reset_index() if index_names else df
    if country_col not in rows:
        hint = suggest_name(country_col, map(str, rows.columns))
        raise CarrotError(f"the table has no column '{country_col}'. {hint}")
    mapping = {
        normalize_country_name(raw_name): normalize_country_name(name)
        for raw_name, name in read_country_mapping(mapping_path).items()
    }
    raw_names = rows[country_col].astype("string").fillna("")
    names = raw_names.map({name: normalize_country_name(name) for name in raw_names.unique()})
    is_excluded = names.isin(list(map(normalize_country_name, read_excluded_countries(exclusions_path))))
    if unmapped_names := sorted(set(names[~is_excluded].unique()) - mapping.keys()):
        raise CarrotError(
            f"{mapping_path.name} does not map {format_names(list(map(repr, unmapped_names)), MAX_LISTED_NAMES)}. "
            f"Map them with `carrot harmonize`, or list them in {exclusions_path.name}."
        )
    if excluded_count := int(is_excluded.sum()):
        add_step_warning(f"rows dropped because {exclusions_path.name} lists their country: {excluded_count:,}.")
    rows = rows[~is_excluded].assign(**{country_col: names[~is_excluded].map(mapping).array})
    return rows.set_index(index_names) if index_names else rows


def get_exclusions_path(mapping_path: Path) -> Path:
    """Return the path of the `NAME.excluded_countries.json` that belongs to a `NAME.countries.json`."""
    stem = mapping_path.name.removesuffix(".json").removesuffix(".countries")
    return mapping_path.with_name(f"{stem}.excluded_countries.json")


def normalize_country_name(name: str) -> str:
    """Return `name` in Unicode NFC, with single plain spaces between its words."""
    return " ".join(unicodedata.normalize("NFC", name).replace("\0", " ").split())


def read_country_mapping(path: Path) -> dict[str, str]:
    """Return the canonical name for each raw name, or an empty dict if `path` does not exist."""
    mapping = _read_json(path, default={})
    if not isinstance(mapping, dict):
        raise CarrotError(f'{path} must be a JSON object, such as {{"raw name": "Canonical name"}}.')
    for raw_name, name in mapping.items():
        if not isinstance(name, str) or not normalize_country_name(name):
            raise CarrotError(
                f"{path} maps '{raw_name}' to no name. Set a name, or move it to {get_exclusions_path(path).name}."
            )
    return mapping


def read_excluded_countries(path: Path) -> list[str]:
    """Return the raw names to exclude, or an empty list if `path` does not exist."""
    names = _read_json(path, default=[])
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise CarrotError(f'{path} must be a JSON list of strings, such as ["raw name"].')
    return names


def _read_json(path: Path, default: Any) -> Any:
    """Parse `path`, rejecting keys that normalize to the same name but have different values."""

    def build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        normalized_mapping: dict[str, Any] = {}
        for key, value in pairs:
            if normalized_mapping.setdefault(normalize_country_name(key), value) != value:
                raise CarrotError(f"{path} maps '{key}' twice. Remove one entry.")
        return dict(pairs)

    try:
        return json.loads(path.read_bytes(), object_pairs_hook=build_object)
    except FileNotFoundError:
        return default
    except json.JSONDecodeError as error:
        raise CarrotError(f"{path}:{error.lineno}: not valid JSON: {error.msg}.") from None
    except UnicodeDecodeError:
        raise CarrotError(f"{path} is not valid UTF-8. Save it in that encoding.") from None
