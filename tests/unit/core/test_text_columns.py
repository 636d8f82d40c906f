"""Text as inputs, and what the learners make of it."""

import json

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score
from support import write_csv

from securesplit.core.config.read_options import ReadOptions
from securesplit.core.config.sides import PartyConfig
from securesplit.core.errors import InputError
from securesplit.core.inputs import text
from securesplit.core.inputs.checking import Reading, check_table
from securesplit.core.inputs.labelled import read_examples
from securesplit.core.inputs.profile import Profile
from securesplit.core.inputs.tabular import TableEncoder
from securesplit.core.scores.objective import Objective
from securesplit.core.scores.scorer import Scorer
from securesplit.core.tables.table import open_table


@pytest.fixture
def table(tmp_path):
    def make(notes, text=("Note",)):
        rows = [(f"c{n}", n % 7, note) for n, note in enumerate(notes)]
        path = write_csv(tmp_path / "desk.csv", ["id", "calls", "note"], rows)
        return open_table(PartyConfig(path=path, text=text))

    return make


def prose(rows, seed=0, stem="w"):
    words = np.random.default_rng(seed).zipf(1.2, (rows, 12)) % 2000
    return [" ".join(f"{stem}{word}" for word in row) for row in words]


@pytest.mark.parametrize(
    ("written", "words"),
    [
        ("Didn't  PAY,\nagain!", "didn t pay again !"),
        ("Straße cafe\u0301 ge\u00adzahlt", "strasse café gezahlt"),
        ("未付款ok。", "未 付 款 ok"),
        ("भुगतान नहीं किया।", "भुगतान नहीं किया"),
        ("ไม่ดี", "ไ ม่ ดี"),
        ("لم يدفع، أبدا", "لم يدفع أبدا"),
        ("fine👍\ufe0f", "fine 👍"),
    ],
)
def test_words_are_found_in_any_script(written, words):
    assert text.words_of(written) == words.split()


def test_only_the_training_rows_are_fitted_and_no_word_is_stored(table):
    notes, rows = prose(300), np.arange(200)
    state = TableEncoder.fit(table(notes), rows).state()
    assert TableEncoder.fit(table(notes[:200] + prose(100, 1, "x") * 2), rows).state() == state
    assert "w1" not in json.dumps(state)


def test_a_row_is_encoded_alike_from_a_file_a_request_and_a_stored_model(table):
    notes = [*prose(600), "", "never seen", "w1 " * 50_000]
    encoder = TableEncoder.fit(file := table(notes), np.arange(500), ["note"])
    inputs = TableEncoder.from_state(json.loads(json.dumps(encoder.state()))).encode(file)
    assert (inputs[:600] > 0).any(1).all() and not inputs[600:602].any()
    given = encoder.encode_given({"note": notes[::-1]}, len(notes), ReadOptions())
    assert np.array_equal(given[::-1], inputs)


def test_a_large_table_reads_fewer_terms_of_each_text_and_says_so(table, monkeypatch, caplog):
    monkeypatch.setattr(text, "_CELLS", 40 * 300)
    notes = [" ".join(prose(10, seed)) for seed in range(300)]
    assert TableEncoder.fit(table(notes), np.arange(300), ["note"]).width == 40
    assert "only the first 40 terms" in caplog.text


def test_text_that_is_not_declared_gets_a_hint_and_a_wrong_name_is_refused(table, caplog):
    TableEncoder.fit(table(prose(200), ()), np.arange(200))
    assert "set text: [note] (--text)" in caplog.text
    TableEncoder.fit(table([f"{n}.jpg" for n in range(200)], ()), np.arange(200))
    assert "set images: note (--images)" in caplog.text
    with pytest.raises(InputError, match=r"no column 'nope'.*key text"):
        TableEncoder.fit(table(prose(20), ["nope"]), np.arange(20))


def test_a_few_texts_with_a_comma_on_each_line_are_not_taken_for_rows(table, caplog):
    table(["Dear Sir,\nI paid.\nRegards"] * 3 + ["so, a, b\nor, c, d\nno, e, f"])
    assert "look like rows" not in caplog.text


def test_check_shows_a_text_and_the_other_modes_refuse_it(table):
    file = table(["paid in full", "paid late", "", "late again"])
    reading = check_table(file, None).readings[2]
    assert reading == Reading("note", "text", 1, "usually 10 characters")
    with pytest.raises(InputError, match="'text' is for the vertical mode"):
        read_examples(PartyConfig(path=file.path, text=["note"]), "calls", ("", ""))


@pytest.mark.parametrize(
    ("notes", "problem"),
    [
        (prose(200, 1), None),
        (prose(300, 1, "x"), "many unknown words"),
        ([""] * 200, "no values"),
        (["w1 w2"] * 200, "a single value"),
    ],
)
def test_a_new_file_is_compared_with_the_training_texts(table, notes, problem):
    first, rows = table(prose(400)), np.arange(300)
    state = TableEncoder.fit(first, rows).state()
    for profile in (Profile.of(first, state, rows), Profile.implied(state)):
        assert profile.problems(table(notes), state) == ({problem: ["note"]} if problem else {})


@pytest.mark.parametrize("classes", [0, 3])
def test_a_score_finds_one_word_among_many_and_names_its_column(table, classes):
    targets = np.random.default_rng(0).integers(max(classes, 2), size=600)
    notes = [f"{note} {'未付遅'[target]}" for note, target in zip(prose(600), targets, strict=True)]
    encoder = TableEncoder.fit(file := table(notes), np.arange(500), style="scores")
    inputs, task = encoder.encode(file), (targets[:500] * 1.0, Objective(classes), 0)
    scorer, _ = Scorer.fit(inputs[:500], encoder.categorical, *task, texts=encoder.texts.values())
    scorer = Scorer.from_state(scorer.state())
    assert roc_auc_score(targets[500:] == targets.max(), scorer.scores(inputs[500:])[:, -1]) > 0.99
    first = scorer.telling_columns(inputs[500:], encoder.slots)[:, -1, 0]
    assert (np.array(encoder.names)[first] == "note").mean() > 0.9


def test_a_text_learns_nothing_of_its_own_row_s_target(table):
    coins = np.random.default_rng(0).integers(2, size=800) * 1.0
    encoder = TableEncoder.fit(file := table(prose(800)), np.arange(800), style="scores")
    inputs, task = encoder.encode(file), (coins, Objective(2), 0)
    scorer, held_out = Scorer.fit(inputs, encoder.categorical, *task, texts=encoder.texts.values())
    assert roc_auc_score(coins, held_out) < 0.56
    assert roc_auc_score(coins, scorer.words.scores(inputs, None)) > 0.8
