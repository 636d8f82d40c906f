"""Predictions from a local run's folder, which holds every party's model."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import NoReturn

import numpy as np

from securesplit.client.consent import Consent
from securesplit.client.hook import Hook
from securesplit.client.horizontal.inference import (
    WholeModel,
    holds_whole_model,
    predict_files,
    predict_own,
)
from securesplit.client.settings import PartySettings
from securesplit.client.vertical.checking import checked_party
from securesplit.client.vertical.model import FinishedParty
from securesplit.client.vertical.party import VerticalParty
from securesplit.core import limits
from securesplit.core.config.formats import PIXELS_SUFFIX
from securesplit.core.config.job import LABEL_HOLDER, Job
from securesplit.core.config.model_names import Given
from securesplit.core.config.sides import LabelsConfig
from securesplit.core.config.table import TableConfig
from securesplit.core.errors import InputError, RunError
from securesplit.core.files import write_atomically
from securesplit.core.options import suggest
from securesplit.core.predictions import Prediction, respelt
from securesplit.core.reloading import warn_of
from securesplit.core.storage.run_folder import RunFolder
from securesplit.core.tables.table import alike_names, open_table
from securesplit.core.tasks.warnings import GUESSING, NEVER, weak_model
from securesplit.lab.local.folders import party_folder
from securesplit.lab.local.in_process import connect
from securesplit.server.model import ServerModel
from securesplit.server.monitoring.feeds import FeedMonitor
from securesplit.server.parties.admission import AdmissionQueue, welcome_to
from securesplit.server.parties.id_index import find_ids
from securesplit.server.parties.pool import PartyPool
from securesplit.server.parties.reasons import fetch_columns
from securesplit.server.serving.answerer import Answerer
from securesplit.server.serving.own_columns import OwnColumns
from securesplit.server.serving.rows import Rows, cuts
from securesplit.server.stopping import StopRequest
from securesplit.server.training.result import Result
from securesplit.server.vertical.labels import cutoffs_by_id

log = logging.getLogger(__name__)


def predict_locally(
    run: Path, files: Mapping[str, Path | TableConfig], models: Mapping[str, Given] = {}
) -> tuple[tuple[str, ...], list[Prediction]]:
    """The classes, and a prediction for every id in any of the files, as a server would give it.
    `models` are the sides' own, as far as the user has named them."""
    if holds_whole_model(run):
        return predict_own(run, files)
    if clients := {
        one.name: one for one in RunFolder(run).parties.glob("*") if holds_whole_model(one)
    }:
        return predict_files(clients, files)
    model = ServerModel.load(run, top=models.get(LABEL_HOLDER), setting=_setting(LABEL_HOLDER))
    for name in models.keys() - {LABEL_HOLDER, *model.parties}:
        raise InputError(f"There is no party '{name}'. {suggest(name, model.parties)}")
    serving = model.job.serving.model_copy(update={"blind": False})
    job = model.job.model_copy(update={"matching": "plain", "serving": serving})
    assert job.labels
    parties = [name for name in model.parties if name not in model.absent]
    needed = parties + ([LABEL_HOLDER] if job.labels.features else [])
    _check_names(files, needed, (*model.absent, *[LABEL_HOLDER] * bool(job.labels.time)))
    cutoffs = _cutoffs(job.labels, files[LABEL_HOLDER]) if LABEL_HOLDER in files else None
    own = OwnColumns(model.design.own, job.labels)
    tables: list[TableConfig] = []
    if LABEL_HOLDER in files:
        tables.append(job.labels.at(files[LABEL_HOLDER]))
    if job.labels.features:
        own.load(files[LABEL_HOLDER])
        warn_of(files[LABEL_HOLDER], own.problems)
    monitor = FeedMonitor.of(model, run) if job.serving.monitor else None
    admission = AdmissionQueue(welcome_to(job, model.run_id, serving=True), model.parties)
    seconds = job.recovery.serve_seconds
    pool = PartyPool(model.parties, job.model.embedding, seconds, _fail, StopRequest())
    ids: dict[str, None] = {}
    for name in parties:
        party = _serving_party(
            run, name, files[name], job.parties[name].reasons, cutoffs, models.get(name)
        )
        pool.add(connect(party, admission))
        ids |= dict.fromkeys(party.ids)
        tables.append(party.settings.own)
    wanted = list(ids | dict.fromkeys(cutoffs or own.ids))
    _fill(rows := Rows.empty(model, wanted, *own.inputs(wanted, {})), pool, job.scores)
    answerer = Answerer(model, monitor)
    batch = answerer.batch(rows)
    for drift in model.assess(batch).get("drifting", []):
        log.warning("The data of %s has drifted since training.", drift["party"])
    answers = answerer.answer(rows, batch, answerer.broken(rows, batch))
    return model.classes, _as_spelt(answers, tables) if job.id_rules else answers


def _as_spelt(answers: list[Prediction], tables: list[TableConfig]) -> list[Prediction]:
    """With each id as the first table that holds it spells it."""
    spelt: dict[str, str] = {}
    for config in tables:
        unseen = any(row.id not in spelt for row in answers)
        if unseen and not (config.path and config.path.suffix == PIXELS_SUFFIX):
            table = open_table(config, repeats=True)
            spelt = dict(zip(table.ids, table.spelt_ids(), strict=True)) | spelt
    return respelt(answers, (spelt.get(row.id, row.id) for row in answers))


def _cutoffs(labels: LabelsConfig, rows: Path | TableConfig) -> dict[str, float] | None:
    """The label holder's own columns may come without times."""
    if not labels.time:
        return None
    table = open_table(labels.at(rows), "labels.id")
    if labels.features and not alike_names(table.columns, labels.time):
        return None
    return cutoffs_by_id(labels, table, np.ones(len(table.ids), np.bool_))


def _setting(side: str) -> str:
    return f"--model {side}=MODULE:FUNCTION, or `models` in Python"


def _fail(party: str, what: str) -> NoReturn:
    raise RunError(f"The model of {party} {what}.")


def _fill(rows: Rows, pool: PartyPool, scores: bool) -> None:
    indexes = find_ids(pool, pool.parties, rows.ids.tolist(), None)
    found = {party: index.positions for party, index in indexes.items()}
    positions = np.stack([found.get(party, np.full(len(rows), -1)) for party in pool.parties], 1)
    positions[~rows.known], rows.unheard[:] = -1, False
    for piece in cuts(len(rows), limits.IDS_A_MESSAGE):
        blocks, present = pool.embed(positions[piece])
        rows.blocks[piece], rows.present[piece] = blocks.numpy(), present.numpy()
        if scores:
            rows.names[piece] = fetch_columns(pool, present)


def gather_predictions(job: Job, run: Path) -> None:
    """Put the clients' answers for their test rows into one file, as a vertical run has it."""
    paths = [RunFolder(party_folder(run, name)).predictions for name in job.party_names]
    files = [path.read_bytes() for path in paths if path.exists()]
    rest = [text.partition(b"\r\n")[2] for text in files[1:]]
    write_atomically(RunFolder(run).predictions, files[:1] + rest)


def gather_warnings(job: Job, run: Path, result: Result) -> list[str]:
    """The server's warnings, with the clients' exact counts in place of what it could infer."""
    present = [name for name in job.party_names if name not in result.absent]
    models = [WholeModel.load(party_folder(run, name)) for name in present]
    if not (counts := [model.tested for model in models if model.tested]):
        return result.warnings
    held, predicted = np.sum([(one.held, one.predicted) for one in counts], axis=0).tolist()
    exact = weak_model(result.classes, held, predicted, sum(one.correct for one in counts))
    return exact + [one for one in result.warnings if not one.startswith((GUESSING, NEVER))]


def _check_names(files: Mapping[str, object], needed: list[str], allowed: tuple[str, ...]) -> None:
    problems = [f"Add --data {name}=FILE." for name in needed if name not in files]
    problems += [f"Leave out '{name}'." for name in files if name not in (*needed, *allowed)]
    if problems:
        raise InputError(f"The model takes files for {', '.join(needed)}. {' '.join(problems)}")


def _serving_party(
    run: Path,
    name: str,
    data: Path | TableConfig,
    reasons: bool,
    cutoffs: Mapping[str, float] | None = None,
    model: Given = None,
) -> VerticalParty:
    folder = party_folder(run, name)
    settings = PartySettings(
        name=name,
        own=FinishedParty.load(folder).source.at(data, reasons=reasons),
        folder=folder,
        id_setting="its header, as in training,",
        serving=True,
        device="cpu",
        consent=Consent(allow_plain_ids=True),
        record=False,
        given_model=model,
        model_setting=_setting(name),
    )
    checked = checked_party(settings, Hook(), cutoffs=cutoffs)
    if cutoffs is None and (stale := checked.party.staleness()):
        log.warning("%s", stale)
    warn_of(data, checked.problems)
    return checked.party
