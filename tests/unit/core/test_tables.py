import gc
import gzip
import tempfile

import duckdb
import numpy as np
import pytest

from securesplit.core.config.read_options import ReadOptions
from securesplit.core.errors import InputError
from securesplit.core.tables import cell_store
from securesplit.core.tables.columns import Columns
from securesplit.core.tables.id_lists import read_ids
from securesplit.core.tables.table import read_table

CLEAN = "id,amount,city\n007,1.5,Köln\n008,,Paris\n"
SEMICOLONS = CLEAN.replace(",", ";")


@pytest.fixture
def save(tmp_path):
    def save(content, name="table.csv"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


def values(table, name):
    reader = Columns(table, table.options.missing)
    kinds = reader.kinds(table.columns)
    return reader.quantities(name, kinds[name], reader.spellings(kinds)[name])


def column_file(cells):
    return "id;x\n" + "".join(f"r{row};{cell}\n" for row, cell in enumerate(cells))


SAVED = {
    "clean": CLEAN,
    "semicolons": SEMICOLONS,
    "tabs": CLEAN.replace(",", "\t"),
    "byte-order mark": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 2),
    "blank rows": CLEAN.replace("\n", "\n\n  \n,,\n"),
    "title": "Customers, 2024;;\n\n" + SEMICOLONS,
    "export details": "id,export 17\nby,Ann\n" + CLEAN,
    "group names": ",money,place\n" + CLEAN,
    "sep line": "sep=;\n" + SEMICOLONS,
    "spaces": CLEAN.replace(",", " , "),
    "quotes after spaces": 'id, "amount", "city"\n"007", "1.5", "Köln"\n"008", "", "Paris"\n',
    "header case": CLEAN.replace("id", "ID"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "unnamed index": ",id,amount,city\n0,007,1.5,Köln\n1,008,,Paris\n",
    "totals": CLEAN + "Total,1.5,\n",
    "gzip": gzip.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_table_reads_the_same_however_it_was_saved(save, way):
    table = read_table(save(SAVED[way]), "id")
    assert (table.ids, table.columns) == (["007", "008"], ["amount", "city"])
    assert table.words("amount")[0] == ["", "1.5"]
    assert table.words("city")[0] == ["Köln", "Paris"]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_needs_its_option(save, encoding):
    path = save(CLEAN.encode(encoding))
    with pytest.raises(InputError, match="encoding=NAME"):
        read_table(path, "id")
    assert read_table(path, "id", ReadOptions(encoding=encoding)).words("city")[0][0] == "Köln"


LONG = "id,a\n" + "".join(f"r{row},1\n" for row in range(30_000))
REFUSED = {
    "no header and no rows": "",
    "a header and no rows": "id,a\n",
    "no column 'id'; it has 'key', 'a'. Set parties.bank.id": "key,a\n1,id\n",
    "two columns called 'a'": "id,a,a\n1,2,3\n",
    "'a17' on line 4 and on line 8": 'Title\nid,a,b\n\na17,1,2\nb,"two\nlines",2\n,,\na17,3,4\n',
    "line 3: the id in 'id' is empty": "id,a\n1,2\n,3\n",
    "longer than 256 bytes": f"id,a\n{'é' * 129},1\n",
    "line 3: the header has 3 cells and this row 2": "id,a,b\n1,2,3\n2,3\n",
    "line 3: the header has 2 cells and this row 3": "id,a\n1,2\n2,3,5\n",
    "line 30002: the header has 2 cells and this row 4": LONG + "2,3,,5\n",
    "line 2: a quoted value does not end": 'id,a\n1,"open\n2,b\n3,c\n',
    "nor utf-8 text": LONG.encode() + b"x,\xe9\n",
    "damaged gzip": gzip.compress(LONG.encode())[:-2000],
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_broken_table_is_refused_with_its_cause(save, message):
    with pytest.raises(InputError, match=message):
        read_table(save(REFUSED[message]), "id", id_setting="parties.bank.id")


def test_names_are_neither_patterns_nor_sql(save, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "absent"))
    name = "x\"'); DROP TABLE cells; --"
    save("id,a\nwrong,1\n", "t1.csv")
    table = read_table(save('id,"x""\'); DROP TABLE cells; --"\nright,2\n', "t[1].csv"), "id")
    assert (table.ids, values(table, name).tolist()) == (["right"], [2])
    with pytest.raises(InputError, match="No such file"):
        read_table(tmp_path / "t[12].csv", "id")


def test_parquet_keeps_its_types(tmp_path):
    duckdb.sql("SELECT 7 AS id, 1.234 AS a, DATE '1970-01-02' AS d").to_parquet(f"{tmp_path}/t")
    path = (tmp_path / "t").rename(tmp_path / "t[1].parquet")
    table = read_table(path, "id", ReadOptions(decimal="comma"))
    assert (table.ids, values(table, "a")[0], values(table, "d")[0]) == (["7"], 1.234, 86_400)


@pytest.mark.parametrize("id_", ["7.0", "1.2E+11", "1,234", "1\u00a0234", "\uff17"])
def test_ids_formatted_as_numbers_stay_text_with_a_warning(save, caplog, id_):
    assert read_table(save(f"id;a\n{id_};1\n8;2\n"), "id").ids == [id_, "8"]
    assert "1 ids look like formatted numbers" in caplog.text


@pytest.mark.parametrize(
    "cells",
    [
        ["1234.5", "-2", ""],
        ["1,234.5", "(2)", "n/a"],
        ["1234,5", "2-", "#DIV/0!"],
        ["1.234,50 €", "\u22122", "-"],
        ["1\u00a0234,5", "-2,0", "NULL"],
        ["$1'234.50", "-$2", "NaN"],
        ["1.2345E+3", "-\uff12", "?"],
    ],
)
def test_numbers_however_spelled(save, cells):
    table = read_table(save(column_file(cells)), "id")
    np.testing.assert_array_equal(values(table, "x"), [1234.5, -2, np.nan])


@pytest.mark.parametrize(
    "cell",
    [
        *("2024-01-31", "2024/01/31", "31.01.2024", "1/31/2024", "31/01/24", "31-Jan-24"),
        *("January 31, 2024", "1/31/2024 12:00 AM", "2024-01-31T02:00:00+02:00"),
    ],
)
def test_dates_however_spelled(save, cell):
    assert values(read_table(save(column_file([cell])), "id"), "x")[0] == 1_706_659_200


@pytest.mark.parametrize(
    ("cell", "key", "readings"),
    [
        ("1.234", "decimal", {"point": 1.234, "comma": 1234}),
        ("01/02/1970", "date_order", {"day-first": 31 * 86_400, "month-first": 86_400}),
    ],
)
def test_an_ambiguous_cell_needs_its_option(save, cell, key, readings):
    path = save(column_file([cell]))
    with pytest.raises(InputError, match=f"line 2.*{key}="):
        values(read_table(path, "id"), "x")
    for way, value in readings.items():
        assert values(read_table(path, "id", ReadOptions(**{key: way})), "x")[0] == value


def test_another_column_settles_an_ambiguous_one(save):
    assert values(read_table(save("id;x;y\n1;1.234;2,5\n"), "id"), "x")[0] == 1234


def test_a_stray_word_never_turns_numbers_into_categories(save):
    path = save(column_file([*range(30), "tbd"]))
    with pytest.raises(InputError, match="line 32: 'tbd' in 'x' is not a number"):
        values(read_table(path, "id"), "x")
    assert np.isnan(values(read_table(path, "id", ReadOptions(missing="TBD")), "x")[-1])


@pytest.mark.parametrize(
    ("text", "ids"),
    [
        ("name,id\nx,007\ny,007\n", ["007", "007"]),
        ("customer,age\n7,30\n", ["7"]),
        ("customer\nc1\nc2\n", ["c1", "c2"]),
        ("007\n008\n", ["007", "008"]),
        ("david\nbob\n", ["david", "bob"]),
        ("7", ["7"]),
    ],
)
def test_a_list_of_ids_loses_none(save, text, ids):
    assert read_ids(save(text)) == ids


def test_read_flags():
    options = ReadOptions.from_flags(['ignore=["a, b", "c"]', "dates=no, d", "skip=2"])
    assert (options.ignore, options.dates, options.skip) == (("a, b", "c"), ("no", "d"), 2)
    for flag in ("skip", "encoding=klingon", "ignore=[a", "colour=red"):
        with pytest.raises(InputError, match="--read"):
            ReadOptions.from_flags([flag])


def test_a_large_table_overflows_into_a_private_folder_that_goes_with_it(tmp_path, monkeypatch):
    monkeypatch.setattr(cell_store, "_BASE_MIB", 120)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    path, rows = tmp_path / "large.csv", 600_000
    with path.open("w") as file:
        file.write("id,n,note\n")
        file.writelines(f"c{n},{n},{n:0250}\n" for n in range(rows))
    table = read_table(path, "id")
    (folder,) = tmp_path.glob("securesplit-cells-*")
    assert folder.stat().st_mode & 0o777 == 0o700 and any(folder.iterdir())
    assert Columns(table, None).quantities("n", "number", "point").tolist() == list(range(rows))
    del table
    gc.collect()
    assert not folder.exists()
