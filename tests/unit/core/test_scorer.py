"""One side's learner, and the top that adds the sides up."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import approx_fprime
from sklearn.metrics import roc_auc_score

from securesplit.core.models.additive import AdditiveTop
from securesplit.core.scores import trees
from securesplit.core.scores.objective import Objective, Sample
from securesplit.core.scores.rows import Rows, merged
from securesplit.core.scores.scorer import Scorer
from securesplit.core.storage.state import load_state, save_state
from securesplit.core.tasks.decision import Decision
from securesplit.defenses import Batch, Setup
from securesplit.defenses.chain import Chain
from securesplit.server.serving.explanations import reach, shares


@pytest.mark.parametrize("objective", [Objective(0), Objective(2, 0.27), Objective(4, 0.1)])
def test_the_gradient_is_that_of_the_loss(objective):
    scores, targets = (
        np.random.default_rng(0).normal(size=(2, objective.outputs)),
        np.array([0, 1.0]),
    )
    slope = approx_fprime(
        scores.ravel(), lambda flat: objective(flat.reshape(2, -1), targets)[0].sum()
    )
    assert objective(scores, targets)[1].ravel() == pytest.approx(slope, abs=1e-5)


def test_thousands_of_codes_are_learnt_and_a_row_never_sees_its_own_label(tmp_path):
    random = np.random.default_rng(0)
    codes, risky = random.integers(1500, size=(8000, 1)).astype("f4"), random.random(1500) < 0.3
    labels = risky[codes[:, 0].astype(int)] * 1.0
    scorer, _ = Scorer.fit(codes[:6000], [True], labels[:6000], Objective(2), 0)
    save_state(tmp_path / "s", "scorer", scorer.state())
    scores = Scorer.from_state(load_state(tmp_path / "s", "scorer")).scores(codes[6000:])
    assert (scores == scorer.scores(codes[6000:])).all()
    assert roc_auc_score(labels[6000:], scores) > 0.98
    coins = random.integers(2, size=3000) * 1.0
    _, out_of_fold = Scorer.fit(codes[:3000], [True], coins, Objective(2), 0)
    assert roc_auc_score(coins, out_of_fold) == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("rows", [1, 3, 60])
def test_few_rows_and_empty_or_huge_values_give_finite_scores(rows):
    inputs = np.column_stack(
        [np.full(rows, np.nan), np.arange(rows) % 2 * 1e30, np.zeros(rows)]
    ).astype("f4")
    scorer, out_of_fold = Scorer.fit(
        inputs, [False, False, True], np.arange(rows) % 2.0, Objective(2, 0.27), 0
    )
    new = np.array([[-1e30, np.nan, np.nan]], "f4")
    assert np.abs([*out_of_fold, *scorer.scores(new)]).max() < 100
    assert scorer.telling_columns(new, [0, 1, 2]).shape == (1, 1, 2)


@pytest.fixture(scope="module", params=[0, 2, 3], ids=["amounts", "two classes", "three classes"])
def fitted(request):
    """A top over three parties and the label holder, with a cap, and some rows."""
    random, objective = np.random.default_rng(0), Objective(request.param)
    scores = random.normal(size=(600, 4, objective.outputs))
    totals = 2 * scores.sum(1)
    targets = {0: totals[:, 0], 2: totals[:, 0] > 0, 3: totals.argmax(1)}[request.param] * 1.0
    scores = torch.from_numpy(scores).float()
    batch = Batch(scores[:, :3], torch.ones(600, 3, dtype=torch.bool), scores[:, 3])
    top = AdditiveTop(3, objective)
    top.fit((batch.blocks, batch.present, batch.own), targets, np.ones(600), cap=3)
    top.decision = Decision(0 if request.param == 2 else None)
    setup = Setup(
        ("a", "b", "c"), ("x", "y"), 1, "mean", 1, 1, 0, torch.device("cpu"), kind="scores"
    )
    return top, Chain([], setup), batch.take(slice(40))


def test_curves_rise_and_no_party_passes_the_cap(fitted):
    top, chain, batch = fitted
    assert (top.values.diff() >= -1e-12).all()
    parts, _ = shares(top, chain.answer(batch, top))
    assert 1 < parts[:, :3].abs().max() <= 3 < top.values[3].abs().max()


@given(
    party=st.integers(0, 2),
    values=st.lists(st.floats(width=32), min_size=3, max_size=3),
    absent=st.booleans(),
)
def test_no_value_from_one_party_takes_a_result_outside_its_interval(fitted, party, values, absent):
    top, chain, batch = fitted
    honest = chain.answer(batch, top)
    low, high = reach(top, honest, torch.arange(3)).T
    blocks, present = batch.blocks.clone(), batch.present.clone()
    blocks[:, party], present[:, party] = torch.tensor(values[: blocks.shape[2]]), not absent
    lied = chain.answer(Batch(blocks, present, batch.own), top)
    which = honest.predicted if blocks.shape[2] > 1 else 0
    result = lied.probabilities[torch.arange(40), which] if lied.amounts is None else lied.amounts
    assert ((low - 1e-12 <= result) & (result <= high + 1e-12)).all()


def test_rows_that_are_alike_are_merged_without_changing_any_folds_loss():
    random, objective = np.random.default_rng(0), Objective(2, 0.27)
    table = random.choice([0, 1, 2, np.nan], size=(15_000, 2))
    rows = Rows.of(table, random.permutation(len(table))[:12_000])
    targets, folds = random.integers(2, size=(2, len(rows)))
    sample = Sample(objective, targets * 1.0, random.random(len(rows)), folds, np.zeros(1))
    for most in (None, 8):
        few, weighted, places = merged(rows, sample, most)
        assert len(few) == 64 if most is None else np.bincount(places).max() == most
        np.testing.assert_array_equal(few.array()[places], rows.array())
        for fold in (0, 1):
            losses = [
                one.take(own := one.folds == fold).total(np.nan_to_num(some.array()[own, :1]))
                for some, one in ((rows, sample), (few, weighted))
            ]
            assert losses[0] == pytest.approx(losses[1])


@pytest.mark.parametrize("classes", [2, 3])
def test_many_rows_get_the_scores_and_effects_that_lightgbm_gives_each(classes, monkeypatch):
    monkeypatch.setattr(trees, "_MOST_ROUNDS", 30)
    random = np.random.default_rng(classes)
    table = random.integers(6, size=(1400, 3)).astype("f4")
    labels = (table[:, 0] % 2 + (table[:, 1] > table[:, 2])) % classes * 1.0
    table[random.random(table.shape) < 0.1] = np.nan
    rows, folds = np.arange(0, 1400, 2), np.arange(700) % 2
    task = (labels[rows].astype(float), Objective(classes, 0.15), 0)
    scorer, out_of_fold = Scorer.fit(table, [True, False, False], *task, folds=folds, rows=rows)
    assert out_of_fold == pytest.approx(scorer.by_fold(table[rows], folds))
    table[::7, 0] = 9
    few_at_a_time = np.concatenate([scorer.trees.effects(some) for some in np.split(table, 4)])
    assert np.abs(few_at_a_time).mean((0, 1)).min() > 0.01
    np.testing.assert_allclose(scorer.trees.effects(table), few_at_a_time, atol=1e-12)
