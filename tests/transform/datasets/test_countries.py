"""`harmonize_countries`: name normalization and invalid mapping files."""

import json

import pandas as pd
import pytest

from carrot.datasets import harmonize_countries
from carrot.errors import CarrotError


def harmonize_names(tmp_path, names, mapping_text, excluded=()):
    (tmp_path / "a.countries.json").write_text(mapping_text)
    (tmp_path / "a.excluded_countries.json").write_text(json.dumps(excluded))
    table = pd.DataFrame({"country": pd.Series(names, dtype="string")})
    return harmonize_countries(table, tmp_path / "a.countries.json")["country"].tolist()


def test_harmonize_countries_spacing_and_normalization_form_are_ignored(tmp_path):
    names = ["Curac\u0327ao", "Viet\xa0Nam ", "US", "R\xe9union"]
    mapping = {"Cura\xe7ao": "Curacao", "Viet  Nam": " Vietnam", "US": "United\xa0States"}
    result = harmonize_names(tmp_path, names, json.dumps(mapping), ["Re\u0301union"])
    assert result == ["Curacao", "Vietnam", "United States"]


def test_harmonize_countries_empty_table_stays_empty(tmp_path):
    assert harmonize_names(tmp_path, [], "{}") == []


@pytest.mark.parametrize(
    ("mapping_text", "expected_message"),
    [
        ('{"US": "United States", "US ": "Russia"}', "maps 'US ' twice"),
        ('{"US": null}', "maps 'US' to no name"),
        ('{\n"US": "United States",}', ":2: not valid JSON: Illegal trailing comma"),
    ],
)
def test_harmonize_countries_invalid_mapping_names_cause(tmp_path, mapping_text, expected_message):
    with pytest.raises(CarrotError, match=expected_message):
        harmonize_names(tmp_path, ["US"], mapping_text)
