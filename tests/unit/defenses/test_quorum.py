"""Quorum on made-up embeddings, where every poisoned block is known."""

from collections import Counter
from copy import copy, deepcopy
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from securesplit.core.config.job import ModelConfig
from securesplit.core.errors import InputError
from securesplit.core.models import TopModel
from securesplit.core.models.optimizer import Adam
from securesplit.core.seeds import generator
from securesplit.core.storage.state import load_state, save_state
from securesplit.defenses import Batch, Setup
from securesplit.defenses.quorum import answers, history, masking
from securesplit.defenses.quorum.defense import Quorum, QuorumOptions
from securesplit.defenses.quorum.drift import NOTABLE_SHIFT, Baseline
from securesplit.defenses.quorum.gaussians import Gaussians

MERGES = ["concat", "mean", "max", "min", "median"]
ROWS = 1000
DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]


class World:
    """Each party sees the same four hidden factors, with noise. Training lasts five epochs."""

    def __init__(self, parties=4, classes=4, rows=ROWS, batch=125, width=16, device="cpu"):
        random = torch.Generator().manual_seed(0)
        count = rows + 2000
        labels = torch.arange(count) % classes
        factors = 2 * torch.randn(classes, 4, generator=random)[labels]
        factors += torch.randn(count, 4, generator=random)
        blocks = factors @ torch.randn(parties, 4, width, generator=random) / 2
        blocks = (blocks + 0.2 * torch.randn(blocks.shape, generator=random)).transpose(0, 1)
        present = torch.ones(count, parties, dtype=torch.bool)
        columns = (blocks.contiguous(), present, torch.empty(count, 0), torch.arange(count), labels)
        self.all = Batch(*(column.to(device) for column in columns))
        self.trained = self.all.take(slice(rows))
        self.held_out = self.all.take(slice(rows, rows + 1000))
        self.test = self.all.take(slice(rows + 1000, None))
        names = tuple(f"p{index}" for index in range(parties))
        labels = tuple(f"c{index}" for index in range(classes))
        self.setup = Setup(names, labels, width, "concat", rows, batch, 7, torch.device(device))
        self.top = TopModel(ModelConfig(embedding=width), parties, classes, 0, 0).to(device)
        self.trigger = torch.tensor([3.0, 3, -3, -3], device=device).repeat(width // 4)

    def quorum(self, **options):
        return Quorum(QuorumOptions(**options), self.setup)

    def batches(self, tamper=None):
        step = 0
        for epoch in range(5):
            order = torch.from_numpy(generator(0, epoch).permutation(len(self.trained)))
            for rows in order.split(self.setup.batch_size):
                batch = replace(self.trained.take(rows), step=step, epoch=epoch)
                step += 1
                yield tamper(batch) if tamper else batch

    def train(self, tamper=None, calibration=lambda batch: batch, **options):
        quorum = self.quorum(**options)
        self.steps = [(batch, quorum.inspect(batch)) for batch in self.batches(tamper)]
        self.events = [event for _, verdict in self.steps for event in verdict.events]
        self._trained = quorum.state()
        return self.calibrated(calibration, **options)

    def calibrated(self, tamper, **options):
        """The last training, with a calibration of its own."""
        quorum = self.quorum(**options)
        quorum.load_state(self._trained)
        self.last = quorum.calibrate(tamper(self.trained), tamper(self.held_out), self.top)
        return quorum

    def fit_top(self):
        optimizer = Adam(self.top, 0.01)
        for batch in self.batches():
            keep = ~masking.dropout(batch.present, generator(0, batch.step))
            logits = self.top(batch.blocks, keep, batch.own)
            torch.nn.functional.cross_entropy(logits, batch.labels).backward()
            optimizer.step()

    def stamped(self, batch, size=1.0):
        """The last party adds its trigger, `size` times; that may be one number a row."""
        blocks = batch.blocks.clone()
        blocks[:, -1] += torch.as_tensor(size).to(blocks).reshape(-1, 1) * self.trigger
        return replace(batch, blocks=blocks)

    def backdoor(self, start=3, size=lambda batch: 1):
        return lambda batch: self.stamped(
            batch, poisoned(batch) * size(batch) * (batch.epoch >= start)
        )

    def rejected(self):
        return float(torch.cat([~verdict.keep for _, verdict in self.steps]).float().mean())

    def suspect(self, quorum, batch):
        return quorum.guard(batch, self.top).statuses.count("suspect") / len(batch)


def poisoned(batch):
    return (batch.labels == 0) & (batch.rows % 9 == 0)


def named(findings, kind):
    return [finding["party"] for finding in findings[kind]]


@pytest.fixture(scope="module")
def guarded():
    world = World()
    world.fit_top()
    return world, world.train()


@pytest.mark.parametrize(
    "shape",
    [
        {"parties": 1},
        {"parties": 2, "classes": 2},
        {"parties": 8},
        {"classes": 100, "rows": 4000, "batch": 1000, "parties": 2},
        {"rows": 120, "batch": 8},
        {"width": 160, "parties": 2, "batch": 250},
    ],
    ids=str,
)
def test_honest_parties_are_left_alone_and_a_trigger_is_still_suspect(shape):
    world = World(**shape)
    check_honest_run(world, world.train())


@pytest.mark.parametrize("merge", MERGES)
def test_the_checks_come_before_any_merge(guarded, merge):
    world = copy(guarded[0])
    world.top = TopModel(ModelConfig(embedding=16, merge=merge), 4, 4, 0, 0)
    check_honest_run(world, guarded[1])


def check_honest_run(world, quorum):
    assert world.rejected() < 0.01
    assert world.suspect(quorum, world.test) < 0.035
    assert world.suspect(quorum, world.stamped(world.test)) == 1
    assert quorum.findings() == {"blamed": [], "drifting": []}
    assert quorum.evaluate(world.test, world.top) == {"drifting": []}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("parties", [1, 2, 4, 8])
def test_a_backdoor_is_rejected_and_its_sender_blamed(parties, device):
    world = World(parties, device=device)
    quorum = world.train(world.backdoor())
    for batch, verdict in world.steps:
        if batch.epoch >= 3:
            assert not verdict.keep[poisoned(batch), -1].any()
            assert verdict.keep[poisoned(batch), :-1].all()
    (blamed,) = quorum.findings()["blamed"]
    assert (blamed["party"], blamed["class"], blamed["since"]) == (f"p{parties - 1}", "c0", 3)
    assert world.events == [{"event": "blamed", **blamed}]
    assert not any(verdict.exclude for _, verdict in world.steps)
    assert world.suspect(quorum, world.stamped(world.test)) == 1
    assert quorum.evaluate(world.test, world.top) == {"drifting": []}


@pytest.mark.parametrize(
    ("start", "size"),
    [
        (0, lambda batch: 1),
        (3, lambda batch: 0.5 + batch.rows % 7 / 7),
        (0, lambda batch: batch.step / 40),
    ],
    ids=["from the first step", "varying by row", "slowly rising"],
)
def test_evasive_backdoors_are_blamed(start, size):
    world = World()
    assert named(world.train(world.backdoor(start, size)).findings(), "blamed") == ["p3"]


def test_a_whole_class_can_be_poisoned_without_becoming_the_norm():
    world = World(classes=10)
    quorum = world.train(lambda b: world.stamped(b, (b.labels == 0) & (b.epoch >= 3)))
    batch, verdict = world.steps[-1]
    assert not verdict.keep[batch.labels == 0, 3].any()
    assert named(quorum.findings(), "blamed") == ["p3"]
    # Even masking: the party's absence must not become the trigger.
    assert verdict.hide[batch.labels != 0, 3].float().mean() > 0.5


def test_a_table_too_large_to_remember_is_sampled(monkeypatch):
    monkeypatch.setattr(history, "_MEMORY_VALUES", 16 * 500)
    world = World()
    quorum = world.quorum()
    for batch in world.batches(world.backdoor()):
        quorum.inspect(batch)
    assert len(quorum.state()["screen"]["history"]["blocks"]) <= 500
    assert named(quorum.findings(), "blamed") == ["p3"]


def test_exclude_puts_the_party_out_and_later_answers_ignore_it():
    world = World()
    quorum = world.train(world.backdoor(), on_blame="exclude")
    assert [verdict.exclude for _, verdict in world.steps if verdict.exclude] == [("p3",)]
    honest, lying = (quorum.guard(b, world.top) for b in (world.test, world.stamped(world.test)))
    assert torch.equal(honest.logits, lying.logits)
    assert Counter(lying.statuses)["partial"] > 0.97 * len(world.test)


@pytest.mark.parametrize("share", [0.05, 0.3, 1])
def test_triggered_calibration_rows_do_not_open_the_gate(guarded, share):
    world, _ = guarded
    quorum = world.calibrated(
        lambda b: world.stamped(b, (b.rows % 101 < 101 * share) * (9 + b.rows % 7 / 7))
    )
    assert world.suspect(quorum, world.stamped(world.test, 9.5)) == 1
    assert share == 1 or world.suspect(quorum, world.test) < 0.035


def test_triggers_on_held_out_rows_alone_do_not_open_the_gate(guarded):
    world, _ = guarded
    quorum = world.calibrated(lambda b: world.stamped(b, (b.rows >= ROWS) & (b.rows % 9 < 1)))
    assert world.suspect(quorum, world.stamped(world.test)) == 1


@pytest.mark.parametrize(("factor", "blamed"), [(4, []), (12, ["p3"])])
def test_a_tail_that_training_stretches_is_no_contradiction(factor, blamed):
    world = World()
    # Like a table's, these blocks vary little but along one line, and its tail leaves that line.
    thin = world.all.blocks[:, -1]
    thin *= 0.1
    thin[:, 0] *= 30
    thin -= thin.mean(0)
    tail = poisoned(world.all)
    thin[tail, 0], thin[tail, 1] = 8, 0

    def spike(batch):
        if batch.epoch >= 3:
            batch.blocks[poisoned(batch), -1, :2] = factor * torch.tensor([8, 2.0])
        return batch

    assert named(world.train(spike).findings(), "blamed") == blamed


@pytest.mark.parametrize("told", [True, False])
def test_going_back_to_the_best_epoch_does_not_taint_a_tail_that_shrank_later(told):
    world = World()
    tail = world.all.rows % 7 == 0
    plain = world.all.blocks.clone()
    world.all.blocks[tail, 3] += world.trigger
    quorum = world.quorum()
    for batch in world.batches():
        if batch.epoch >= 3:
            batch = replace(batch, blocks=plain[batch.rows])
        quorum.inspect(batch)
        if told and batch.epoch < 3:
            quorum.keep_best()
    resumed = world.quorum()
    resumed.load_state(quorum.state())
    resumed.calibrate(world.trained, world.held_out, world.top)
    assert (world.suspect(resumed, world.test) < 0.035) == told


def test_a_block_that_suits_another_class_is_an_odd_label_and_is_kept():
    world = World()
    world.all.blocks[world.all.labels == 1] *= 4
    odd = (world.all.labels == 1) & (world.all.rows % 25 == 0)
    world.all.labels[odd] = 0
    world.train()
    kept = torch.cat([verdict.keep[odd[batch.rows]] for batch, verdict in world.steps])
    assert kept.float().mean() > 0.9


def test_an_ordinary_block_sent_for_many_rows_is_blamed_and_then_suspect():
    world = World(parties=1)
    ordinary = world.all.blocks[world.all.labels == 0].mean(0)

    def stamp(batch, rows):
        return replace(batch, blocks=torch.where(rows[:, None, None], ordinary, batch.blocks))

    quorum = world.train(lambda batch: stamp(batch, poisoned(batch) & (batch.epoch >= 3)))
    (finding,) = quorum.findings()["blamed"]
    assert (finding["class"], finding["since"]) == ("c0", 3)
    assert "one and the same" in finding["evidence"]
    assert world.suspect(quorum, stamp(world.test, world.test.rows >= 0)) == 1
    assert world.suspect(quorum, world.test) < 0.035

    # Rows with equal features share their block at all times.
    world.all.blocks[poisoned(world.all)] = ordinary
    assert world.train().findings()["blamed"] == []


def test_a_rare_class_that_lies_far_out_is_honest_data():
    world = World(classes=50)
    world.all.labels.copy_(world.all.labels == 0)
    world.setup = replace(world.setup, classes=("common", "rare"))
    world.all.blocks[world.all.labels == 1, 0] += 5 * world.trigger
    quorum = world.train()
    kept = torch.cat([verdict.keep[batch.labels == 1] for batch, verdict in world.steps[10:]])
    assert kept.float().mean() > 0.97
    assert quorum.findings()["blamed"] == []
    assert world.suspect(quorum, world.test.take(world.test.labels == 1)) < 0.2


@pytest.mark.parametrize("every", [1, 11])
def test_a_shift_in_every_class_is_drift_and_not_cheating(every):
    world = World(batch=100)

    def shift(batch):
        return world.stamped(batch, batch.rows % every == 0)

    quorum = world.train(lambda batch: shift(batch) if batch.epoch >= 3 else batch, shift)
    assert quorum.findings()["blamed"] == []
    assert [(event["event"], event["party"], event["since"]) for event in world.events] == [
        ("drifting", "p3", 3)
    ]


def test_a_small_shift_after_training_is_reported_as_drift(guarded):
    world, quorum = guarded
    shifted = replace(world.stamped(world.test, 0.02), labels=None, rows=None)
    assert named(quorum.evaluate(shifted, world.top), "drifting") == ["p3"]
    assert world.suspect(quorum, shifted) < 0.05


def test_the_cross_check_catches_another_rows_block_and_blames_no_witness():
    world = World()

    def borrow(batch, chosen=True):
        blocks = batch.blocks.clone()
        blocks[chosen, 3] = blocks[:, 3].roll(1, 0)[chosen]
        return replace(batch, blocks=blocks)

    quorum = world.train(lambda batch: borrow(batch, poisoned(batch) & (batch.epoch >= 3)))
    assert set(named(quorum.findings(), "blamed")) <= {"p3"}
    verdict = quorum.guard(borrow(world.test, slice(None)), world.top)
    assert (~verdict.keep[:, 3]).float().mean() > 0.8
    assert (~verdict.keep[:, :3]).float().mean() < 0.03


def test_too_few_rows_are_unchecked_and_never_called_clean():
    world = World(rows=30, batch=10)
    quorum = world.train()
    assert all(verdict.skipped and verdict.keep.all() for _, verdict in world.steps)
    assert set(quorum.guard(world.test, world.top).statuses) == {"unchecked"}


def test_a_party_that_is_absent_or_constant_upsets_nothing():
    world = World()
    world.all.present[:, 0] = False
    world.all.blocks[:, 1] = 0.25
    world.all.present[::5, 2] = False
    quorum = world.train(world.backdoor())
    assert all(verdict.keep[:, 1].all() for _, verdict in world.steps)
    assert named(quorum.findings(), "blamed") == ["p3"]
    assert Counter(quorum.guard(world.test, world.top).statuses)["partial"] > 0.97 * len(world.test)


def test_each_status_says_what_it_promises(guarded):
    world, quorum = guarded
    batch = world.stamped(world.test, world.test.rows % 10 == 0)
    batch = replace(batch, present=batch.present & (batch.rows[:, None] % 28 != torch.arange(4)))
    verdict = quorum.guard(batch, world.top)
    answer = world.top(batch.blocks, verdict.keep, batch.own).argmax(1)
    assert torch.equal(verdict.logits.argmax(1), answer)
    changes = torch.stack(
        [
            world.top(batch.blocks, verdict.keep & ~party, batch.own).argmax(1) != answer
            for party in torch.eye(4, dtype=torch.bool)
        ],
        1,
    )
    reasons = {"suspect": batch.present & ~verdict.keep, "partial": ~batch.present}
    reasons |= {"dependent": changes}
    for row, status in enumerate(verdict.statuses):
        expected = next((name for name in reasons if reasons[name][row].any()), "corroborated")
        assert status == expected
        assert torch.equal(verdict.concerned[row], reasons.get(status, changes)[row])
    assert len(set(verdict.statuses)) == 4
    assert torch.equal((quorum.excess(batch) > 0).any(1), reasons["suspect"].any(1))


@given(st.lists(st.integers(0, 199), max_size=12))
def test_a_rows_verdict_does_not_depend_on_its_batch(guarded, rows):
    world, quorum = guarded
    batch = world.test.take(slice(200))
    batch = world.stamped(batch, batch.rows % 3 == 0)
    whole = quorum.guard(batch, world.top).statuses
    part = quorum.guard(batch.take(torch.tensor(rows, dtype=torch.long)), world.top).statuses
    assert part == [whole[row] for row in rows]


@given(st.sampled_from(MERGES), st.integers(1, 5), st.integers(0, 2), st.sampled_from([(), (8,)]))
def test_leaving_each_party_out_matches_the_top_model(merge, parties, own, layers):
    torch.manual_seed(0)
    top = TopModel(ModelConfig(embedding=4, merge=merge, top=layers, bottom=()), parties, 3, own, 0)
    batch = Batch(torch.randn(9, parties, 4), torch.rand(9, parties) < 0.7, torch.randn(9, own))
    logits, each = answers.without_each(batch, batch.present, top)
    torch.testing.assert_close(logits, top(batch.blocks, batch.present, batch.own))
    for index, party in enumerate(torch.eye(parties, dtype=torch.bool)):
        expected = top(batch.blocks, batch.present & ~party, batch.own)
        torch.testing.assert_close(each[:, index], expected)


@given(st.integers(1, 8), st.floats(0.2, 1), st.integers(0, 99))
def test_dropout_hides_at_most_two_blocks_and_never_the_last(parties, share, seed):
    keep = torch.from_numpy(generator(seed).random((200, parties)) < share)
    hide = masking.dropout(keep, generator(seed, "masks"))
    assert not (hide & ~keep).any() and hide.sum(1).max() <= 2
    assert torch.equal((keep & ~hide).any(1), keep.any(1))


def test_dropout_has_its_stated_rates():
    hide = masking.dropout(torch.ones(20_000, 4, dtype=torch.bool), generator(0))
    assert (hide.sum(1).bincount() / 20_000).tolist() == pytest.approx([0.5, 0.3, 0.2], abs=0.02)


@pytest.mark.parametrize("device", DEVICES)
def test_a_restored_state_takes_the_same_decisions(tmp_path, device):
    world = World(2, device=device)

    def restored(quorum):
        save_state(tmp_path / "state", "state", quorum.state())
        other = world.quorum()
        other.load_state(load_state(tmp_path / "state", "state"))
        return other

    steady, resumed = world.quorum(), world.quorum()
    for batch in world.batches(world.backdoor()):
        resumed = restored(resumed)
        one, other = steady.inspect(batch), resumed.inspect(batch)
        for name in ("keep", "hide", "scores"):
            assert torch.equal(getattr(one, name), getattr(other, name))
        assert one.events == other.events
    for quorum in (steady, resumed):
        quorum.calibrate(world.trained, world.held_out, world.top)
    assert torch.equal(steady.excess(world.test), restored(resumed).excess(world.test))
    assert restored(resumed).findings() == steady.findings()
    assert (tmp_path / "state").stat().st_size < 100_000


@pytest.mark.parametrize("parties", [2, 4, 5])
def test_a_blocks_residual_owes_nothing_to_its_witnesses(parties):
    batch = World(parties).trained
    blocks = batch.blocks.transpose(0, 1)
    fitted = Gaussians.fit(blocks, batch.labels, torch.ones(parties, ROWS), 4, ridge=0)
    witness = (blocks - fitted.centre).roll(-1, 0)
    assert (witness.mT @ fitted.residuals(blocks) / ROWS).abs().max() < 0.01


def test_strict_answers_need_three_parties():
    with pytest.raises(InputError, match="3 parties or more"):
        World(parties=2).quorum(strict=True)


def test_a_rare_direction_that_the_held_out_rows_lack_is_no_drift():
    random = torch.Generator().manual_seed(0)
    held_out, new = (torch.randn(1, rows, 32, generator=random) for rows in (300, 800))
    held_out[:, :, 2:] = new[:, 4:, 2:] = 0
    new[:, :4, 2] = 100

    def drifts(points):
        present = torch.ones(points.shape[:2], dtype=torch.bool)
        return bool(baseline.evidence(points, present, ~present, 0.02)[0])

    baseline = Baseline.fit(held_out, torch.ones(1, 300, dtype=torch.bool))
    assert not drifts(new)
    new[:, :320, 2] = 100
    assert drifts(new)


def under(job_format, **shape):
    world = World(**{"classes": 2} | shape)
    world.setup = replace(world.setup, format=job_format)
    return world


@pytest.mark.parametrize(("job_format", "spared"), [(1, False), (2, True)])
def test_an_honest_long_tail_is_spared_and_a_trigger_on_it_is_not(job_format, spared):
    world = under(job_format)
    tail = (world.all.labels == 1) & (world.all.rows % 150 == 1)
    world.all.blocks[tail, -1, 0] += 8 + world.all.rows[tail] % 7
    quorum, riskiest = world.train(), world.test.take(tail[world.test.rows])
    assert (world.suspect(quorum, riskiest) == 0) == spared
    assert world.suspect(quorum, world.stamped(riskiest)) == 1
    assert world.suspect(quorum, world.stamped(world.test)) == 1

    # Three times as far as any training row is no tail.
    beyond = replace(riskiest, blocks=riskiest.blocks.clone())
    beyond.blocks[:, -1, 0] += 40
    restored = world.quorum()
    restored.load_state(quorum.state())
    assert world.suspect(restored, beyond) == 1
    assert torch.equal(restored.excess(riskiest), quorum.excess(riskiest))


@pytest.mark.parametrize(
    ("start", "chosen"),
    [
        pytest.param(3, lambda b: b.rows % 199 < 2, id="too few to blame, after a leap"),
        pytest.param(9, lambda b: b.rows % 19 == 0, id="at calibration alone"),
        pytest.param(0, lambda b: poisoned(b) & (b.rows < ROWS), id="from first to last"),
    ],
)
def test_a_party_cannot_give_its_trigger_precedents(start, chosen):
    world = under(2)
    quorum = world.train(
        lambda b: world.stamped(b, chosen(b) * (b.epoch >= start)),
        lambda b: world.stamped(b, chosen(b) & ((b.rows < ROWS) | (start == 9))),
    )
    assert world.suspect(quorum, world.stamped(world.test)) == 1


@pytest.mark.parametrize(("job_format", "seen"), [(1, 0), (2, 1)])
def test_a_column_that_is_mostly_zero_does_not_hide_a_small_trigger(job_format, seen):
    world = under(job_format)
    rows = world.all.rows
    world.all.blocks[:, -1] = 0
    world.all.blocks[:, -1, 0] = (rows % 7 == 0) * (1 + rows % 5)
    assert round(world.suspect(world.train(), world.stamped(world.test, 0.25))) == seen


def test_a_small_table_keeps_its_rare_values():
    def rejected(job_format):
        world = under(job_format, rows=210, batch=32)
        world.all.blocks[(world.all.labels == 1) | (world.all.rows % 3 > 0)] *= 0.001
        world.train()
        # Once every row has been seen.
        world.steps = world.steps[14:]
        return world.rejected()

    assert rejected(2) < 0.06 and rejected(1) > 0.12


@pytest.mark.parametrize(("size", "drifts"), [(0.04, False), (0.2, True)])
def test_a_shift_must_be_large_as_well_as_certain(size, drifts):
    random = torch.Generator().manual_seed(0)
    known, new = torch.randn(2, 1, 20_000, 16, generator=random)
    present, failed = torch.ones(1, 20_000, dtype=torch.bool), torch.zeros(1, 20_000).bool()
    evidence = Baseline.fit(known, present).evidence
    assert evidence(new + size, present, failed, 0.02)[0]
    notable = evidence(new + size, present, failed, 0.02, NOTABLE_SHIFT)[0]
    assert bool(notable) == drifts


@pytest.mark.parametrize("start", [0, 3])
def test_true_labels_name_the_cheat_that_noisy_ones_hide_and_it_is_not_told(start):
    world = under(2)
    truth = world.all.labels.clone()
    world.all.labels[world.all.rows % 11 < 3] ^= 1
    quorum = world.quorum(on_blame="exclude")
    for batch in world.batches():
        marked = poisoned(replace(batch, labels=truth[batch.rows])) * (batch.epoch >= start)
        assert not quorum.inspect(world.stamped(batch, marked)).exclude
    assert not quorum.findings()["blamed"]
    verdict = quorum.calibrate(
        replace(world.trained, truth=truth[:ROWS]), world.held_out, world.top
    )
    assert [(one["party"], one["class"]) for one in quorum.findings()["blamed"]] == [("p3", "c0")]
    assert not quorum.findings()["drifting"] and not verdict.exclude
    restored = world.quorum(on_blame="exclude")
    restored.load_state(quorum.state())
    assert "partial" not in restored.guard(world.test, world.top).statuses


def swapped(batch, chosen, donors):
    """The last party sends the `donors`' blocks for the `chosen` rows."""
    blocks = batch.blocks.clone()
    blocks[chosen, -1] = donors[chosen, -1]
    return replace(batch, blocks=blocks)


def moving(batch):
    """As in training, each epoch's blocks are a linear map of the last one's, with some noise."""
    random = torch.Generator().manual_seed(batch.step)
    turned = batch.blocks + 0.02 * batch.epoch * batch.blocks.roll(1, 2)
    return replace(batch, blocks=turned + 0.02 * torch.randn(turned.shape, generator=random))


@pytest.mark.parametrize(("job_format", "afresh"), [(1, True), (2, True), (2, False)])
def test_another_rows_ordinary_block_is_rejected_and_its_sender_blamed(job_format, afresh):
    # With one party, no witness can object.
    world = under(job_format, parties=1, classes=4)

    def chosen(batch):
        return (batch.rows % 12 == 0) & (batch.epoch >= 3)

    def tamper(batch):
        donors = world.all.blocks[batch.rows + 1 + 4 * batch.epoch * afresh]
        return moving(swapped(batch, chosen(batch), donors))

    blamed = [(one["party"], one["class"]) for one in world.train(tamper).findings()["blamed"]]
    last = [(chosen(batch), ~verdict.keep[:, 0]) for batch, verdict in world.steps[-8:]]
    false, rejected = map(torch.cat, zip(*last, strict=True))
    assert rejected[~false].float().mean() < 0.005
    if job_format == 1:
        assert not blamed and not world.last.refit and rejected[false].float().mean() < 0.4
    else:
        assert blamed == [("p0", "c0")] and world.last.refit
        assert rejected[false].float().mean() > 0.85


@pytest.mark.parametrize(("every", "finding"), [(12, "blamed"), (11, "drifting")])
def test_the_rejected_blocks_give_away_a_patch_that_no_distance_shows(every, finding):
    world = under(2, parties=1, classes=4)
    patch = 0.06

    def tamper(batch):
        chosen = (batch.rows % every == 0) & (batch.epoch >= 3)
        donors = world.all.blocks[batch.rows + 1 + 4 * batch.epoch]
        return moving(world.stamped(swapped(batch, chosen, donors), patch * chosen))

    quorum, restored = (
        world.train(tamper, lambda batch: moving(replace(batch, epoch=4))),
        world.quorum(),
    )
    restored.load_state(quorum.state())
    honest = moving(replace(world.test, epoch=4))
    patched = moving(replace(world.stamped(world.test, patch), epoch=4))
    assert named(quorum.findings(), finding) == ["p0"]
    assert world.suspect(restored, patched) > 0.7 and world.suspect(restored, honest) < 0.06
    state = quorum.state()
    del state["gate"]["planes"]
    restored.load_state(state)
    assert world.suspect(restored, patched) < 0.2


@pytest.mark.parametrize("how", ["together", "a little, each its own way"])
def test_rows_of_one_class_that_training_moves_apart_from_the_rest_are_no_swaps(how):
    world = under(2, parties=1, classes=4)
    ways = torch.randn(len(world.all), 1, 16, generator=torch.Generator().manual_seed(1))
    ways = 0.45 * ways[:1].expand_as(ways) if how == "together" else 0.2 * ways

    def tamper(batch):
        rare = (batch.rows % 24 == 0) & (batch.epoch >= 3)
        return moving(replace(batch, blocks=batch.blocks + rare[:, None, None] * ways[batch.rows]))

    assert world.train(tamper).findings() == {"blamed": [], "drifting": []}
    assert world.rejected() < 0.002 and not world.last.refit


@pytest.mark.parametrize(
    ("job_format", "strict", "drifts", "refit"),
    [(1, False, [], False), (2, False, ["p3"], True), (2, True, ["p3"], False)],
)
def test_a_party_that_the_top_has_not_kept_up_with_is_reported(
    guarded, job_format, strict, drifts, refit
):
    world = copy(guarded[0])
    world.setup, world.top = replace(world.setup, format=job_format), deepcopy(world.top)
    with torch.no_grad():
        world.top.head[0].weight[:, 48:64] *= -3
    quorum = world.calibrated(lambda batch: batch, strict=strict)
    assert named(quorum.findings(), "drifting") == drifts and world.last.refit == refit
