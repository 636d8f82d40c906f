"""Patterns, SQLite queries and data frames give what the same rows give as one file."""

import contextlib
import datetime
import sqlite3
import sys
import traceback

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from support import write_csv

from securesplit.core.config.loader import load_job, load_party
from securesplit.core.config.table import TableConfig
from securesplit.core.errors import InputError
from securesplit.core.inputs.features import read_features
from securesplit.core.predictions import Prediction, Predictions
from securesplit.core.tables.sources.frames import portable
from securesplit.core.tables.table import open_table, read_table

HEADER = ["id", "amount", "plan", "since"]
ROWS = [
    (7, 1.234, "plus", "2024-01-31"),
    (10, None, "o'neil; --", "2023-05-02"),
    (8, 2e-7, None, None),
    (9, -30.5, "größe", "2021-11-15"),
]


def keys(**given):
    return TableConfig.parse(given, "The keys")


def by_id(config):
    features = read_features(config)
    order = np.argsort(features.ids)
    return sorted(features.ids), features.encode(features.fit(order))[order].tolist()


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return by_id(keys(path=write_csv(tmp_path_factory.mktemp("csv") / "t.csv", HEADER, ROWS)))


@pytest.fixture
def sqlite(tmp_path):
    path = tmp_path / "what? 100%.db"
    with contextlib.closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("CREATE TABLE people (id INTEGER, amount REAL, plan TEXT, since)")
        connection.executemany("INSERT INTO people VALUES (?, ?, ?, ?)", ROWS)
    return path


def test_a_query_gives_the_inputs_of_its_export_in_one_order(sqlite, expected):
    up = keys(database=f"sqlite:///{sqlite}", query="select * from people order by id;\n")
    down = keys(database=str(sqlite), query="select * from people order by id desc -- newest")
    assert by_id(up) == expected
    first, second = open_table(up), open_table(down)
    assert first.ids == second.ids
    assert [table.place(table.ids.index("7")) for table in (first, second)] == ["row 1", "row 4"]


@pytest.mark.parametrize(
    ("query", "said"),
    [
        ("delete from people returning *", "one SELECT"),
        ("select * from people); drop table people; select (1", "one SELECT"),
        ("select * from persons", "no such table: persons"),
        ("select * from people where 0", "no rows"),
        ("select 1 as id from people", "has the id '1' on row 1 and on row 2"),
        (None, "has no query"),
    ],
)
def test_a_bad_query_is_refused_and_changes_nothing(sqlite, query, said):
    before = sqlite.read_bytes()
    with pytest.raises(InputError, match=said):
        open_table(keys(database=str(sqlite), query=query))
    assert sqlite.read_bytes() == before


def test_an_endless_query_is_stopped_and_a_missing_file_is_not_made(sqlite):
    endless = "with recursive n(i) as (select 1 union all select i from n) select max(i) id from n"
    with pytest.raises(InputError, match=r"no answer within 0\.05 s.*query_seconds"):
        open_table(keys(database=str(sqlite), query=endless, query_seconds=0.05))
    with pytest.raises(InputError, match="unable to open"):
        open_table(keys(database=str(missing := sqlite.with_name("no.db")), query="select 1"))
    assert not missing.exists()


@pytest.mark.parametrize(
    "form",
    [
        "postgresql://app:{}@db/crm",
        "postgres://app@tenant:{}/#x@db:5432/crm",
        "postgresql://db/crm?user=app&pass%77ord={}",
        "postgresql://db/crm?sslpassword={}",
        "host=db password = {}",
        "mysql://app:{}@db/crm",
        "app:{}@db/crm",
    ],
)
def test_a_password_in_the_address_is_refused_without_being_shown(form):
    secret = "".join(["hun", "ter2"])
    with pytest.raises(InputError, match="'database'") as refused:
        keys(database=form.format(secret))
    assert secret not in "".join(traceback.format_exception(refused.value))


def test_keys_name_one_source_and_are_relative_to_their_file(sqlite, expected):
    assert str(keys(database="postgres+psycopg2://app@db:5/crm?sslmode=require")) == (
        "postgresql://db:5/crm"
    )
    with pytest.raises(InputError, match="'path' and 'database' both"):
        keys(path="a.csv", database="a.db")
    own = sqlite.with_name("party.yaml")
    own.write_text(f"database: {sqlite.name}\nquery: select * from people")
    assert by_id(load_party(own, {})) == by_id(keys(path=own)) == expected
    assert load_party(own, {"path": "new.csv"}).database is None


def test_the_servers_job_has_none_of_a_partys_keys():
    own = {"database": "crm.db", "query": "select secret", "id": "k", "max_exposure": {"age": 0.3}}
    job = load_job({"labels": {"path": "l.csv", "id": "id", "column": "y"}, "parties": {"a": own}})
    assert job.for_server().model_dump(exclude_defaults=True)["parties"] == {"a": {}}


def test_a_pattern_reads_the_parts_that_match(tmp_path, expected):
    root = tmp_path / "exports [old]"
    for folder, rows in {"a/year=1": ROWS[:1], "b/year=1": ROWS[1:]}.items():
        (root / folder).mkdir(parents=True)
        part = write_csv(root / folder / "part.csv", HEADER, rows)
        pl.read_csv(part.read_bytes()).write_parquet(part.with_suffix(".parquet"))
        (root / folder / "._part.csv").write_bytes(b"\0")
    for pattern in ("**/*.csv", "?/*/part.parquet", "[ab]/year=1/**.csv"):
        assert by_id(keys(path=root / pattern)) == expected
    table = read_table(root / "*/*/*.csv", "id")
    assert table.place(2) == "line 3 of b/year=1/part.csv" and "year" in table.columns
    with pytest.raises(InputError, match="No file with rows matches"):
        read_table(root / "*.tsv", "id")
    (root / "a/_delta_log").mkdir()
    with pytest.raises(InputError, match="Delta"):
        read_table(root / "**/*.parquet", "id")


def frames():
    table = pa.table([*map(list, zip(*ROWS, strict=True))], names=HEADER)
    typed = table.to_pandas().astype({"plan": "category", "amount": "Float64"})
    typed["since"] = pd.to_datetime(typed["since"], utc=True).dt.tz_convert("Asia/Tokyo")
    polars = pl.from_arrow(table).with_columns(
        pl.col("since").str.to_date(), pl.col("plan").cast(pl.Categorical)
    )
    mixed = table.to_pandas().assign(amount=[1.234, "n/a", 2e-7, "-30.5"]).iloc[[2, 0, 3, 1]]
    return {"arrow": table, "indexed": typed.set_index("id"), "polars": polars, "mixed": mixed}


@pytest.mark.parametrize("kind", frames())
def test_a_frame_gives_the_inputs_of_its_export(kind, expected, tmp_path):
    config = keys(data=frames()[kind])
    assert by_id(config) == by_id(elsewhere := portable(config, tmp_path)) == expected
    assert elsewhere.data is None and "data" not in config.model_dump()


def test_a_frame_is_named_by_its_key():
    frame = pd.DataFrame({"k": [1], 0: [datetime.timedelta(1)]})
    job = {"labels": {"data": frame, "id": "id", "column": "y"}, "parties": {"a": {}}}
    with pytest.raises(InputError, match=r"labels\.data has no column 'id'; it has 'k', '0'"):
        open_table(load_job(job).labels)
    for wrong in (frame["k"], pl.LazyFrame({"id": [1]}), pl.Series([1]), {"id": [1]}):
        with pytest.raises(InputError, match=r"'labels\.data'.*Give a DataFrame"):
            load_job(job, {"labels.data": wrong})


def test_answers_are_a_list_and_a_frame():
    rows = [Prediction("=1", 2.5, {}, "ok"), Prediction("b", "", {}, "error", error="Unknown")]
    answers = Predictions(rows)
    assert answers == rows
    assert answers.to_polars()["prediction"].to_list() == [2.5, None]
    assert answers.to_pandas()["id"].tolist() == ["=1", "b"]


@pytest.mark.parametrize(
    ("module", "extra", "given"),
    [
        ("psycopg", "postgres", {"database": "postgresql://127.0.0.1/x", "query": "select 1"}),
        ("pyarrow", "frames", {"data": pl.DataFrame({"id": [1]})}),
    ],
)
def test_a_missing_extra_is_named_with_its_command(module, extra, given, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=rf"pip install 'securesplit\[{extra}\]'"):
        open_table(keys(**given))
