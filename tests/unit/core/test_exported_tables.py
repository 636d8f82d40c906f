"""Files as databases, Spark, pandas, R, SAS and spreadsheets write them."""

import bz2
import gzip
import io
import lzma
import sys
import zipfile

import duckdb
import numpy as np
import pytest
import yaml
from typer.testing import CliRunner

from securesplit.cli import app
from securesplit.core.config.read_options import ReadOptions
from securesplit.core.errors import InputError
from securesplit.core.inputs.tabular import TableEncoder
from securesplit.core.tables.id_lists import read_ids
from securesplit.core.tables.table import read_table

TEXT = "id,x\na,1\nb,2\n"


@pytest.fixture
def read(tmp_path):
    def read(content, id_column="id", **options):
        path = tmp_path / "table"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, id_column, ReadOptions(**options))

    return read


def parquet(path, columns, rows=8):
    path.parent.mkdir(parents=True, exist_ok=True)
    duckdb.sql(f"SELECT {columns} FROM range({rows}) AS t(n)").to_parquet(str(path))
    return path


def cells(table, name):
    words, codes = table.words(name)
    return [words[code] for code in codes]


def fit(table, columns=None):
    return TableEncoder.fit(table, np.arange(len(table.ids)), columns)


def zipped(files):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return data.getvalue()


PACKED = {
    "zip": zipped({"out/t.csv": TEXT, "__MACOSX/out/._t.csv": "x", "README.md": "x"}),
    "bzip2": bz2.compress(TEXT.encode()),
    "xz": lzma.compress(TEXT.encode()),
}


@pytest.mark.parametrize("packing", PACKED)
def test_a_packed_table_is_read_unless_it_is_cut_short(read, packing):
    assert cells(read(PACKED[packing]), "x") == ["1", "2"]
    with pytest.raises(InputError, match=f"damaged {packing} file"):
        read(PACKED[packing][:-20])


OTHER_FORMATS = {
    "an Excel workbook.*Save the sheet as CSV": zipped({"[Content_Types].xml": "", "xl/a": ""}),
    "an Excel workbook": b"\xd0\xcf\x11\xe0\xa1\xb1",
    "a zip of 2 files. Unpack it": zipped({"a.csv": TEXT, "b.csv": TEXT}),
    "a SAS file": b"\0" * 12 + b"\xc2\xea\x81\x60",
    "an R data file": gzip.compress(b"X\n\0\0\0\3"),
    "a JSON file": b'{"id": 1, "x": 2}\n',
}


@pytest.mark.parametrize("message", OTHER_FORMATS)
def test_another_format_is_called_by_its_name(read, message):
    with pytest.raises(InputError, match=f"is {message}"):
        read(OTHER_FORMATS[message])


@pytest.mark.parametrize(
    ("text", "options", "note"),
    [
        ('id,note\na,"10\\" wide, flat"\nb,x\n', {"escape": "backslash"}, '10" wide, flat'),
        ('id\tnote\na\t"gold" tier\nb\tx\n', {"quote": "none"}, '"gold" tier'),
    ],
)
def test_other_quoting_has_an_option_that_the_refusal_names(read, text, options, note):
    ((key, value),) = options.items()
    with pytest.raises(InputError, match=f"line 2.*{key}={value}"):
        read(text)
    assert cells(read(text, **options), "note") == [note, "x"]


def test_single_quotes(read):
    assert cells(read("'id','x'\n'a','b, c'\n", quote="single"), "x") == ["b, c"]


def test_stray_quotes_do_not_swallow_rows_unnoticed(read, caplog):
    text = 'id,note,x\na,,1\nb,"see above,2\nc,plain,3\nd,screen 15",4\n'
    assert cells(read(text.replace(",", "\t")), "x") == ["1", "2", "3", "4"]
    assert read(text.replace(",", "\t"), quote="double").ids == read(text).ids == ["a", "b"]
    assert ["line 3: a value in quotes spans 3 lines" in one for one in caplog.messages] == [1, 1]
    assert "quote=none" in caplog.messages[1]
    assert read(text, quote="none").ids == ["a", "b", "c", "d"]


def test_text_of_several_lines_is_one_value(read, caplog):
    for text in ('id,note\na,"1 High St\nLeeds, UK"\n', 'id\tnote\tx\na\t"one\ntwo"\t1\n'):
        assert read(text).ids == ["a"]
    assert not caplog.records


@pytest.mark.parametrize("text", ["41, Clerk, no\n35, Cook, yes\n", "Ann;Clerk;no\nBo;Cook;no\n"])
@pytest.mark.parametrize("id_column", ["id", None])
def test_a_missing_header_is_named_and_can_be_given(read, text, id_column):
    with pytest.raises(InputError, match=r"seems to have no header.*header=A,B,C"):
        read(text, id_column)
    assert cells(read(text, id_column, header="id,job,y"), "job") == ["Clerk", "Cook"]


def test_years_and_positions_are_a_header(read):
    assert read("2023,2024\n5,7\n6,1\n", None).columns == ["2023", "2024"]
    assert read("0,1,y\n5,7,a\n6,1,b\n", None).columns == ["0", "1", "y"]


def test_check_and_split_number_the_rows_of_a_table_without_ids(tmp_path):
    path, out = tmp_path / "t.csv", tmp_path / "out"
    path.write_text("age;day;y\n30;2020w05;no\n41;2021w07;yes\nTotal;;\n")
    read = ["--read", "date_format=%Yw%U"]
    assert "2 rows" in CliRunner().invoke(app, ["check", str(path), *read]).stdout
    flags = ["--label", "y", "--parties", "2", "--out", str(out), *read]
    assert CliRunner().invoke(app, ["split", str(path), *flags]).exit_code == 0
    assert (out / "p0.csv").read_text() == "id,age\n1,30\n2,41\n"
    assert (out / "labels.csv").read_text() == "id,y\n1,no\n2,yes\n"
    party = yaml.safe_load((out / "job.yaml").read_text())["parties"]["p1"]
    assert party == {"path": "p1.csv", "id": "id", "read": {"date_format": ["%Yw%U"]}}


def test_check_escapes_what_the_terminal_cannot_show(tmp_path, monkeypatch):
    (tmp_path / "t.csv").write_text("id,town\na,Zürich\nb,Bern\n", "utf-8")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(shown := io.BytesIO(), "ascii"))
    app(["check", str(tmp_path / "t.csv"), "--id", "id"], standalone_mode=False)
    assert b"'z\\xfcrich'" in shown.getvalue()


@pytest.mark.parametrize("kind", ["DECIMAL(38, 10)", "DOUBLE", "FLOAT", "BIGINT"])
def test_a_whole_number_in_parquet_is_the_id_that_a_csv_file_has(tmp_path, caplog, kind):
    path = parquet(tmp_path / "t.parquet", f"(1000 * n)::{kind} AS id, n AS x", 3)
    table = read_table(path, "id")
    assert table.ids == read_ids(path) == ["0", "1000", "2000"]
    assert not caplog.records
    assert read_table(path, "id", ReadOptions(ids="text")).ids == table.written_ids()


def test_ids_that_a_float_cannot_hold_are_warned_of(tmp_path, caplog):
    read_table(parquet(tmp_path / "t.parquet", "(n + 1) * 1e17 AS id"), "id")
    assert "8 ids look like formatted numbers" in caplog.text


def test_ids_can_be_read_as_numbers(read):
    text = "id;x\n007;1\n8.0;1\n1,234;1\n0;1\nA07;1\n"
    assert read(text, ids="numbers").ids == ["7", "8", "1234", "0", "A07"]
    with pytest.raises(InputError, match="id '7' on line 2 and on line 7"):
        read(text + "7;1\n", ids="numbers")


@pytest.mark.parametrize(
    ("name", "numbers", "left_out"),
    [
        ("Unnamed: 0", [0, 1, 2, 0, 1, 2], True),
        ("Unnamed: 0.1", [4, 9, 1, 0, 7, 2], True),
        ("index", [400, 90, 1, 0, 7, 2], True),
        ("level_0", range(6), True),
        ("X", [1, 2, 5, 6, 9, 11], True),
        ("...1", range(1, 7), True),
        ("Obs", range(1, 7), True),
        ("ROW_NUMBER", range(1, 7), True),
        ("index", [100, 101.5, 99, 98, 103, 104], False),
        ("index", [3, 1, 3, 2, 1, 5], False),
        ("X", [640, 12, 333, 87, 901, 5], False),
    ],
)
def test_a_tools_row_number_is_no_feature(read, caplog, name, numbers, left_out):
    text = f"{name},id,v\n" + "".join(f"{n},r{row},{row % 2}\n" for row, n in enumerate(numbers))
    assert fit(read(text)).names == (["v"] if left_out else [name, "v"])
    assert ("is a row number" in caplog.text) == left_out
    assert fit(read(text, numbers=name)).names == [name, "v"]


def test_a_counter_under_any_other_name_is_warned_of(read, caplog):
    assert fit(read("id,lfd\n" + "".join(f"r{n},{n + 1}\n" for n in range(30)))).names == ["lfd"]
    assert "'lfd' counts the rows" in caplog.text


def test_the_row_names_of_r_are_left_out(read):
    table = read('"id"\t"x"\n"1"\t"a"\t5\n"2"\t"b"\t6\n')
    assert (table.ids, table.columns, cells(table, "x")) == (["a", "b"], ["x"], ["5", "6"])


def test_a_model_needs_no_pandas_index_unless_it_was_fitted_with_one(tmp_path, read):
    path = parquet(tmp_path / "t.parquet", "n AS id, n % 3 AS x, 2 * n AS __index_level_0__")
    table = read_table(path, "id")
    assert fit(table).encode(read("id,x\na,1\n")).shape == (1, 1)
    with_index = read_table(path, "id", ReadOptions(numbers="__index_level_0__"))
    assert (fit(with_index).encode(table) == fit(with_index).encode(with_index)).all()


def test_nested_columns_become_one_number_each(tmp_path, caplog):
    columns = """n AS id, [n, 2 * n] AS emb, {'calls': n, 'it''s': {'plan': 'p' || n % 2}} AS usage,
        {'type': 0, 'size': 2, 'indices': [n % 2], 'values': [5.0]} AS spark,
        to_days((n % 2)::INT) AS since, TIME '01:00' + to_hours(n % 2) AS hour,
        range(n % 2 + 1) AS ragged, ['a'] AS tags"""
    table = read_table(parquet(tmp_path / "t.parquet", columns), "id")
    fitted = {column["name"]: column for column in fit(table).state()["columns"]}
    assert {name: column["knots"][-1:] for name, column in fitted.items()} == {
        **{"since": [86_400], "hour": [7_200], "emb[0]": [7], "emb[1]": [14], "usage.calls": [7]},
        **{"usage.it's.plan": [], "spark[0]": [5], "spark[1]": [5]},
    }
    assert cells(table, "spark[1]")[:2] == ["0.0", "5.0"]
    assert "'ragged' has the type BIGINT[]" in caplog.text and "'tags' has" in caplog.text
    assert fit(table, ["emb"]).names == ["emb[0]", "emb[1]"]
    assert "emb[0]" not in read_table(table.path, "id", ReadOptions(ignore="emb")).columns


def test_a_model_that_took_a_list_for_a_category_still_gets_it(tmp_path):
    path = parquet(tmp_path / "t.parquet", "n AS id, [n % 2, 3] AS emb", 2)
    column = {"name": "emb", "kind": "category", "categories": ["[0, 3]", "[1, 3]"]}
    stored = TableEncoder.from_state(
        {"format": 1, "columns": [column], "left_out": [], "missing": None}
    )
    assert stored.encode(read_table(path, "id")).tolist() == [[1, 0], [0, 1]]


def test_a_partitioned_folder_is_one_table(tmp_path):
    folder = tmp_path / "day=1" / "bank[1].parquet"
    parquet(folder / "land=A%2FB" / "part-0.snappy.parquet", "n AS id, n AS x", 2)
    parquet(folder / "land=__HIVE_DEFAULT_PARTITION__" / "part-0", "2.5 AS x, n + 2 AS id", 1)
    for name in ("_SUCCESS", "_metadata", ".part-0.crc"):
        (folder / name).write_text("x")
    table = read_table(folder, "id")
    assert (table.ids, table.columns) == (["0", "1", "2"], ["x", "land"])
    assert (cells(table, "x"), cells(table, "land")) == (["0.0", "1.0", "2.5"], ["A/B", "A/B", ""])
    (folder / "_delta_log").mkdir()
    with pytest.raises(InputError, match="Delta format"):
        read_table(folder, "id")


def test_a_folder_of_csv_parts_is_one_table(tmp_path):
    (tmp_path / "part-0.csv").write_text(TEXT)
    (tmp_path / "part-1.csv").write_text("")
    (tmp_path / "part-2.csv.gz").write_bytes(gzip.compress(b"id,x\nc,3\n"))
    assert cells(read_table(tmp_path, "id"), "x") == ["1", "2", "3"]
    for text, message in (
        ("id,x\nd,4\nb,5\n", "on line 3 of part-0.csv and on line 3 of part-3.csv"),
        ("id,y\nd,4\n", "part-3.csv has another header"),
    ):
        (tmp_path / "part-3.csv").write_text(text)
        with pytest.raises(InputError, match=message):
            read_table(tmp_path, "id")


def test_read_options_survive_flags_and_storage():
    options = ReadOptions(
        header=["id", "a, b"],
        quote="none",
        escape="backslash",
        ids="numbers",
        date_format="%b %d, %Y",
        last_year=2030,
    )
    flags = ['header=["id", "a, b"]', "quote=none", "escape=backslash", "ids=numbers"]
    assert ReadOptions.from_flags([*flags, "date_format=%b %d, %Y", "last_year=2030"]) == options
    assert ReadOptions.parse(options.model_dump(mode="json", exclude_defaults=True), "") == options
