"""Database connection settings: URLs, environment variables and INI files."""

import pytest

from tests.support.postgres import PASSWORD
from tests.support.rules import write_clinic
from tests.support.targets import on_targets


def contains_password(directory):
    files = (path for path in directory.rglob("*") if path.is_file() and path.name != "config.yml")
    return any(PASSWORD.encode() in path.read_bytes() for path in files)


@on_targets("postgres")
def test_url_environment_and_ini_file_identify_same_output(project, monkeypatch):
    write_clinic(project, output=project.url).run()
    assert not contains_password(project.directory)
    assert next(project.directory.glob("carrot-cache/*-cdm/reports/summary.tsv"))
    database_name, port = project.url.rpartition("/")[2], project.server.port
    parameters = {"host": "127.0.0.1", "port": port, "database": database_name, "user": "carrot"}
    lines = "".join(f"{key} = {value}\r\n" for key, value in (parameters | {"password": PASSWORD}).items())
    project.write("database.ini", f"\ufeff[local]\r\n{lines}")
    write_clinic(project, output={"database": {"ini": "database.ini", "connection_name": "local"}})
    assert "recovers" not in project.run().output
    for key, value in (parameters | {"password": PASSWORD}).items():
        monkeypatch.setenv(f"PG{key.upper()}", str(value))
    assert "recovers" not in write_clinic(project, output={"database": "postgresql://"}).run().output
    assert len(project.read_table("person")) == 2


@on_targets("postgres")
@pytest.mark.parametrize(("password", "status"), [("wr0ng", 1), ("a@wr0ng", 2), ("a/wr0ng", 2), ("wr0ng%", 2)])
def test_wrong_or_malformed_password_is_not_printed(project, password, status):
    write_clinic(project, output={"database": project.url.replace(PASSWORD, password)})
    assert "wr0ng" not in project.run(status=status).output
    assert "wr0ng" not in project.run("status", status=None).output


@pytest.mark.parametrize(
    ("output", "expected_message"),
    [
        ({"database": "mysql://u:wr0ng@127.0.0.1/x"}, "must be a postgresql:// URL"),
        ({"database": "x.duckdb", "schem": "a"}, "Did you mean 'schema'?"),
        ({"database": "x.duckdb", "tables": {"persons": "p"}}, "Did you mean 'person'?"),
        ({"database": "x.duckdb", "tables": {"person": "death"}}, "both person and death"),
        ({"database": "x.duckdb", "private_schema": "cdm"}, "another schema"),
        ({"database": {"connection_name": "a"}}, "cannot read database.ini"),
        ("postgresql:/u:wr0ng@127.0.0.1/x", "must be a postgresql:// URL"),
        ("postgresql//u:wr0ng@127.0.0.1/x", "must be a postgresql:// URL"),
        ("host=127.0.0.1 password=wr0ng", "must be a postgresql:// URL"),
        ({"bclink": {}}, "'cache' is missing"),
        ({"cache": "c", "bclink": {"tables": {"person": "p; DROP"}}}, "letters, digits"),
        ({"cache": "c", "bclink": {"dryrun": True}}, "Did you mean 'dry_run'?"),
    ],
)
def test_invalid_output_config_is_rejected_without_password(project, output, expected_message):
    message = write_clinic(project, output=output).run(status=2).output
    assert expected_message in message
    assert "config.yml:" in message
    assert "wr0ng" not in message
