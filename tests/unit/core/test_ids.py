"""Ids of several columns, the rules that normalise ids, and their shapes."""

import re
import uuid

import duckdb
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from support import ROOT, write_csv

from securesplit.core import limits
from securesplit.core.config.job import Job
from securesplit.core.config.table import TableConfig
from securesplit.core.errors import InputError
from securesplit.core.ids.keys import as_text, joined, joined_columns, parts_of
from securesplit.core.ids.rules import checked_rules, normalized, normalized_parts, versioned
from securesplit.core.ids.shapes import are_shapes, helpful_rules, shapes_of
from securesplit.core.tables.id_lists import read_ids
from securesplit.core.tables.table import open_table
from securesplit.proto.capabilities import NORMALIZE, SUPPORTED, mismatch
from securesplit.proto.messages import Hello
from securesplit.server.parties.admission import welcome_to

TEXT = st.text('|"\\ 0.1-aA@\n\0\u0301\uff5c', max_size=5) | st.text(max_size=5)
PARTS = st.lists(TEXT, min_size=1, max_size=limits.ID_PARTS)
RULES = st.sets(st.sampled_from(["trim", "spaces", "dashes", "case", "email", "zeros", "numbers"]))


@given(PARTS)
@example(["1", "23"])
@example(['"a', 'b"'])
@example(["", "|", ""])
def test_a_key_gives_back_its_parts_so_no_other_parts_share_it(parts):
    assert parts_of(joined(parts)) == parts
    assert joined_columns([[part] for part in parts]) == [joined(parts)]


@given(st.text('|"\\12', max_size=7))
def test_no_two_ways_to_cut_a_text_give_one_key(text):
    places = range(len(text) + 1)
    cuts = [(text[:a], text[a:]) for a in places]
    cuts += [(text[:a], text[a:b], text[b:]) for b in places for a in range(b + 1)]
    assert len({as_text(parts) for parts in cuts}) == len(cuts)


@given(PARTS, RULES.map(checked_rules), TEXT)
def test_parts_are_normalised_alike_in_columns_and_in_one_text_and_stay_apart(parts, rules, other):
    (key,) = normalized([joined(parts)], rules)
    assert parts_of(key) == normalized_parts(parts, rules)
    assert normalized([other, joined(parts)], rules) == [*normalized([other], rules), key]


def documented_examples():
    page = (ROOT / "docs/reference/matching.md").read_text()
    rows = re.findall(r"^\| `([a-z:0-9]+)` \|.*\| (`.*`) gives? `(.*)` \|$", page, re.MULTILINE)
    assert len(rows) == 9
    return [(rule, one, id_) for rule, spelt, id_ in rows for one in re.findall("`(.*?)`", spelt)]


@pytest.mark.parametrize(
    ("rule", "spelt", "id_"),
    [
        *documented_examples(),
        ("trim", "\ufeff\tA 1\u00a0\u200b", "A 1"),
        ("case", "E\u0301MILE", "émile"),
        ("zeros", "000", "0"),
        ("zeros", "100|1.05|a001b002", "100|1.05|a1b2"),
        ("email", "Ann", "Ann"),
        ("email", "a.b+c@x.org", "a.b+c@x.org"),
        ("phone", "tel:+1.415.555.0100", "14155550100"),
        ("phone", "14155550100.0", "14155550100"),
        ("phone:1", "(415) 555-0100", "+14155550100"),
        ("phone:1", "1-415-555-0100", "+14155550100"),
        ("phone:91", "91234 56789", "+919123456789"),
        ("phone:44", "+33 1 23 45 67 89", "+33123456789"),
        ("phone:44", "001|C-20794600", "001|C-20794600"),
    ],
)
def test_a_rule_gives_one_spelling_and_leaves_that_as_it_is(rule, spelt, id_):
    assert normalized([spelt, id_], checked_rules([rule])) == [id_, id_]


def table(tmp_path, rows, **keys):
    path = write_csv(tmp_path / "t.csv", ["Branch", "account", "x"], [[*row, 1] for row in rows])
    return open_table(TableConfig.parse({"path": path, "id": "branch,account", **keys}, "It"))


def test_several_columns_are_one_id_and_no_features(tmp_path):
    rows = [("1", "23"), ("12", "3"), ("1|2", "3"), ("1", "2|3"), ("Total", "")]
    found = table(tmp_path, rows, id=["branch", "account"])
    assert (found.ids, found.columns) == (["1|23", "12|3", '"1|2"|3', '1|"2|3"'], ["x"])
    path = write_csv(tmp_path / "ids.csv", ["a,b", "a", "b"], [["x", 1, 2], ["y", 1, 2]])
    assert (read_ids(path, "a,b"), read_ids(path, "b, a")) == (["x", "y"], ["2|1", "2|1"])


def test_numbers_in_parquet_match_padded_text(tmp_path):
    duckdb.sql("SELECT 7 AS branch, 42.0::DOUBLE AS account").to_parquet(f"{tmp_path}/t.parquet")
    numbers = open_table(TableConfig(path=tmp_path / "t.parquet", id=("branch", "account")))
    text = table(tmp_path, [("007", "00042")], normalize="zeros")
    assert (numbers.ids, text.ids, text.spelt_ids()) == (["7|42"], ["7|42"], ["007|00042"])


@pytest.mark.parametrize(
    ("rows", "keys", "message"),
    [
        (
            [("a", "07"), ("b", "7"), ("A", "7")],
            {"normalize": ["zeros", "case"]},
            r"\[case, zeros\]:\n  'a\|07' on line 2 and 'A\|7' on line 4 are both 'a\|7'\nKeep",
        ),
        (
            [("a", "0" * n + "1") for n in range(6)],
            {"normalize": "zeros"},
            "5 .*\n  and 2 more",
        ),
        ([("a", "1"), ("a", "1")], {"normalize": "case"}, r"id 'a\|1' on line 2 and on line 3"),
        ([("a", "1"), ("b", " ")], {}, "line 3: the id in 'account' is empty"),
        ([("-", "1")], {"normalize": "dashes"}, "'Branch' is empty once normalised"),
        ([("é" * 64, "é" * 64)], {}, "'Branch' and 'account' is longer than 256 bytes"),
        ([("a", "1")], {"id": "branch,acount"}, "no column 'acount'"),
        ([("a", "1")], {"id": ["branch", "BRANCH"]}, "'Branch' is named twice"),
        ([("a", "1")], {"id": [*"abcdefghi"]}, "1 to 8 columns"),
        ([("a", "1")], {"normalize": "zero"}, "no rule 'zero'. Did you mean 'zeros'"),
        ([("a", "1")], {"normalize": "phone:GB"}, "'phone:44'"),
    ],
)
def test_unusable_ids_are_refused_with_their_lines(tmp_path, rows, keys, message):
    with pytest.raises(InputError, match=message):
        table(tmp_path, rows, **keys)


def job(labels=(), bank=(), **more):
    sides = {
        "labels": {"path": "l.csv", "id": "id", "column": "y", "normalize": labels},
        "parties": {"bank": {"normalize": bank}, "telco": None},
    }
    return Job.parse(sides | more, "The job")


def test_rules_that_one_side_of_a_job_lists_hold_for_every_side():
    one = job(bank=["case", "trim"])
    assert one == job(labels=["trim", "case"])
    assert one.labels.normalize == one.parties["telco"].normalize == ("trim", "case")
    with pytest.raises(InputError, match=r"parties.bank.*labels.normalize: \[case, zeros\]"):
        job(["zeros"], ["case"])
    with pytest.raises(InputError, match=r"has no 'parties\.bank\.normalize'"):
        Job.parse({"mode": "splitfed", "parties": {"bank": {"normalize": "case"}}}, "The job")


@pytest.mark.parametrize(
    ("server", "client", "fix"),
    [
        (["trim", "case"], (), "--normalize trim,case"),
        (["case"], versioned(["zeros"]), r"--normalize case, or .*labels.normalize to \[zeros\]"),
        ([], versioned(["case"]), r"without --normalize, or .*labels.normalize to \[case\]"),
        (["case"], ("case/2",), "Upgrade"),
    ],
)
def test_the_handshake_refuses_other_rules_and_says_how_to_agree(server, client, fix):
    welcome = welcome_to(job(server), "0" * 16, serving=False)
    assert re.search(
        fix, mismatch(Hello("p", "train", supports=SUPPORTED, id_rules=client), welcome)
    )
    assert not mismatch(Hello("p", "train", supports=SUPPORTED, id_rules=welcome.id_rules), welcome)
    assert not mismatch(Hello("p", "preview", supports=SUPPORTED), welcome)
    # A client of an earlier release is turned away only by a job that has rules.
    assert (NORMALIZE in (mismatch(Hello("p", "train"), welcome) or "")) == bool(server)


def many(form, count=100):
    return [form.format(n, "abcdefgh"[: 1 + n % 8], "x" * (1 + n % 7)) for n in range(count)]


@pytest.mark.parametrize(
    ("ids", "shapes"),
    [
        (many("GB-{:04}", 73) + many("gb {:04}", 27), {"AA-9999": 75, "aa 9999": 25}),
        (many("GB-{:04}", 19), {}),
        (many("{:04}", 1000) + many("VIP-{:04}", 40), {"9999": 95}),
        ([*many("{:04}"), "O'Brien-Núñez"], {"9999": 100}),
        (many("Иван<李>{:03}"), {"???????999": 100}),
        (many("{1}{0}@{2}.org"), {"a*@a*.a*": 100}),
        (many("{:0200}"), {"9*": 100}),
        ([str(uuid.uuid5(uuid.NAMESPACE_OID, n)).upper()[-12:] for n in many("{}")], {"A*": 100}),
    ],
)
def test_shapes_are_common_ones_only_and_hold_no_letter_or_digit_of_an_id(ids, shapes):
    assert shapes_of(ids) == shapes
    assert are_shapes([*shapes], [*shapes.values()])


@given(st.text(min_size=1), st.integers(0, 200))
def test_one_persons_id_never_shows_among_the_shapes(id_, count):
    assert shapes_of([*many("C{:05}", count), id_]).keys() <= {"A99999", "A*"}


@pytest.mark.parametrize(
    ("shapes", "percents"),
    [
        (["<b>"], [50]),
        (["Call 555"], [50]),
        (["99\n"], [50]),
        (["9" * 49], [50]),
        (["9"], [101]),
        (["9"], []),
        (["9", "99", "999", "9999"], [5] * 4),
    ],
)
def test_a_peers_text_does_not_pass_for_shapes(shapes, percents):
    assert not are_shapes(shapes, percents)


@pytest.mark.parametrize(
    ("ours", "theirs", "rules"),
    [
        (["AA-9999"], ["aa9999"], ["dashes", "case"]),
        (["999999"], ["999", "9999"], ["zeros"]),
        (["9999"], ["9999.9"], ["numbers"]),
        (["A 99"], ["A99"], ["spaces"]),
        (["99", "999"], ["99", "999"], []),
        (["AA-9999"], ["999|999"], []),
    ],
)
def test_shapes_point_to_the_rules_that_would_help(ours, theirs, rules):
    assert helpful_rules(dict.fromkeys(ours, 50), dict.fromkeys(theirs, 50)) == rules


def test_a_caller_may_give_an_id_as_text_a_number_or_its_parts():
    given_ids = ["1|23", ("1", 23), np.array([1, 23]), ["1|23"], 7, np.str_("a")]
    assert [*map(as_text, given_ids)] == ["1|23"] * 4 + ["7", "a"]
