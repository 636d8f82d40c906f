"""The label holder's table, and the job's settings that depend on it."""

import logging
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from securesplit.core import limits
from securesplit.core.config.job import Job
from securesplit.core.config.sides import LabelsConfig
from securesplit.core.errors import InputError
from securesplit.core.scores.objective import Objective
from securesplit.core.tables.columns import Columns
from securesplit.core.tables.events.times import Seconds, read_times, rounded_down
from securesplit.core.tables.table import Table, listing, open_table
from securesplit.core.tasks.labels import LabelTable, find_classes
from securesplit.core.tasks.privacy import default_epsilon
from securesplit.core.tasks.targets import find_amounts, numbers, plain_task

logger = logging.getLogger(__name__)

_AFFIRMATIVE = {"1", "true", "t", "yes", "y", "positive"}


def read_labels(labels: LabelsConfig) -> LabelTable:
    table = open_table(labels, "labels.id")
    column = table.find(labels.column, "Set labels.column to the column to predict")
    for name in labels.features:
        if table.find(name, "Correct labels.features") == column:
            raise InputError(f"{name!r} is the label. Take it out of labels.features.")
    for name in labels.group:
        table.find(name, "Correct labels.group")
    if not (task := plain_task(table, column) if labels.task == "auto" else labels.task):
        raise InputError(
            f"{table.path}: the numbers in {column!r} could be classes or amounts. Set labels.task "
            "to classification or regression."
        )
    found = (find_amounts if task == "regression" else find_classes)(table, column, "labels.column")
    if unlabelled := np.count_nonzero(found.targets < 0):
        logger.warning("%s: %d rows have no label, and are left out.", table.path, unlabelled)
    return _weighted(found, labels.weight) if labels.weight else found


def _weighted(labels: LabelTable, name: str) -> LabelTable:
    table = labels.table
    weights = numbers(table, table.find(name, "Correct labels.weight"))
    if len(wrong := np.flatnonzero(~(weights >= 0) & (labels.targets >= 0))):
        raise InputError(
            f"{table.path}, {table.place(wrong[0])}: the weight in {name!r} is empty or negative. "
            "Give every labelled row a weight of 0 or more."
        )
    return replace(labels, weights=weights, targets=np.where(weights > 0, labels.targets, -1))


def row_times(config: LabelsConfig, table: Table, used: NDArray[np.bool_]) -> Seconds | None:
    """Each row's labels.time as a partner gets it. Rows that are not `used` need have none."""
    if not config.time:
        return None
    column = table.find(config.time, "Correct labels.time")
    times = read_times(table, column, config.time_zone).start
    times[used] = rounded_down(np.nan_to_num(times[used], nan=-1), config.time_unit)
    if len(wrong := np.flatnonzero(used & ~((times >= 0) & (times < 2**32)))):
        raise InputError(
            f"{table.path}, {table.place(wrong[0])}: the time in {column!r} is empty, or not of "
            "the years 1970 to 2105. Give every row the time of its decision."
        )
    return times


def cutoffs_by_id(
    config: LabelsConfig, table: Table, used: NDArray[np.bool_]
) -> dict[str, float] | None:
    """The same, for where one process holds every side's table."""
    times = row_times(config, table, used)
    return None if times is None else dict(zip(table.ids, times.tolist(), strict=True))


def settled(job: Job, labels: LabelTable) -> Job:
    """The job with all that was left to the labels decided, or an InputError."""
    assert job.labels
    classes, rule = len(labels.classes), job.decision.rule
    if classes > 2 and (rule not in (None, "auto") or job.labels.positive):
        key = "labels.positive" if job.labels.positive else f"decision.{rule}"
        raise InputError(f"{key} is for two classes, and there are {classes}. Remove it.")
    if not classes and (rule == "costs" or job.labels.positive):
        key = "labels.positive" if job.labels.positive else "decision.costs"
        raise InputError(f"{key} is for two classes, and the task is regression. Remove it.")
    if classes and isinstance(job.decision.threshold, float) and not 0 < job.decision.threshold < 1:
        raise InputError("decision.threshold is a probability. Give one between 0 and 1.")
    if job.scores and classes > limits.SCORES:
        raise InputError(
            f"A score model takes up to {limits.SCORES} classes, and there are {classes:,}. Set "
            "model.kind to network, or group them."
        )
    if unused := job.unused_keys:
        logger.warning(
            "A score model has no use for %s. For a network, set model.kind: network.",
            ", ".join(unused),
        )
    if job.privacy.label_epsilon == "auto":
        job = job.updated("privacy", label_epsilon=default_epsilon(classes))
    if classes != 2 and rule == "auto":
        job = job.updated("decision", threshold=None)
    if job.scores:
        job = job.updated("model", embedding=Objective(classes).outputs)
    return job.updated("labels", task="classification" if classes else "regression")


def positive_class(config: LabelsConfig, labels: LabelTable) -> int | None:
    """With two classes: the one that is named, or that says yes, or else the rarer."""
    if len(labels.classes) != 2:
        return None
    key = Columns(labels.table, labels.table.options.missing).category
    keys = [key(name) for name in labels.classes]
    if config.positive is not None:
        if key(config.positive) not in keys:
            raise InputError(
                f"labels.positive is {config.positive!r}, and the classes are "
                f"{listing(labels.classes)}. Name one of them."
            )
        return keys.index(key(config.positive))
    if len(
        saying := [place for place, one in enumerate(keys) if one in _AFFIRMATIVE]
    ) == 1 and keys != ["1", "2"]:
        return saying[0]
    return int(np.bincount(labels.targets[labels.targets >= 0], minlength=2).argmin())
