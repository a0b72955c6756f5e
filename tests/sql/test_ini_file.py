"""Reading PostgreSQL connection parameters from an INI file."""

import pytest

from carrot.config.connections import IniSection
from carrot.sql.postgres_parameters import read_ini_parameters


def parse_ini_lines(project, lines):
    path = project.write("database.ini", f"[site]\n{lines}\n")
    return read_ini_parameters(IniSection(ini=path, connection_name="site"))


@pytest.mark.parametrize(
    ("raw_value", "expected"),
    [
        ("omop", "omop"),
        ('"omop"', "omop"),
        ("'omop'  ; live", "omop"),
        ("omop  # live", "omop"),
        ("omop#2", "omop#2"),
        ('"omop #2"', "omop #2"),
    ],
)
def test_read_ini_parameters_strips_quotes_and_comments(project, raw_value, expected):
    assert parse_ini_lines(project, f"Database = {raw_value}") == {"dbname": expected}


@pytest.mark.parametrize("password", ['"open"', "open #sesame", "100%;"])
def test_read_ini_parameters_keeps_password_verbatim(project, password):
    assert parse_ini_lines(project, f"password = {password}") == {"password": password}
