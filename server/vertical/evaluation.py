"""The end of a run: calibrating the defenses, answering the test rows and writing the results."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from securesplit.core.models.additive import AdditiveTop
from securesplit.core.predictions import respelt, write_predictions
from securesplit.core.seeds import generator
from securesplit.core.storage.run_folder import RunFolder
from securesplit.core.tasks.metrics import mean
from securesplit.core.tasks.warnings import missed_rate, weak_amounts, weak_model, weak_pair
from securesplit.defenses import Batch
from securesplit.defenses.chain import Answers
from securesplit.proto.messages import Finish
from securesplit.server.model import ServerModel
from securesplit.server.parties.faults import FaultTracker, blamed_by
from securesplit.server.records.rows import save_test_batch
from securesplit.server.serving.answers import describe
from securesplit.server.training.result import write_result
from securesplit.server.vertical.assessment import assessment
from securesplit.server.vertical.baseline import alone, uncapped
from securesplit.server.vertical.cohort import Cohort
from securesplit.server.vertical.figures import Tested, decision_for
from securesplit.server.vertical.local_training import refit_top
from securesplit.server.vertical.score_trainer import fit_top
from securesplit.server.vertical.trainer import VerticalTrainer

_CALIBRATION_ROWS, _REFIT_ROWS = 20_000, 200_000


def conclude(
    run: Path,
    outline: dict[str, Any],
    trainer: VerticalTrainer,
    tracker: FaultTracker,
    began: float,
) -> dict[str, Any]:
    model, cohort, pool = trainer.model, trainer.fetcher.cohort, trainer.fetcher.pool
    job = model.job
    trainer.end()
    trained, held_out, test, columns = _last_blocks(trainer)
    excluded, refit = _calibrate(trainer, trained.take(slice(_CALIBRATION_ROWS)), held_out)
    finished = pool.ask_ready(dict.fromkeys(pool.links, Finish()), cohort.patience)
    away = (party for party in model.parties if party not in finished)
    absent = tracker.absent(away) | excluded
    # The figures describe the model that is saved, in which these parties have no part.
    model.absent = tuple(absent)
    trained, held_out, test = (
        _without(model, one, model.absent) for one in (trained, held_out, test)
    )
    gone = [model.parties.index(party) for party in absent]
    if isinstance(model.top, AdditiveTop) and model.top.values[gone].any():
        # The others' curves were fitted beside scores that the model will not get.
        cap = job.decision.max_influence
        fit_top(model.top, trained, cohort, cap and cap / cohort.spread, model.design.seed)
    if (job.epsilon or refit) and not job.scores:
        with trainer.timed("model"):
            refit_top(model, cohort, trained, held_out)
    # A score model's training rows have out-of-fold scores, and so count as held out too.
    _decide(model, cohort, [held_out, trained] if job.scores else [held_out])
    test = replace(test, labels=cohort.true.labels[cohort.test[0] :], noisy=None)
    answers = model.answer(test)
    epochs = job.train.max_epochs if job.epsilon else len(trainer.history)
    tested = Tested.of(answers)
    without = {one: Tested.of(model.answer(_without(model, test, (one,)))) for one in model.parties}
    rivals = {"alone": Tested.by(alone(model, cohort, epochs), model, cohort)}
    if job.decision.max_influence:
        outputs = uncapped(model, cohort, trained, held_out, test)
        rivals["uncapped"] = Tested.by(outputs, model, cohort)
    rows = describe(model, [cohort.ids[row] for row in cohort.test], test, answers, columns)
    if job.id_rules:
        spelt = cohort.table.spelt_ids()
        rows = respelt(rows, (spelt[row] for row in cohort.chosen.label_rows.numpy()[cohort.test]))
    figures = assessment(model, cohort, tested, rivals, without, rows) | tested.figures(cohort)
    warnings = _warnings(cohort, answers, figures) + _missed_rate(model, cohort, answers)
    result = {
        **outline,
        **figures,
        **_threshold(model, cohort),
        "warnings": outline["warnings"] + warnings,
        "statuses": dict(Counter(answers.statuses)),
        "worth": {party: one.figures(cohort) for party, one in without.items()},
        **{name: one.figures(cohort) for name, one in rivals.items()},
        **model.assess(test),
    }
    trainer.save(run)
    save_test_batch(run, test)
    write_predictions(RunFolder(run).predictions, model.classes, rows)
    return write_result(run, job, result, trainer, tracker, absent, began)


def _last_blocks(trainer: VerticalTrainer) -> tuple[Batch, Batch, Batch, NDArray[Any] | None]:
    """From the finished parties: a sample of the training rows if any is needed, the validation
    rows, the test rows, and the columns that a score model's sides name for these."""
    model, fetcher, cohort = trainer.model, trainer.fetcher, trainer.fetcher.cohort
    random, when = generator(model.design.seed, "calibration"), (trainer.step, trainer.epoch)
    # Shuffled together, though a party that kept each epoch's request can tell them apart.
    rows = random.permutation(np.concatenate([cohort.validation, cohort.test]))
    named: list[NDArray[Any]] | None = [] if model.job.scores else None
    order, count = rows.argsort(), len(cohort.validation)
    unseen = fetcher.for_evaluation(rows, *when, named=named)
    unseen = unseen.take(torch.from_numpy(order).to(model.device))
    trained, columns = unseen.take(slice(0)), None
    if model.chain.defenses or model.job.scores or model.job.epsilon:
        most = _REFIT_ROWS if model.job.epsilon and not model.job.scores else _CALIBRATION_ROWS
        trained = fetcher.for_evaluation(random.permutation(cohort.train)[:most], *when)
    if named:
        own = model.own_columns(cohort.own_inputs[cohort.test])
        columns = np.hstack([np.concatenate(named)[order[count:]], own])
    return trained, unseen.take(slice(count)), unseen.take(slice(count, None)), columns


def _calibrate(
    trainer: VerticalTrainer, trained: Batch, held_out: Batch
) -> tuple[dict[str, str], bool]:
    """Show the defenses the finished model. Returns who is put out and why, and whether they ask
    for the top to be refitted."""
    if trainer.model.job.epsilon and not trainer.model.job.scores:
        trained = replace(trained, truth=trainer.fetcher.cohort.true.labels[trained.rows])
    with trainer.timed("defense"):
        seen = trainer.chain.calibrate(trained, held_out, trainer.model.top)
    for event in seen.events:
        trainer.audit.record(**{"step": trainer.step, **event})
    excluded = {party: blamed_by(defense) for party, defense in seen.excluded.items()}
    for party, reason in excluded.items():
        trainer.audit.record("excluded", party=party, step=trainer.step, reason=reason)
    return excluded, seen.refit


def _decide(model: ServerModel, cohort: Cohort, held_out: list[Batch]) -> None:
    answers = Answers.joined([model.answer(batch) for batch in held_out])
    rows = torch.cat([batch.rows for batch in held_out if batch.rows is not None])
    logits = answers.probabilities.log()
    model.top.decision = decision_for(model, cohort, rows, logits, answers.amounts)


def _threshold(model: ServerModel, cohort: Cohort) -> dict[str, Any]:
    threshold, positive = model.top.decision.threshold, model.design.positive
    if positive is not None:
        return {
            "threshold": 0.5 if threshold is None else threshold,
            "positive": model.classes[positive],
        }
    return {"threshold": None if threshold is None else cohort.mean + cohort.spread * threshold}


def _warnings(cohort: Cohort, answers: Answers, figures: dict[str, Any]) -> list[str]:
    if not cohort.classes:
        return weak_amounts(figures["r2"])
    if len(cohort.classes) == 2:
        return weak_pair(figures)
    labels = cohort.true.labels[cohort.test[0] :]
    held, given = (
        one.bincount(minlength=cohort.strata).tolist() for one in (labels, answers.predicted)
    )
    return weak_model(cohort.classes, held, given, int((labels == answers.predicted).sum()))


def _missed_rate(model: ServerModel, cohort: Cohort, answers: Answers) -> list[str]:
    if not (rate := model.job.decision.rate):
        return []
    decision, weights = model.top.decision, cohort.true.take(slice(cohort.test[0], None)).weights
    if answers.amounts is None or decision.threshold is None:
        taken = answers.predicted == (decision.positive or 0)
    else:
        taken = answers.amounts >= decision.threshold
    return missed_rate(rate, mean(taken, weights), len(taken))


def _without(model: ServerModel, batch: Batch, parties: tuple[str, ...]) -> Batch:
    stays = torch.tensor([party not in parties for party in model.parties], device=model.device)
    return replace(batch, present=batch.present & stays)
