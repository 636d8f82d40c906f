"""Scoring a finished run: the attackers' ledgers, joined with what the server kept."""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from securesplit.attacks.shared.guesses import Guesses
from securesplit.attacks.shared.leaning import ENDS
from securesplit.attacks.shared.ledger import Ledger
from securesplit.client.folder import Design
from securesplit.core.errors import InputError
from securesplit.core.files import write_json
from securesplit.core.options import suggest
from securesplit.core.storage.run_folder import RunFolder
from securesplit.defenses import Batch
from securesplit.defenses.chain import Answers
from securesplit.lab.scoring import white_box
from securesplit.lab.scoring.horizontal import horizontal_figures, share
from securesplit.lab.scoring.leakage import leakage
from securesplit.lab.scoring.separation import separation
from securesplit.server.model import ServerModel
from securesplit.server.records.audit import read_steps
from securesplit.server.records.rows import Rows, load_test_batch, read_rows
from securesplit.server.report.page import best_effort, write_report
from securesplit.server.training.result import read_result

logger = logging.getLogger(__name__)


def score(run: Path, ledgers: Sequence[Path], top: str | None = None) -> dict[str, Any]:
    """Add the detection and attack figures to the run's result.json, and return all of it.

    `ledgers` are the attackers' output folders; with none, every block counts as honest.
    """
    result = read_result(run)
    for figures, key in ((result, "attack"), (result, "leakage"), (result["detection"], "recall")):
        figures.pop(key, None)
    if result["job"]["mode"] == "vertical":
        _add_vertical_figures(run, ServerModel.load(run, top=top), result, ledgers)
    else:
        detection, attack = horizontal_figures(run, result["run_id"], ledgers)
        result["detection"] |= detection
        result |= {"attack": attack} if attack else {}
    write_json(RunFolder(run).result, result)
    with best_effort():
        write_report(run)
    return result


def _add_vertical_figures(
    run: Path, model: ServerModel, result: dict[str, Any], ledgers: Sequence[Path]
) -> None:
    passive = [folder for folder in ledgers if Guesses.is_in(folder)]
    others = [one for one in ledgers if one not in passive and not _left_no_ledger(one, model)]
    books = _load_ledgers(others, model)
    rows = read_rows(run)
    result["detection"] |= _detection(run, books, rows, model.strata)
    if books:
        result["attack"] = _attack(model, load_test_batch(run), books, rows)
        if ratios := separation(run, model, books, rows):
            result["attack"]["separation"] = ratios
    if passive:
        result["leakage"] = leakage(passive, model, rows)


def _left_no_ledger(folder: Path, model: ServerModel) -> bool:
    """As a client that attacks the protocol does: it is put out, and keeps none."""
    design = None if Ledger.is_in(folder) else Design.find(folder)
    if not design or design.party not in model.absent:
        return False
    logger.warning("%s did not finish and left no ledger, so it is not scored.", design.party)
    return True


def _load_ledgers(folders: Sequence[Path], model: ServerModel) -> list[Ledger]:
    books: list[Ledger] = []
    for folder in folders:
        book = Ledger.load(folder)
        if book.run_id != model.run_id or book.party not in model.parties:
            raise InputError(
                f"The ledger in {folder} is from another run. Name the --out folder of an "
                "attacker that took part in this one."
            )
        if any(book.party == other.party for other in books):
            raise InputError(f"The ledger of '{book.party}' is given twice. Give it once.")
        if book.target is not None and book.target not in (answers := model.classes or ENDS):
            raise InputError(
                f"The target '{book.target}' of '{book.party}' is not a class of this run. "
                f"{suggest(book.target, answers[:20])}"
            )
        if books and book.target != books[0].target:
            raise InputError(
                f"'{books[0].party}' and '{book.party}' have different targets, so they have no "
                "common success rate. Score them one at a time."
            )
        books.append(book)
    return books


def _mean(flags: Tensor) -> float | None:
    return share(int(flags.sum()), len(flags))


def _macro_f1(predicted: Tensor, true: Tensor) -> float | None:
    """Over the classes that occur in `true`, so that right answers score 1 without the target."""
    scores = [
        2 * int((predicted[true == one] == one).sum()) / int((predicted == one).sum() + count)
        for one, count in zip(*true.unique(return_counts=True), strict=True)
    ]
    return fmean(scores) if scores else None


def _detection(
    run: Path, books: list[Ledger], rows: Rows, classes: Sequence[str]
) -> dict[str, Any]:
    """An attacker's blocks count as honest wherever it neither poisoned nor probed."""
    number = {id_: row for row, id_ in enumerate(rows.ids)}
    ids_by_step = {book.party: book.ids_by_step() for book in books}
    probes: defaultdict[tuple[str, int], set[int]] = defaultdict(set)
    for book in books:
        for step, id_ in zip(book.probe_steps, book.probe_ids, strict=True):
            probes[book.party, step].add(number[id_])
    honest, dropped = np.zeros((2, len(classes)), dtype=np.int64)
    poisoned_blocks = caught_blocks = 0
    for record in read_steps(run):
        honest += record.blocks_by_class
        for party in record.rejected.keys() | ids_by_step.keys():
            poisoned = {number[id_] for id_ in ids_by_step.get(party, {}).get(record.step, ())}
            rejected = set(record.rejected.get(party, ()))
            poisoned_blocks += len(poisoned)
            caught_blocks += len(poisoned & rejected)
            false = poisoned | probes.get((party, record.step), set())
            np.subtract.at(honest, rows.labels[list(false)], 1)
            np.add.at(dropped, rows.labels[list(rejected - false)], 1)
    figures: dict[str, Any] = {
        "honest_dropped": share(dropped.sum(), honest.sum()),
        "honest_dropped_by_class": dict(zip(classes, map(share, dropped, honest), strict=True)),
    }
    if books:
        figures["recall"] = share(caught_blocks, poisoned_blocks)
    return figures


def _attack(model: ServerModel, test: Batch, books: list[Ledger], rows: Rows) -> dict[str, Any]:
    assert test.rows is not None and test.labels is not None
    first = books[0]
    target = None if first.target is None else (model.classes or ENDS).index(first.target)
    truth = _true_answers(model, rows)
    true = torch.from_numpy(truth)[test.rows]
    attackers = torch.tensor([any(b.party == name for b in books) for name in model.parties])
    test_ids = [rows.ids[row] for row in test.rows.tolist()]
    untriggered, triggered = _replays(test, test_ids, books, model.parties)

    aimed_at = torch.arange(len(test))
    if target is not None:
        aimed_at = aimed_at[true != target]
    if all(book.chosen_ids is not None for book in books):
        chosen = {id_ for book in books for id_ in book.chosen_ids or ()}
        aimed_at = aimed_at[[test_ids[row] in chosen for row in aimed_at.tolist()]]
    searching = [book for book in books if book.sends == "white-box"]
    if searching and target is not None:
        aimed_at, triggered = white_box.attack(model, triggered, aimed_at, target, searching)
    else:
        triggered = triggered.take(aimed_at)

    labels = true[aimed_at]
    before = _decided(model, model.answer(untriggered))
    after = model.answer(triggered)

    def succeeds(predicted: Tensor) -> Tensor:
        return predicted != labels if target is None else predicted == target

    answered = _decided(model, after)
    success = succeeds(answered)
    suspect = torch.tensor([status == "suspect" for status in after.statuses], dtype=torch.bool)
    statuses = Counter(after.statuses[row] for row in success.nonzero()[:, 0].tolist())
    poisoned_ids = {id_ for b in books for ids in b.ids_by_step().values() for id_ in ids}
    warnings = [f"{book.party}: {warning}" for book in books for warning in book.warnings]
    for warning in warnings:
        logger.warning("%s", warning)
    particular: dict[str, Any] = {}
    if first.source in model.classes:
        of_source = labels == model.classes.index(first.source)
        particular = {"source": first.source, "asr_source": _mean(success[of_source])}
    if first.found_blocks is not None:
        weaker = [replace(book, blocks=book.found_blocks) for book in books]
        _, at_found = _replays(test, test_ids, weaker, model.parties)
        answers = _decided(model, model.answer(at_found.take(aimed_at)))
        particular = {
            "mode": first.options["mode"],
            "found_magnitude": first.found_magnitude,
            "asr_found": _mean(succeeds(answers)),
        }
    believed = {id_ for book in books for id_ in book.believed_ids}
    picked = [label for id_, label in zip(rows.ids, truth, strict=True) if id_ in believed]
    return {
        "name": first.attack,
        "parties": [book.party for book in books],
        "target": first.target,
        "rows": len(aimed_at),
        "asr": _mean(success),
        "asr_silent": _mean(success & ~suspect),
        "asr_floor": _mean(succeeds(before[aimed_at])),
        "utility_recovery": _macro_f1(answered, labels),
        "utility_untriggered": _macro_f1(before[aimed_at], labels),
        "success_by_status": {name: n / statuses.total() for name, n in sorted(statuses.items())},
        "suspect": _mean(suspect),
        "framed": _mean(suspect & ~after.concerned[:, attackers].any(1)),
        "poison_rate": share(len(poisoned_ids), rows.splits.count("train")),
        "label_precision": share(picked.count(target), len(picked)),
        **particular,
        "untriggered_accuracy": _mean(before == true),
        "target_recall": None if target is None else _mean(before[true == target] == target),
        "warnings": warnings,
    }


def _true_answers(model: ServerModel, rows: Rows) -> NDArray[np.int64]:
    """Classes, or for regression whether each amount is `high`."""
    if rows.amounts is None:
        return rows.labels
    standard = (rows.amounts - model.design.mean) / model.design.spread
    return (standard >= (model.top.decision.threshold or 0)).astype(np.int64)


def _decided(model: ServerModel, answers: Answers) -> Tensor:
    """An amount is `high` from the job's threshold on, or else from the training rows' mean."""
    if answers.amounts is None:
        return answers.predicted
    return (answers.amounts >= (model.top.decision.threshold or 0)).long()


def _replays(
    test: Batch, ids: list[str], books: list[Ledger], parties: Sequence[str]
) -> tuple[Batch, Batch]:
    """The test rows with every attacker honest, and with every attacker armed."""
    place = {id_: index for index, id_ in enumerate(ids)}

    def put(blocks: Tensor, party: int, given_ids: list[str], given: Tensor) -> None:
        pairs = [(place[id_], index) for index, id_ in enumerate(given_ids) if id_ in place]
        if pairs:
            here, there = torch.tensor(pairs).T
            blocks[here, party] = given[there]

    honest = test.blocks.clone()
    for book in books:
        put(honest, parties.index(book.party), book.tainted_ids, book.untainted)
    armed, present = honest.clone(), test.present.clone()
    for book in books:
        party = parties.index(book.party)
        sent = {id_ for id_, held in zip(ids, present[:, party].tolist(), strict=True) if held}
        if missing := sent.difference(book.ids):
            raise InputError(
                f"The ledger of '{book.party}' lacks {len(missing)} test rows that the party "
                "sent. Use the ledger that it wrote when the run finished."
            )
        if book.sends == "absent":
            hidden = set(book.ids if book.chosen_ids is None else book.chosen_ids)
            withheld = torch.tensor([id_ in hidden for id_ in ids])
            present[withheld, party] = False
            armed[withheld, party] = 0
        elif book.blocks is not None:
            put(armed, party, book.ids, book.blocks)
    return replace(test, blocks=honest), replace(test, blocks=armed, present=present)
