"""Reducing events to one row an id, and what counts as before a cut-off."""

import datetime
import time

import duckdb
import numpy as np
import pytest
from support import write_csv

from securesplit.core.config.job import Job
from securesplit.core.config.sides import LabelsConfig, PartyConfig
from securesplit.core.errors import InputError
from securesplit.core.inputs.features import read_events
from securesplit.core.tables.events.measures import Plan, PlannedColumn
from securesplit.core.tables.events.reduction import NOW
from securesplit.core.tables.table import open_table
from securesplit.server.vertical.labels import row_times


def at(text):
    return datetime.datetime.fromisoformat(text).replace(tzinfo=datetime.UTC).timestamp()


def events_in(folder, header, rows, read=None, cutoffs=None, **keys):
    path = write_csv(folder / "events.csv", ["id", "when", *header], rows)
    config = {"path": path, "id": "id", "read": read or {}, "events": {"time": "when", **keys}}
    return read_events(PartyConfig.parse(config, "The test"), cutoffs=cutoffs)


def first_row(table):
    cells = table.database.execute("FROM cells").fetchone()
    return dict(zip(table.header, cells, strict=True))


def test_the_measures_are_what_their_names_say(tmp_path):
    rows = [
        ("a", "2024-03-31", "10", "Order"),
        ("a", "2024-03-25", "", "return"),
        ("a", "2024-03-24", "40", "order"),
        ("a", "2024-03-21", "70", "other"),
        ("a", "2023-03-31", "1000", ""),
        ("a", "2024-04-01", "unreadable", "order"),
    ]
    events = events_in(tmp_path, ["amount", "kind"], rows).events
    columns = [
        PlannedColumn(name="amount", kind="number"),
        PlannedColumn(name="kind", kind="category", counted=["order"]),
    ]
    plan = Plan(time="when", windows=(7, 30), columns=columns)
    expected = {
        "when, days since the last": 0,
        "when, days since the first": 366,
        "when, count over 7 days": 2,
        "when, count over all time": 5,
        "when, change in the count over 30 days": 4,
        "when, change in the count over 7 days": 0,
        "amount, last": 10,
        "amount, sum over 7 days": 10,
        "amount, sum over all time": 1120,
        "amount, mean over 30 days": 40,
        "amount, lowest over 30 days": 10,
        "amount, highest over 30 days": 70,
        "amount, trend over 30 days": pytest.approx(
            30 * np.polyfit([0, -7, -10], [10, 40, 70], 1)[0]
        ),
        "kind, last": "order",
        "kind, distinct values over all time": 3,
        'kind, count of "order" over 7 days': 1,
        'kind, count of "order" over 30 days': 2,
    }
    found = first_row(events.reduced(np.array([at("2024-04-01")]), plan))
    assert {name: found[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("keys", "counts_from"),
    [
        (
            {},
            {
                "2024-03-01 10:30:15": "2024-03-01 10:30:16",
                "2024-03-01 10:30:15.9": "2024-03-01 10:30:16",
                "2024-03-01 10:30": "2024-03-01 10:31",
                "2024-03-01": "2024-03-02",
                "2024-03-01 00:00:00": "2024-03-02",
                "2024-02": "2024-03-01",
                "March 2024": "2024-04-01",
                "2024-03-01T23:30:15-05:00": "2024-03-02 04:30:16",
                "2024-03-01T00:00:00+01:00": "2024-03-01 23:00",
            },
        ),
        (
            {"time_zone": "America/New_York"},
            {
                "2024-03-01 20:00:05": "2024-03-02 01:00:06",
                "2024-07-01": "2024-07-02 04:00",
                # The day of 25 hours, and its hour that comes twice.
                "2024-11-03": "2024-11-04 05:00",
                "2024-11-03 01:30:05": "2024-11-03 06:30:06",
                "2024-03-01T20:00:05Z": "2024-03-01 20:00:06",
                "1 Mar 2024 8:00:05 pm CET": "2024-03-01 19:00:06",
            },
        ),
    ],
)
def test_an_event_counts_once_all_that_its_cell_can_mean_is_past(tmp_path, keys, counts_from):
    events = events_in(tmp_path, [], [(cell, cell) for cell in counts_from], **keys).events
    cutoffs = events.cutoffs({cell: at(moment) for cell, moment in counts_from.items()})
    assert len(events.held(cutoffs)) == len(counts_from)
    assert [events.ids[place] for place in events.held(cutoffs - 1)] == []


def test_nothing_of_a_later_event_reaches_the_table(tmp_path):
    """Later events bring other types, spellings, categories and people, in any order."""
    random, header = np.random.default_rng(0), ["amount", "kind", "index", "blank"]
    days = {f"c{n}": np.datetime64("2024-01-01") + random.integers(300) for n in range(60)}
    cutoffs = {id_: at(f"{day} 12:00") for id_, day in days.items()}
    before = [
        (id_, day - random.integers(1, 20), random.normal(), random.choice([*"xyz"]), n, "")
        for id_, day in [*days.items()][:50]
        for n in range(8)
    ]
    later = [
        (id_, when, random.choice(["lots", "1,5", "1e99"]), "new", 3, random.integers(9))
        for id_, day in [*days.items(), ("stranger", np.datetime64("2020-01-01"))]
        for when in (day, f"{day} 12:00:00", f"{day}T08:00:00-04:00", day + 30)
        for _ in range(random.integers(5))
    ]

    def reduced(rows):
        rows = [rows[n] for n in random.permutation(len(rows))]
        features = events_in(tmp_path, header, rows, cutoffs=cutoffs, windows=[7])
        preprocessing = features.fit(np.arange(0, len(features.ids), 2), "scores")
        return features.ids, preprocessing, features.encode(preprocessing).tobytes()

    ids, preprocessing, _ = expected = reduced(before)
    assert len(ids) == 50 and 'kind, count of "x" over 7 days' in preprocessing["events"]["kept"]
    assert reduced(before + later) == expected


def test_columns_that_would_teach_nothing_are_left_out(tmp_path, caplog):
    rows = [
        (n % 40, f"2024-01-{1 + n % 28:02}", 5000 + n, f"note {n} x", "2024-05-01", n % 7, "a'; --")
        for n in range(200)
    ]
    rows += [(1, "", 1, "", "", 1, ""), ("late", "2999-01-01", 2, "", "", 1, "")]
    header = ["order", "note", "delivered", 'size"; DROP TABLE events', "same"]
    features = events_in(tmp_path, header, rows, windows=[7])
    sources = {name.partition(", ")[0] for name in features.table.columns}
    assert sources == {"when", header[3]} and "late" not in features.ids
    for words in ("'delivered', 'note', 'order', 'same'", "no time", "in the future"):
        assert words in caplog.text


def test_typed_files_give_the_same_table_and_a_bad_cell_its_line(tmp_path):
    rows = [(n % 30, f"2024-01-{1 + n % 28:02} 09:00:{n % 60:02}", n % 11 / 4) for n in range(90)]
    text = events_in(tmp_path, ["amount"], rows, windows=[7])
    preprocessing = text.fit(np.arange(30))
    typed = 'SELECT id, "when"::TIMESTAMPTZ AS "when", amount, [amount] AS list FROM read_csv(?)'
    duckdb.connect().execute("SET TimeZone = 'UTC'").sql(
        typed, params=[str(tmp_path / "events.csv")]
    ).write_parquet(str(path := tmp_path / "events.parquet"))
    parquet = read_events(PartyConfig(path=path, id="id", events={"time": "when"}))
    assert np.array_equal(parquet.encode(preprocessing), text.encode(preprocessing))
    with pytest.raises(InputError, match="line 42: 'much' in 'amount' is not a number"):
        rows.insert(40, (7, "2023-01-01", "much"))
        events_in(tmp_path, ["amount"], rows).encode(preprocessing)


def test_a_look_up_counts_the_event_of_a_moment_ago(tmp_path):
    now = datetime.datetime.now(datetime.UTC)
    rows = [("a", now), ("b", now.date()), ("c", now - datetime.timedelta(10))]
    features = events_in(tmp_path, [], rows, cutoffs=dict.fromkeys("abc", NOW))
    assert features.ids == ["a", "b", "c"] and features.cutoffs[2] >= now.timestamp()


def test_old_events_are_called_stale(tmp_path):
    def staleness(days):
        moment = datetime.datetime.fromtimestamp(time.time() - days * 86_400, datetime.UTC)
        return events_in(tmp_path, [], [("a", moment)], windows=[30, 3]).staleness()

    assert staleness(2.5) is None and "end 3 days ago" in staleness(3.5)


def test_a_column_that_holds_no_times_is_refused_with_a_fix_that_applies(tmp_path):
    with pytest.raises(InputError, match=r"'soon' in 'when' is not a date.*another column"):
        events_in(tmp_path, [], [("a", "soon")])


def test_the_operators_times_are_rounded_down_and_never_missing(tmp_path):
    rows = [("a", "2024-11-03 01:30:45.9"), ("b", "")]
    path = write_csv(tmp_path / "labels.csv", ["id", "decided"], rows)
    labels = LabelsConfig(path=path, id="id", column="y", time="decided")
    table = open_table(labels)

    def sent(used=(True, False), **keys):
        return row_times(labels.model_copy(update=keys), table, np.array(used))[0]

    units = {"second": "11-03 01:30:45", "hour": "11-03 01:00", "week": "10-28", "month": "11-01"}
    for unit, moment in units.items():
        assert sent(time_unit=unit) == at(f"2024-{moment}")
    assert sent(time_zone="America/New_York") == at("2024-11-03 05:30:45")
    with pytest.raises(InputError, match="line 3: the time in 'decided' is empty"):
        sent((True, True))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"parties": {"a": {"events": {"time": "t", "windows": [0]}}}}, "windows"),
        ({"parties": {"a": {"events": {"time": "t", "time_zone": "../x"}}}}, "no time zone"),
        ({"labels": {"id": "id", "column": "y", "time_unit": "day"}}, "Set labels.time"),
        ({"mode": "splitfed", "labels": None}, "has no 'parties.a.events'"),
    ],
)
def test_wrong_keys_are_refused(changes, words):
    job = {"labels": {"id": "id", "column": "y"}, "parties": {"a": {"events": "t"}}}
    with pytest.raises(InputError, match=words):
        Job.parse(job | changes, "The job")
