"""`run --baselines`: the same rows under other settings, to show what each of them costs."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from securesplit.core.config.job import Job
from securesplit.core.errors import Diverged, InputError
from securesplit.core.inputs.features import TableFeatures, read_features
from securesplit.core.inputs.tabular import TableEncoder, codes_in
from securesplit.core.progress import report_progress
from securesplit.core.storage.run_folder import RunFolder
from securesplit.lab.local.in_process import train_in_process
from securesplit.server.model import ServerModel
from securesplit.server.training.manifest import RunManifest
from securesplit.server.training.result import read_result
from securesplit.server.vertical.baseline import network_alone, score_alone
from securesplit.server.vertical.cohort import ChosenRows, Cohort
from securesplit.server.vertical.figures import Tested
from securesplit.server.vertical.labels import cutoffs_by_id, read_labels
from securesplit.server.vertical.score_trainer import own_scores

log = logging.getLogger(__name__)

_FIGURES = ("accuracy", "auc", "r2", "rmse", "mae", "threshold")
_NOISE = "label-protection"


def require_vertical(job: Job) -> None:
    if job.horizontal:
        raise InputError("--baselines compares vertical models. Leave it out in this mode.")


def baselines(job: Job, run: Path, tables: bool) -> dict[str, dict[str, Any]]:
    """Each is an honest run in a folder of its own, which a repeated call takes up again."""
    found = {"pooled": _pooled(job, run, tables)}
    variants, done = dict(_variants(job, tables)), {}
    for number, (name, variant) in enumerate(variants.items()):
        report_progress("Baselines", number, len(variants), name)
        if (key := variant.model_dump_json()) not in done:
            try:
                train_in_process(variant, folder := RunFolder(run).baselines / name, {})
            except (InputError, Diverged) as error:
                log.warning("There is no baseline '%s': %s", name, error)
                continue
            done[key] = {k: value for k, value in read_result(folder).items() if k in _FIGURES}
        found[name] = done[key]
    report_progress("Baselines", len(variants), len(variants))
    return found


def _variants(job: Job, tables: bool) -> Iterator[tuple[str, Job]]:
    """They keep `train.stratify` and the seed, and so have the same test rows."""
    job = job.model_copy(update={"attack": None, "matching": "plain"})
    noise = tuple(one for one in job.defenses if one.name == _NOISE)
    checks = tuple(one for one in job.defenses if one.name != _NOISE)
    open_labels = job.updated("privacy", label_epsilon=None)
    yield "unprotected", open_labels.model_copy(update={"defenses": ()})
    if noise or job.privacy.label_epsilon:
        yield "no_label_privacy", open_labels.model_copy(update={"defenses": checks})
    if checks:
        yield "no_defenses", job.model_copy(update={"defenses": noise})
    if tables:
        kind = "network" if job.scores else "scores"
        other = job.model_dump(
            mode="json",
            include={"format", "labels", "parties", "join", "matching", "privacy", "device"},
        )
        splitting = {
            key: value for key, value in job.train if key.startswith(("test", "strat", "seed"))
        }
        other |= {
            "model": {"kind": kind},
            "train": splitting,
            "defenses": ["quorum"] * bool(checks),
        }
        other["decision"] = job.decision.model_dump(exclude={"max_influence"})
        # A frame is in no dump.
        sources = {"labels": job.labels, "parties": job.parties}
        yield kind, Job.parse(other, "The baseline").model_copy(update=sources)


def _pooled(job: Job, run: Path, tables: bool) -> dict[str, Any]:
    """One model on every side's columns and the true labels, as if nothing were split."""
    model, manifest = ServerModel.load(run), RunManifest[ChosenRows].load(run)
    assert job.labels and manifest.cohort
    labels = read_labels(job.labels)
    cohort = Cohort(manifest.cohort, labels, None, manifest.seed, torch.device("cpu"))
    cutoffs = cutoffs_by_id(job.labels, labels.table, labels.targets >= 0)
    sides = [read_features(party, cutoffs=cutoffs) for party in job.parties.values()]
    parts: list[Any] = []
    columns = []
    codes: dict[int | range, int] = {}
    if job.labels.features:
        table = labels.table
        own = [one for name in job.labels.features for one in table.flattened(table.find(name, ""))]
        sides.append(TableFeatures(replace(table, columns=own)))
    for features in sides:
        row_of = {id_: row for row, id_ in enumerate(features.ids)}
        rows = np.array([row_of.get(id_, -1) for id_ in cohort.ids])
        if not len(fitted := rows[cohort.train][rows[cohort.train] >= 0]):
            continue
        if tables and isinstance(features, TableFeatures):
            preprocessing = features.fit(fitted, "scores")
            columns += preprocessing["table"]["columns"]
        else:
            preprocessing = features.fit(fitted)
            codes |= codes_in(preprocessing.get("table", {}), sum(one.shape[1] for one in parts))
        inputs = features.encode(preprocessing)[rows]
        inputs[rows < 0] = np.nan if tables else 0
        parts.append(inputs)
    cohort.own_inputs = np.hstack(parts)
    if tables:
        pooled = TableEncoder.from_state(preprocessing["table"] | {"columns": columns})
        cohort.own = own_scores(cohort, pooled, manifest.seed)[1]
        outputs = score_alone(model, cohort)
    else:
        cohort.own = torch.from_numpy(cohort.own_inputs)
        outputs = network_alone(model, cohort, job.train.epochs or job.train.max_epochs, codes)
    return Tested.by(outputs, model, cohort).figures(cohort)
