"""Delimited text as databases, statistics packages and archivers write it."""

import bz2
import gzip
import io
import zipfile
from compression import zstd

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from carrot.errors import InputError
from carrot.extract.readers.delimited import reader
from carrot.extract.readers.table import read_table
from tests.support.delimited import COMPRESSORS, make_zip, read_text_table

TEXT = "id,note\n1,a\n2,b\n"
ROWS = [["id", "note"], ["1", "a"], ["2", "b"]]
STRAY_QUOTES = {
    "two lines": 'id,note,code\n1,"sore,A\n2,wound 3",B\n',
    "rows between": 'id\tnote\tcode\n1\t"sore\tA\n2\tok\tB\n\n3\t3"\tC\n',
    "quote as whole value": 'id,code,note\n1,A,"\n2,B,ok\n3,C,"\n',
    "other column": 'id,note,unit\n1,"sore,cm\n2,ok,cm\n3,ok,3"\n',
    "first column": 'note,id\n"sore,1\n3",2\n',
    "ids with letters": 'id,note\nann,"sore\nbob,3"\n',
    "names with spaces": 'id,name,note\n1,Bo,"sore\n2,Mary Ann,3"\n',
    "trailing separators": 'id,note,\n1,"sore,\n2,3",\n',
    "in the header": 'id,"note\n1,a\n2,3"\n',
    "long value": 'id,note\n1,"sore\n' + "2,ok\n" * 40_000 + '3,3"\n',
}


def split_lines(text):
    separator = "\t" if "\t" in text else ","
    return [line.split(separator) for line in text.splitlines() if line]


@pytest.mark.parametrize("text", STRAY_QUOTES.values(), ids=STRAY_QUOTES)
@pytest.mark.parametrize("columns", [(), ["id"]])
def test_stray_quotes_without_option_error_names_quote_char(project, text, columns):
    with pytest.raises(InputError, match=r"t.csv, row [12]: .* `quote_char: none`"):
        read_text_table(project.write("t.csv", text), columns)


@pytest.mark.parametrize("text", STRAY_QUOTES.values(), ids=STRAY_QUOTES)
def test_stray_quotes_with_quote_char_none_are_text(project, text):
    assert read_text_table(project.write("t.csv", text), quote_char="none") == split_lines(text)


def test_stray_quotes_with_explicit_quote_char_enclose_one_value(project):
    path = project.write("t.csv", STRAY_QUOTES["two lines"])
    assert read_text_table(path, quote_char='"')[1:] == [["1", "sore,A\n2,wound 3", "B"]]


def test_stray_quote_among_ragged_rows_error_names_quote_char(project):
    text = 'id,note,code\n1,"sore, left,A\n2,ok,B\n3,a, b,C\n4,3",D\n'
    with pytest.raises(InputError, match=r"row 2: .* `quote_char: none`"):
        read_text_table(project.write("t.csv", text))


@pytest.mark.parametrize(
    "row",
    [
        ["1", "2020-01-02", "first line\nsecond line"],
        ["1", "2020-01-02", "Seen today\nBP 120/80, pulse 70, afebrile"],
        ["1", "cough, fever\nrest, fluids", "2020-01-02"],
        ["cough, fever, rash\nrest", "1", "2020-01-02"],
        ["1", "two\n\nparagraphs", "and\r\nanother"],
        ["1", "2020-01-02", "Plan:\n1,2,3\nthen review\nin a week\nor two"],
    ],
)
def test_multiline_quoted_value_without_option_is_one_value(project, row):
    text = "a,b,c\n" + ",".join(f'"{value}"' if "\n" in value else value for value in row) + "\n"
    assert read_text_table(project.write("t.csv", text), ["a"])[1:] == [row]


@pytest.mark.parametrize("value", ['"Big" toe', '"said "no" twice"', '5" by 3"', '"a,b" c'])
def test_value_with_text_after_closing_quote_is_read_verbatim(project, value):
    path = project.write("t.csv", f'id,note\n1,{value}\n2,"x, ""y"""\n')
    assert read_text_table(path)[1:] == [["1", value], ["2", 'x, "y"']]


ESCAPED_VALUES = {
    r'"said \"no, thanks\" twice"': 'said "no, thanks" twice',
    r'"5\" tall"': '5" tall',
    r'"5\""': '5"',
    r'"\"a\""': '"a"',
    r'"a\",b"': 'a",b',
    '"one\ntwo \\"b\\" c"': 'one\ntwo "b" c',
}


@pytest.mark.parametrize("value", ESCAPED_VALUES)
def test_backslash_quote_without_option_error_names_escape_char(project, value):
    path = project.write("t.csv", f'id,note\n1,"x"\n2,{value}\n3,"y"\n')
    with pytest.raises(InputError, match=r"t.csv, row 3: .* `escape_char: '\\'`"):
        read_text_table(path)


@pytest.mark.parametrize(
    ("value", "expected"), [*ESCAPED_VALUES.items(), (r"\N", r"\N"), (r"C:\new", r"C:\new"), (r"a\,b\\", "a,b\\")]
)
def test_escape_char_makes_only_special_characters_literal(project, value, expected):
    path = project.write("t.csv", f"id,note\n1,{value}\n")
    assert read_text_table(path, escape_char="\\")[1:] == [["1", expected]]


@pytest.mark.parametrize(
    ("value", "expected"), [(r'"C:\a,b\"', "C:\\a,b\\"), (r'"\""x\"""', r"\"x\""), (r'{"a":"\"b"}', r'{"a":"\"b"}')]
)
def test_backslash_in_standard_csv_needs_no_option(project, value, expected):
    assert read_text_table(project.write("t.csv", f"id,note\n1,{value}\n"))[1] == ["1", expected]


@pytest.mark.parametrize("separator", ["^", "~", ":", "¦", "\x1f", "→", " "])
@pytest.mark.parametrize("columns", [(), ["id"]])
def test_unusual_separator_without_option_error_names_separator(project, separator, columns):
    path = project.write("t.csv", f"id{separator}note\n1{separator}a,b\n2{separator}c,d\n")
    with pytest.raises(InputError, match="`separator"):
        read_text_table(path, columns)
    assert read_text_table(path, columns, separator=separator)[1:] == [["1", "a,b"], ["2", "c,d"]]


@pytest.mark.parametrize(
    "text",
    [
        "full name\nAnn Lee\nBo Ray\n",
        "time\n12:30\n13:00\n",
        "mail\na@b.org\nc@d.org\n",
        "tags\nx\ny\na;b\nc;d\nz\n",
        "street name\nMain Street\n12 Oak\nElm Road\n",
    ],
)
def test_single_column_with_punctuation_needs_no_option(project, text):
    assert read_text_table(project.write("t.csv", text)) == split_lines(text)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("columns", [(), ["id"]])
def test_wide_encoding_without_option_error_names_encoding(project, encoding, columns):
    path = project.write("t.csv", TEXT.encode(encoding))
    with pytest.raises(InputError, match=r"`encoding` \(under `sources.t.csv.reader`\)"):
        read_text_table(path, columns, source_name="t.csv")
    assert read_text_table(path, columns, encoding=encoding) == ROWS


def test_nul_as_whole_value_is_empty(project):
    path = project.write("t.csv", 'id,a,b\n\0,\0,x\n2,"\0",\0\r\n')
    assert read_text_table(path)[1:] == [["", "", "x"], ["2", "", ""]]


def test_nul_inside_value_fails(project):
    with pytest.raises(InputError, match=r"near row 3: .* NUL"):
        read_text_table(project.write("t.csv", "id,a\n1,\0\n2,a\0b\n"))


CLIENT_OUTPUTS = {
    "trimmed": "id,note\n--,----\n1,a\n2,b\n\n(2 rows affected)\n",
    "padded": "id   ,note  \r\n-----,------\r\n    1,a     \r\n    2,b     \r\n\r\n(2 rows affected)\r\n",
    "fixed width": "id    note  \n----- ------\n    1 a     \n    2 b\n\n(2 rows affected)\n",
    "messages": "Changed database context to 'x'.\nid|note\n--|----\n1|a\n2|b\n"
    "\n(2 row(s) affected)\n\nCompletion time: 2024-01-02T03:04:05\n",
    "psql": " id | note \n----+------\n  1 | a\n  2 | b\n(2 rows)\n\n",
    "sqlplus": "\nid,note\n--,----\n1,a\n2,b\n\n2 rows selected.\n",
    "end-of-file byte": TEXT + "\x1a",
    "concatenated": "id,note\n1,a\n\ufeffid,note\n2,b\n",
}


@pytest.mark.parametrize("text", CLIENT_OUTPUTS.values(), ids=CLIENT_OUTPUTS)
@pytest.mark.parametrize("columns", [(), ["id", "note"]])
def test_sql_client_output_gives_only_data_rows(project, text, columns):
    rows = read_text_table(project.write("t.csv", text), columns)
    assert [[value.strip() for value in row] for row in rows] == ROWS


def test_sql_client_footer_across_block_boundary_is_skipped(project, monkeypatch):
    text = "id,note\n" + "1,a\n" * 500 + "\n(500 rows affected)\n"
    monkeypatch.setattr(reader, "HEAD_BYTES", len(text) - 7)
    monkeypatch.setattr(reader, "BLOCK_BYTES", 7)
    assert len(read_text_table(project.write("t.csv", text))) == 501


def test_row_of_single_dashes_is_read_as_data(project):
    assert read_text_table(project.write("t.csv", "id,note\n-,-\n"))[1:] == [["-", "-"]]


def test_fixed_width_rows_out_of_alignment_are_ragged(project):
    text = "id    note  \n----- ------\n    1 a, é b\nrest\n1234567 b\n    2 too long\n"
    (batch,) = read_table(project.write("t.csv", text), ["note"])
    assert batch.columns["note"].to_pylist() == ["a, é b"]
    assert [*map(list, (batch.row_numbers, batch.short_rows, batch.long_rows))] == [[3], [4], [5, 6]]


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("id,note\nold,names\nid,note\n1,a\n2,b\n", {"header_row": 3}),
        ("1,a\n2,b\n", {"column_names": ["id", "note"]}),
        (TEXT, {"column_names": ["id", "note"]}),
        ("Title\nx,y\n1,a\n2,b\n", {"column_names": ["id", "note"], "header_row": 2}),
        (TEXT + "\nTotal,2\n\n,\n", {"skip_footer_rows": 1}),
        (TEXT + "\nTotal,2\n", {"skip_footer_rows": 2}),
        (TEXT + '"Notes:\nnone"\n"unclosed', {"skip_footer_rows": 2}),
    ],
)
@pytest.mark.parametrize("columns", [(), ["id"]])
def test_header_and_footer_options_select_rows(project, text, options, columns):
    assert read_text_table(project.write("t.csv", text), columns, **options) == ROWS


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("1,a\n", {}, "no column 'id'.* set `column_names`"),
        (TEXT, {"header_row": 2}, "no column 'id'.* `header_row`"),
        (TEXT, {"header_row": 9}, "`header_row`"),
        ("1,a\n", {"column_names": ["x", "y"]}, "no column 'id'.* `column_names`"),
        ("1,a,b\n", {"column_names": ["id", "y"]}, "3 values, but 2 columns .* `column_names`"),
        ("'id','note'\n'1','a'\n", {}, "`quote_char"),
        (TEXT + "Source: the ward\n", {}, "row 4: .* `skip_footer_rows`"),
        (TEXT, {"separator": '"'}, "`separator` equals the quote"),
    ],
)
def test_wrong_or_missing_option_error_names_option(project, text, options, message):
    with pytest.raises(InputError, match=message):
        read_text_table(project.write("t.csv", text), ["id"], **options)


def test_values_under_unnamed_last_columns_are_read(project):
    path = project.write("t.csv", "id,a,,\n1,2,3,4\n5,6\n")
    assert read_text_table(path)[1:] == [["1", "2", "3", "4"], ["5", "6", "", ""]]


@pytest.mark.parametrize("trailing", ["", ","])
def test_shifted_row_under_trailing_separator_is_rejected(project, trailing):
    rows = ["1,a,A", "2,b,B", "3,c, d,C"]
    path = project.write("t.csv", "id,note,code,\n" + "".join(f"{row}{trailing}\n" for row in rows))
    (batch,) = read_table(path, ["id", "code"])
    assert (list(batch.row_numbers), list(batch.long_rows)) == ([2, 3], [4])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv.bz2", bz2.compress(b"id,note\n1,a\n") + bz2.compress(b"2,b\n")),
        ("t.csv.zst", zstd.compress(b"id,note\n1,a\n") + zstd.compress(b"2,b\n")),
        ("t.ZIP", make_zip({"README.txt": "x", "d/": "", "d/t.dat": TEXT, "__MACOSX/._t": "x"})),
        ("t.zip", make_zip({"t.csv.gz": gzip.compress(TEXT.encode())})),
        ("t.zip", make_zip({"t.csv": TEXT}, zipfile.ZIP_LZMA)),
    ],
    ids=["bz2 streams", "zstd frames", "zip with extras", "gzip in zip", "lzma in zip"],
)
def test_compressed_file_is_read(project, name, content):
    assert read_text_table(project.write(name, content)) == ROWS


@pytest.mark.parametrize("suffix", [".bz2", ".zst", ".zip"])
def test_truncated_compressed_file_fails(project, suffix):
    content = COMPRESSORS[suffix](TEXT.encode() * 100)[:-8]
    with pytest.raises(InputError, match="truncated"):
        read_text_table(project.write(f"t.csv{suffix}", content))


def test_zip_with_wrong_checksum_fails(project):
    content = make_zip({"t.csv": TEXT}, zipfile.ZIP_STORED).replace(b"1,a", b"1,x")
    with pytest.raises(InputError, match="damaged"):
        read_text_table(project.write("t.zip", content))


@pytest.mark.parametrize("member_names", [(), ("a.csv", "b.csv")])
def test_zip_without_exactly_one_table_fails(project, member_names):
    with pytest.raises(InputError, match=f"holds {len(member_names)} files"):
        read_text_table(project.write("t.zip", make_zip(dict.fromkeys(member_names, TEXT))))


@pytest.mark.parametrize("suffix", [".bz2", ".zst", ".zip"])
def test_compressed_oversized_row_fails_at_size_limit(project, monkeypatch, suffix):
    monkeypatch.setattr(reader, "MAX_ROW_BYTES", 1 << 20)
    compress, line = COMPRESSORS[suffix], b"x" * (1 << 20)
    if suffix == ".zip":
        content = compress(b"id,note\n1," + line * 30)
    else:
        content = compress(b"id,note\n1,") + compress(line) * 5000
    with pytest.raises(InputError, match="row 2: longer than 1 MB"):
        read_text_table(project.write(f"t.csv{suffix}", content), ["id"])


@pytest.mark.parametrize("suffix", [".gz", ".zip"])
def test_compressed_binary_file_is_read_and_named_in_errors(project, suffix):
    buffer = io.BytesIO()
    pq.write_table(pa.table({"id": [1, 2], "note": ["a", "b"]}), buffer)
    compress = {".gz": gzip.compress, ".zip": lambda content: make_zip({"t.parquet": content})}
    path = project.write(f"t.parquet{suffix}", compress[suffix](buffer.getvalue()))
    assert read_text_table(path) == ROWS
    path.write_bytes(compress[suffix](b"not Parquet"))
    with pytest.raises(InputError, match=f"t.parquet{suffix}"):
        read_text_table(path)


def test_compressed_json_is_not_read_as_text(project):
    with pytest.raises(InputError, match=r"holds a \.json file"):
        read_text_table(project.write("t.json.bz2", bz2.compress(b'{"id": 1}\n{"id": 2}\n')))
