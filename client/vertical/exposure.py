"""A party's audit of itself: of a finished run, or an estimate for a job before it begins."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from securesplit.client.folder import Finished
from securesplit.client.hook import Hook
from securesplit.client.privacy.attackers import recoverable, standardised
from securesplit.client.privacy.cap import Measures, cap_of, caps_for, targets_of
from securesplit.client.privacy.page import summary, write_findings
from securesplit.client.privacy.truth import Truth
from securesplit.client.settings import PartySettings
from securesplit.client.vertical.cutoffs import as_trained
from securesplit.client.vertical.kinds import build_model
from securesplit.client.vertical.model import FinishedParty, PartyDesign, new_design
from securesplit.core.config.model_names import Given, named_builder, stored_builder
from securesplit.core.config.table import TableConfig
from securesplit.core.errors import InputError, SecureSplitError
from securesplit.core.inputs.features import EventFeatures, TableFeatures, read_features
from securesplit.core.inputs.tabular import TableEncoder
from securesplit.core.seeds import fresh_seed, generator
from securesplit.core.storage.run_folder import RunFolder
from securesplit.proto.messages import Welcome

log = logging.getLogger(__name__)

# Unasked, no more than this is audited: about a quarter of a minute's work.
ROUTINE_COLUMNS = 200


class NoColumns(InputError):
    """The party holds images."""


def audit(
    folder: Path,
    data: Path | TableConfig,
    reasons: bool = False,
    most_columns: int | None = None,
    given: Given = None,
) -> dict[str, Any]:
    """Work out again what the model in `folder` sends for the rows in `data`, and attack that.
    `reasons` adds a score's reasons, which count in any case if training named some. `given` is
    the party's own model, if the user has named it."""
    if Finished.load(folder).mode != "vertical":
        raise InputError(f"{folder} is not of the vertical mode, which alone has this audit.")
    stored = FinishedParty.load(folder)
    if "table" not in stored.preprocessing:
        raise NoColumns(f"The model in {folder} is of no table, so it has no columns to audit.")
    _require_few(stored, most_columns)
    config = stored.source.at(data) if isinstance(data, Path) else data
    features = _table(config, "its header, as in training,")
    if isinstance(features, EventFeatures):
        features = as_trained(features, folder)
    builder = stored_builder(stored.model, given, "--model") if stored.model else None
    model = build_model(stored, features, Hook(), folder, builder=builder)
    model.load_state(dict(stored))
    model.explained = reasons or stored.explained
    fitted = stored.preprocessing["table"]
    truth = Truth.of(features.table, fitted, stored.seed, model.audited_rows())
    _require_measurable(stored, truth, data)
    seen, sent = model.all_sent(truth.rows)
    figures = recoverable(seen, truth)
    return _findings(stored, truth, model.measures, figures) | {"estimate": False, "sent": sent}


def estimate(settings: PartySettings, welcome: Welcome, most_columns: int | None) -> dict[str, Any]:
    """There are no labels yet, and they may hang on any one column. So `columns` has the worst
    case, which only a cap lowers, and `typical` the figures of a stand-in for the model."""
    features = _table(settings.own, settings.id_setting)
    seed = fresh_seed() if settings.seed is None else settings.seed
    rows, caps = np.arange(len(features.ids)), caps_for(features, settings.own.max_exposure)
    builder = named_builder(settings.model) if settings.model else None
    design = new_design(settings.name, welcome, features, rows, seed, caps, builder)
    _require_few(design, most_columns)
    truth = Truth.of(features.table, design.preprocessing["table"], seed)
    _require_measurable(design, truth, settings.own)
    targets_of(caps, truth)
    if design.kind == "scores":
        wanted = [column.wanted[:, 0] for column in truth.columns.values()]
        columns = standardised(np.column_stack(wanted or [np.zeros(len(truth.rows))]))
        signs = generator(seed, "signs").choice([-1, 1], (columns.shape[1], design.embedding))
        signs[:, 0] = 1
        seen, sent = columns @ signs, "a score that weighs all columns alike"
    else:
        model = build_model(design, features, Hook(), settings.folder, builder=builder)
        seen = model.sender.evaluate(truth.rows)
        sent = "the first blocks of the job's network, before it has learnt anything"
    worst = {name: cap_of(caps, name) for name in truth.columns}
    typical = {name: min(one, worst[name]) for name, one in recoverable(seen, truth).items()}
    own = {"estimate": True, "sent": sent, "typical": _rounded(typical)}
    return _findings(design, truth, design.measures, worst) | own


def audit_after_training(settings: PartySettings, asked: Path | None = None) -> None:
    """After the run, so that nobody waits for it. `asked` is a file that the user has named."""
    folder, own = settings.folder, settings.own
    if not (out := asked or RunFolder(folder).exposure).exists() or asked:
        most = None if asked else ROUTINE_COLUMNS
        for line in in_passing(lambda: audit(folder, own, own.reasons, most, settings.model), out):
            log.info("%s", line)


def reported(findings: dict[str, Any], out: Path | None) -> list[str]:
    wrote = [f"Wrote {out} and {write_findings(out, findings)}."] if out else []
    return summary(findings) + wrote


def in_passing(measure: Callable[[], dict[str, Any]], out: Path | None) -> list[str]:
    """What to say of an audit that is not the command's purpose, and so may not fail it."""
    try:
        return reported(measure(), out)
    except NoColumns:
        return []
    except Exception as error:
        why = str(error) if isinstance(error, SecureSplitError) else repr(error)
        log.warning("Exposure was not measured. %s", why)
        return []


def _table(data: TableConfig, id_setting: str) -> TableFeatures:
    features = read_features(data, id_setting)
    if not isinstance(features, TableFeatures):
        raise NoColumns(f"{data} holds images, which have no columns to audit.")
    return features


def _require_few(design: PartyDesign, most: int | None) -> None:
    if most and len(design.preprocessing["table"]["columns"]) > most:
        raise InputError(
            f"With over {most} columns the audit is slow, so it runs only if you ask: give the "
            "client --exposure FILE, or use `securesplit exposure` after training."
        )


def _require_measurable(design: PartyDesign, truth: Truth, data: object) -> None:
    """With nothing but text, the finding is that there is no figure."""
    if not (truth.columns or _texts(design)):
        raise InputError(f"{data} has too few differing rows to audit. Give a larger file.")


def _texts(design: PartyDesign) -> list[str]:
    """The text columns that the model learns from. Any cap takes them out of a network, and their
    own out of a score."""
    names = TableEncoder.from_state(design.preprocessing["table"]).texts
    if design.measures:
        return [name for name in names if name not in design.measures.left_out]
    return [name for name in names if cap_of(design.caps, name) == 1]


def _findings(
    design: PartyDesign, truth: Truth, measures: Measures | None, figures: dict[str, float]
) -> dict[str, Any]:
    return {
        "party": design.party,
        "run_id": design.run_id,
        "kind": design.kind,
        "columns": _rounded(figures),
        "categories": [name for name, column in truth.columns.items() if column.is_category],
        "unmeasured": truth.unmeasured + design.preprocessing["table"]["left_out"],
        "texts": _texts(design),
        "caps": {name: cap for name in figures if (cap := cap_of(design.caps, name)) < 1},
        "measures": measures.described() if measures else [],
        "known_rows": truth.known,
        "tested_rows": len(truth.rows) - truth.known,
    }


def _rounded(figures: dict[str, float]) -> dict[str, float]:
    """The most exposed first."""
    return {name: round(figures[name], 3) for name in sorted(figures, key=lambda n: -figures[n])}
