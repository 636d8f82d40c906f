"""Filling the page with a run's facts."""

import contextlib
import functools
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from securesplit.core.errors import InputError
from securesplit.core.files import write_atomically
from securesplit.core.storage.run_folder import RunFolder
from securesplit.core.text import amount, percent
from securesplit.server.records.rejections import PICTURE_SIDE
from securesplit.server.report import charts, wording
from securesplit.server.report.answers import read_marked
from securesplit.server.report.causes import cause_of, costs_of, price_unknown
from securesplit.server.report.facts import (
    Facts,
    completed,
    id_rules,
    main_metric,
    party_names,
    read_facts,
    rejected_shares,
)
from securesplit.server.report.headline import Headline, headline_of, judge_model
from securesplit.server.report.quality import MOST_CLASSES, quality_of
from securesplit.server.report.templates import page_environment

log = logging.getLogger(__name__)

_MOST_LINES = 6


def write_report(run: Path) -> Headline:
    facts = read_facts(run)
    try:
        marked = None
        if facts["finished"]:
            marked = read_marked(run, facts["classes"], facts.get("positive"), id_rules(facts))
        facts = completed(facts, marked)
        verdict = headline_of(facts)
        page = _template().render(
            run=facts,
            verdict=verdict,
            quality=quality_of(facts, marked),
            parties=party_names(facts),
            metric=main_metric(facts),
            rejected=rejected_shares(facts),
            **_causes(facts),
            **_learning(facts),
            **_flags(facts),
        )
    except (LookupError, TypeError, ValueError, jinja2.UndefinedError) as error:
        raise InputError(f"The records in {run} are damaged ({error!r}). Restore them.") from error
    write_atomically(RunFolder(run).report, page.encode())
    return verdict


@contextlib.contextmanager
def best_effort() -> Iterator[None]:
    """For writing the report beside other work, which it must not end. It shows the findings of
    users' own defenses, so anything may go wrong."""
    try:
        yield
    except Exception as error:
        log.warning("The report is not up to date: %s", error)


@functools.cache
def _template() -> jinja2.Template:
    environment = page_environment()
    environment.filters |= {"percent": percent, "amount": amount}
    environment.filters["title_of"] = wording.TITLES.get
    environment.globals |= {"words": wording, "side": PICTURE_SIDE}
    environment.globals["most_classes"] = MOST_CLASSES
    return environment.get_template("page.html")


def compile_templates() -> None:
    """For a fork server, so that the processes of a run need not each do it."""
    environment = _template().environment
    for name in environment.list_templates(["html", "css"]):
        environment.get_template(name)


def _causes(facts: Facts) -> dict[str, Any]:
    if not facts["finished"]:
        return {}
    telling = "baselines" in facts or judge_model(facts).weak
    cause = cause_of(facts) if telling else None
    return {"cause": cause, "costs": costs_of(facts), "price_unknown": price_unknown(facts)}


def _learning(facts: Facts) -> dict[str, Any]:
    def curve(key: str) -> charts.Points:
        epochs = enumerate(facts["history"], 1)
        return [(epoch, entry[key]) for epoch, entry in epochs if entry[key] is not None]

    losses = {"training": curve("train_loss"), "validation": curve("validation_loss")}
    return {
        "losses": charts.by_epoch(losses, percent=False),
        "accuracies": charts.by_epoch({"validation": curve("validation_accuracy")}, percent=True),
    }


def _flags(facts: Facts) -> dict[str, Any]:
    """The parties with the most rejected blocks by epoch, and all parties by class."""
    shares, parties = rejected_shares(facts), party_names(facts)
    if not any(shares.values()):
        return {"flags": None, "flags_by_class": None}
    worst = sorted(shares, key=lambda party: -shares[party])[:_MOST_LINES]
    epochs = list(enumerate(facts["chronicle"]["by_epoch"], 1))
    series = {
        party: [(epoch, out[index] / sent[index]) for epoch, (sent, out) in epochs if sent[index]]
        for index, party in enumerate(parties)
        if party in worst
    }
    received, rejected = np.array(facts["chronicle"]["by_class"])
    rates = rejected / np.maximum(received, 1)
    order = np.argsort(-rates.max(1), stable=True)[: rates.any(1).sum()]
    classes = np.sort(order[:MOST_CLASSES])
    names = facts["classes"] or [f"part {n + 1} of {len(rates)}" for n in range(len(rates))]
    by_class = {names[index]: rates[index].tolist() for index in classes}
    return {
        "flags": charts.by_epoch(series, percent=True, from_zero=True),
        "flags_by_class": by_class if received.any() else None,
    }
