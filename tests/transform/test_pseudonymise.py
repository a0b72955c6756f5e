"""The `pseudonymise` command: digests, reader options, and layouts that could leak an id."""

import gzip
import os

import pytest

from tests.support.delimited import COMPRESSORS

DIGEST = "e428669397a3d0c72d46f6d5afe9a8ae20ea675883c0e7709efa84782806639b"
COMMAND = ("pseudonymise", "--id", "ID", "-o", "out")


@pytest.mark.parametrize(
    ("value", "salt", "expected_digest"),
    [("pk10009", "12345", DIGEST), ("101", "", "16dc368a89b428b2485484313ba67a3912ca03f2b2b42429174a4f8b3dc84e44")],
)
def test_pseudonymise_known_value_and_salt_give_known_digest(project, value, salt, expected_digest):
    project.write("t.csv", f"ID\n{value}\n")
    project.run_cli(*COMMAND, "--salt", salt, "--chunksize", "10", "t.csv")
    assert (project.directory / "out/t.csv").read_text() == f"ID\n{expected_digest}\n"


@pytest.mark.parametrize("name", ["t.csv", "t.csv.gz"])
def test_pseudonymise_other_columns_and_missing_ids_are_unchanged(project, name):
    text = '"a;b";ID;x;x;mother\nNA;{0};007; 1.50 ;{0}\n"say ""hi""\nthere";;;é;NULL\n'
    compress, decompress = (gzip.compress, gzip.decompress) if name.endswith("gz") else (bytes, bytes)
    project.write(name, compress(text.format("pk10009").encode()))
    result = project.run_cli(*COMMAND, "-c", "mother", name, env={"CARROT_SALT": "12345"})
    assert decompress((project.directory / "out" / name).read_bytes()).decode() == text.format(DIGEST)
    assert "12345" not in result.output


@pytest.mark.parametrize(
    ("text", "expected_message"), [("x,ID\n1,2\nsmith,john,p7\n", "row 3"), ("x,y\n1,2\n", "no column 'ID'")]
)
def test_pseudonymise_ragged_row_or_missing_id_column_writes_nothing(project, text, expected_message):
    project.write("t.csv", text)
    assert expected_message in project.run_cli(*COMMAND, "-s", "1", "t.csv", status=1).stderr
    assert list((project.directory / "out").iterdir()) == []


def test_pseudonymise_output_equal_to_input_is_rejected(project):
    project.write("out/t.csv", "ID\n1\n")
    assert "overwrite" in project.run_cli(*COMMAND, "-s", "1", "out/t.csv", status=2).stderr


def pseudonymise_text(project, text, *flags, status=0):
    """Pseudonymise `text`. Return the output with `DIGEST` replaced by `#`, or stderr if `status` is not 0."""
    project.write("t.csv", text)
    result = project.run_cli(*COMMAND, "-s", "12345", *flags, "t.csv", status=status)
    assert "pk10009" not in result.output
    if status:
        assert not (project.directory / "out/t.csv").exists()
        return result.stderr
    return (project.directory / "out/t.csv").read_text().replace(DIGEST, "#")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('x,ID\n"sore,p1\nok,pk10009\n3",p3\n', "row 2: a quoted value spans 3 lines"),
        ('ID,x\np1,"sore\npk10009,3"\n', "`--quote-char none`"),
        ('ID,"x\npk10009,3"\np2,y\n', "`--quote-char none`"),
        ('x,ID\n"5\\",pk10009",p1\n', "`--escape-char"),
        ("ID,x\np1,a\nx,ID\nb,pk10009\n", "row 3: it is a second header"),
        ("ID,x\np1,a\nmother,id\np2,pk10009\n", "row 3: it is a second header"),
        ("ID,pk10009,\nID,x,y\np1,a,b\n", "row 2: it is a second header"),
        ("Sorted by,ID\nID,x\npk10009,a\n", "`--header-row`"),
        ("x,ID,y\na,p1,b\nExported for pk10009\n", "`--skip-footer-rows`"),
        ("x,ID,y\na,p1,b\nExported for pk10009,,\n", "row 3: it holds only a note"),
        ("x,ID,\nsmith,john,pk10009\n", "row 2: it has a value after the last named column"),
        ("x,ID,y\na,p1,b\nc,p2,d\nsmith,john,pk10009,\n", "row 4: its number of separators"),
        (",ID,x\npk10009,pk10009,a\n", "row 2: the unnamed column 1 repeats the id"),
        ("ID,x\n4.85777E+09,a\n", "row 2, column 'ID': the id is in scientific notation"),
    ],
)
def test_pseudonymise_layout_that_could_leak_an_id_fails(project, text, message):
    assert message in pseudonymise_text(project, text, status=1)


@pytest.mark.parametrize(
    ("text", "flags", "expected"),
    [
        ("Patient pk10009\nID,x\npk10009,a\n", (), "ID,x\n#,a\n"),
        ("ID,id\npk10009,pk10009\n", (), "ID,id\n#,#\n"),
        ("ID,x\npk10009,a\nID,x\npk10009,b\n", (), "ID,x\n#,a\n#,b\n"),
        ("ID,state\npk10009,ID\n", (), "ID,state\n#,ID\n"),
        (",ID,x,\n0,pk10009,a,\n", (), ",ID,x\n0,#,a\n"),
        ("x,ID\na,pk10009,\nb,pk10009,\n", (), "x,ID\na,#\nb,#\n"),
        ("ID,x\n.,a\n\\N,b\n\0,c\n?,d\n", ("--na-value", "?"), "ID,x\n.,a\n\\N,b\n,c\n?,d\n"),
        ("ID        ,x\n----------,-\n  pk10009 ,a\n\n(1 row affected)\n", (), "ID        ,x\n#,a\n"),
        ('ID,x\npk10009,"a\npk10009,3"\n', ("--quote-char", "none"), 'ID,x\n#,"""a"\n#,"3"""\n'),
        ('ID,x\npk10009,"5\\""\n', ("--escape-char", "\\"), 'ID,x\n#,"5"""\n'),
        ('ID→x\npk10009→"a→b"\n', ("--separator", "→"), 'ID→x\n#→"a→b"\n'),
        ("a,pk10009\n", ("--column-names", "x,ID"), "x,ID\na,#\n"),
        ("By,ID\nID,x\npk10009,a\n", ("--header-row", "2"), "ID,x\n#,a\n"),
        ("x,ID\na,pk10009\nFor pk10009\n", ("--skip-footer-rows", "1"), "x,ID\na,#\n"),
        ("ID,x\npk10009,é\n".encode("utf-16"), ("--encoding", "utf-16"), "ID,x\n#,é\n"),
    ],
)
def test_pseudonymise_readable_layout_hashes_every_id(project, text, flags, expected):
    assert pseudonymise_text(project, text, *flags) == expected


@pytest.mark.parametrize(
    ("name", "output_name"), [("t.tsv.bz2", "t.tsv.gz"), ("t.csv.zst", "t.csv.gz"), ("t.zip", "t.csv.gz")]
)
def test_pseudonymise_compressed_input_gives_gzip(project, name, output_name):
    project.write(name, COMPRESSORS[name[name.rindex(".") :]](b"ID\npk10009\n"))
    project.run_cli(*COMMAND, "-s", "12345", name)
    content = (project.directory / "out" / output_name).read_bytes()
    assert gzip.decompress(content).decode() == f"ID\n{DIGEST}\n"


@pytest.mark.parametrize("flag", ["--encoding", "--separator", "--quote-char", "--escape-char"])
def test_pseudonymise_invalid_flag_is_usage_error(project, flag):
    assert f"{flag} must" in pseudonymise_text(project, "ID\n1\n", flag, "xyz", status=2)


def test_pseudonymise_imports_no_slow_library(project):
    project.write("t.csv", "ID\n1\n")
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    result = project.run_subprocess(*COMMAND, "-s", "1", "t.csv", env=environment)
    modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "pyarrow" in modules
    assert not modules & {"pydantic", "polars", "pandas.core"}
