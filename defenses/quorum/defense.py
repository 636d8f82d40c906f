"""Quorum: screens blocks in training, guards predictions and names a party that cheats."""

import math
from collections.abc import Collection
from typing import Any, Literal

import torch
from pydantic import Field
from torch import Tensor

from securesplit.core.config.job import ModelKind
from securesplit.core.errors import InputError
from securesplit.core.models import TopModel
from securesplit.core.models.networks import only_kept
from securesplit.core.models.threads import one_thread
from securesplit.core.options import Options
from securesplit.core.seeds import generator
from securesplit.core.storage import State
from securesplit.defenses.base import Batch, Defense, Setup, Status, Verdict
from securesplit.defenses.quorum import answers, calibration, masking
from securesplit.defenses.quorum.blame import Charge, Findings
from securesplit.defenses.quorum.drift import NOTABLE_SHIFT, Baseline
from securesplit.defenses.quorum.gate import Gate, failures
from securesplit.defenses.quorum.history import CONTRADICTING_LEAP
from securesplit.defenses.quorum.scores.defense import ScoreQuorum
from securesplit.defenses.quorum.screen import Screen

FORMAT = 1
# Wider blocks are checked through a secret projection, since a fit costs the width cubed.
CHECKED_WIDTH = 128
_FEW_VALUES = 2**17
_STATUSES: tuple[Status, ...] = ("corroborated", "dependent", "unchecked", "partial", "suspect")
_LEAPT = "lay far from their rows' earlier blocks"
_SHIFTED = "Most of its blocks moved at once, by far more than training had been moving them."
_HARMFUL = "After training, the model fitted its own training rows better without its blocks."
_REPLACED = (
    "After training, most of its blocks were unlike the same rows' last ones and made the answers "
    "worse. No thresholds could be set from them, so all of its blocks fail the checks."
)


class QuorumOptions(Options):
    false_alarms: float = Field(0.02, gt=0, le=0.2)
    on_blame: Literal["warn", "exclude"] = "warn"
    strict: bool = False


class Quorum(Defense):
    options_type = QuorumOptions
    options: QuorumOptions

    @classmethod
    def for_kind(cls, kind: ModelKind) -> type[Defense]:
        return ScoreQuorum if kind == "scores" else cls

    def __init__(self, options: QuorumOptions, setup: Setup) -> None:
        super().__init__(options, setup)
        if options.strict and len(setup.parties) < answers.MIN_STRICT_PARTIES:
            raise InputError(
                f"Quorum's strict answers need 3 parties or more, and the job has "
                f"{len(setup.parties)}. Remove 'strict'."
            )
        self._projection: Tensor | None = None
        if setup.width > CHECKED_WIDTH:
            draws = generator(setup.seed, "projection").normal(size=(setup.width, CHECKED_WIDTH))
            self._projection = torch.from_numpy(draws / math.sqrt(setup.width)).float()
            self._projection = self._projection.to(setup.device)
        self._screen = self._new_screen()
        self._best_screen: State | None = None
        self._even = masking.EvenMasking(setup)
        self._findings = Findings(setup)
        self._unweighed = 0
        self._gate: Gate | None = None
        self._baseline: Baseline | None = None

    @torch.no_grad()
    def inspect(self, batch: Batch) -> Verdict:
        assert batch.labels is not None
        random = generator(self.setup.seed, "masks", batch.step)
        present = batch.present
        blamed = self._flags(self._findings.blamed)
        with one_thread(batch.blocks.numel() <= _FEW_VALUES):
            screened = self._screen.check(batch, self._by_party(batch), blamed)
        if screened is None:
            hide = masking.dropout(present, random)
            return Verdict(keep=present, hide=hide, skipped="too few rows for a reference")
        keep = present & ~screened.failed.T
        hide = self._even.hide(present, keep, batch.labels, random)
        hide |= masking.dropout(keep & ~hide, random)
        events = self._weigh_history(screened.contradictions)
        events += self._findings.note_drift(screened.shifted, batch.epoch, _SHIFTED)
        return Verdict(
            keep=keep,
            scores=screened.scores.T.nan_to_num(0),
            hide=hide,
            events=events,
            exclude=self._to_exclude(events),
        )

    def settle(self) -> None:
        self._screen.settle()

    def penalty(self, batch: Batch, top: TopModel, logits: Tensor) -> Tensor | None:
        return self.disagreement(batch, top, logits) if self.options.strict else None

    def disagreement(self, batch: Batch, top: TopModel, logits: Tensor) -> Tensor:
        random = generator(self.setup.seed, "agreement", batch.step)
        view = batch.present & ~masking.hide_some(batch.present, 2, random)
        return answers.disagreement(batch, top(batch.blocks, view, batch.own), logits)

    def vet(self, validation: Batch, top: TopModel) -> Verdict:
        return Verdict(keep=answers.without_spoilers(validation, top))

    def keep_best(self) -> None:
        self._best_screen = self._screen.state()

    @torch.no_grad()
    def calibrate(self, trained: Batch, held_out: Batch, top: TopModel) -> Verdict:
        self.settle()
        leaps = self._last_leaps(trained)
        # Fresh blocks can be held only against a history that the same weights made.
        if self._best_screen is not None:
            self._screen.load_state(self._best_screen)
        blocks, fresh = self._by_party(trained), (self._by_party(held_out), held_out.present.T)
        found = calibration.hold_against_history(self._screen, trained, blocks, top)
        events = [event for one in found.charges for event in self._findings.weigh(*one)]
        events += self._findings.note_drift(found.replaced, None, _REPLACED)
        if self.setup.format > 1:
            events += self._findings.note_drift(found.harmful, None, _HARMFUL)
        if trained.truth is not None:
            events += self._findings.weigh_in_truth(leaps + found.charges, trained.truth)
        gate = calibration.fit_gate(trained, blocks, found.sound, self.setup)
        gate = gate.calibrated((blocks, found.sound), fresh, self.options.false_alarms)
        if self.setup.format > 1:
            distrusted = found.replaced | self._flags(self._findings.blamed)
            vouched = found.vouched & ~distrusted[:, None]
            gate = gate.with_precedents((blocks, found.sound), fresh, vouched)
            rate = self.options.false_alarms / len(blocks)
            for party, rejected in enumerate(found.withdrawn):
                if self.setup.parties[party] in self._findings.named():
                    honest = blocks[party, found.vouched[party]]
                    gate = gate.shut_against(party, rejected, honest, rate)
        for party, stamp in found.stamps.items():
            if self.setup.parties[party] in self._findings.blamed:
                gate = gate.wary_of(party, stamp)
        self._gate = gate.closed_to(found.replaced)
        self._baseline = Baseline.fit(gate.gaussians.whitened(fresh[0]), fresh[1])
        self._screen, self._best_screen = self._new_screen(), None
        exclude, refit = self._to_exclude(events), self._top_is_stale()
        return Verdict(keep=trained.present, events=events, exclude=exclude, refit=refit)

    @torch.no_grad()
    def guard(self, batch: Batch, top: TopModel) -> Verdict:
        if self._gate is None:
            return Verdict(keep=batch.present, skipped="not calibrated")
        present = batch.present & ~self._excluded()
        excess = self._gate.excess(self._by_party(batch), present.T)
        failed = failures(excess).T
        if self.options.strict:
            # The masks do not depend on the checks, or a liar could remove an honest party.
            pairs = answers.without_pairs(batch, present, top)
            logits, each = answers.strict_logits(pairs), pairs.diagonal(dim1=1, dim2=2).mT
        else:
            logits, each = answers.without_each(batch, present & ~failed, top)
        decisive = top.decision.differ(each, logits[:, None])
        if len(self.setup.parties) == 1 and not batch.own.shape[1]:
            decisive = present

        unassessed = present & ~self._gate.assessed().T
        reasons = torch.stack([torch.zeros_like(present), decisive, unassessed, ~present, failed])
        order = torch.arange(len(_STATUSES), device=present.device)
        codes = (reasons.any(2) * order[:, None]).amax(0)
        concerned = reasons[codes, torch.arange(len(batch), device=present.device)]
        return Verdict(
            keep=batch.present & ~failed,
            scores=excess[0].fmax(excess[1]).T.nan_to_num(0),
            logits=logits,
            statuses=[_STATUSES[code] for code in codes.tolist()],
            concerned=concerned,
        )

    def excess(self, batch: Batch) -> Tensor:
        """Rows x parties, differentiable in the blocks: at most 0 where a block passes every
        prediction-time check. A row is `suspect` exactly if one of its values is above 0."""
        assert self._gate is not None, "calibrate comes first"
        present = batch.present & ~self._excluded()
        return self._gate.excess(self._by_party(batch), present.T).nan_to_num(-1).amax(0).T

    @torch.no_grad()
    def evaluate(self, test: Batch, top: TopModel) -> dict[str, Any]:
        if self._gate is None or self._baseline is None:
            return {}
        blocks, present = self._by_party(test), test.present & ~self._excluded()
        failed = failures(self._gate.excess(blocks, present.T))
        points = self._gate.gaussians.whitened(blocks)
        limits = (self.options.false_alarms, NOTABLE_SHIFT if self.setup.format > 1 else 0)
        evidence = self._baseline.evidence(points, present.T, failed, *limits)
        drifting = {
            party: {"party": party, "since": None, "evidence": sentence}
            for party, sentence in zip(self.setup.parties, evidence, strict=True)
            if sentence and party not in self._findings.blamed
        }
        fields: dict[str, Any] = {"drifting": list((drifting | self._findings.drifting).values())}
        if self.options.strict and test.labels is not None:
            pairs = answers.without_pairs(test, present, top)
            right = answers.certified(pairs, present) & (pairs[:, 0, 0].argmax(1) == test.labels)
            fields["certified_accuracy"] = float(right.float().mean())
        return fields

    def findings(self) -> dict[str, Any]:
        return self._findings.state()

    def state(self) -> State:
        state: State = {"format": FORMAT, "findings": self._findings.state()}
        if self._gate and self._baseline:
            if self._findings.untold:
                state["untold"] = self._findings.untold
            return state | {"gate": self._gate.state(), "baseline": dict(vars(self._baseline))}
        return state | {
            "screen": self._screen.state(),
            "best_screen": self._best_screen,
            "even": self._even.state(),
            "unweighed": self._unweighed,
        }

    def load_state(self, state: State) -> None:
        if state.get("format") != FORMAT:
            raise InputError(
                f"Quorum's saved state has format {state.get('format')}, and this version reads "
                f"{FORMAT}. Use the version of SecureSplit that wrote it."
            )
        state = _on_device(state, self.setup.device)
        self._findings.load_state(state["findings"])
        self._findings.untold = list(state.get("untold", []))
        self._gate = Gate.from_state(state["gate"]) if "gate" in state else None
        self._baseline = Baseline(**state["baseline"]) if "baseline" in state else None
        if self._gate is None:
            self._screen.load_state(state["screen"])
            self._best_screen = state["best_screen"]
            self._even.load_state(state["even"])
            self._unweighed = state["unweighed"]

    def _new_screen(self) -> Screen:
        return Screen(self.setup, min(self.setup.width, CHECKED_WIDTH))

    def _by_party(self, batch: Batch) -> Tensor:
        blocks = only_kept(batch.blocks, batch.present).transpose(0, 1).contiguous()
        return blocks if self._projection is None else blocks @ self._projection

    def _top_is_stale(self) -> bool:
        """A named party has been masked, or has moved its blocks faster than the top can follow.
        Strict answers need no one party, and a refit would undo the agreement of their views."""
        return bool(self._findings.named()) and self.setup.format > 1 and not self.options.strict

    def _to_exclude(self, events: list[dict[str, Any]]) -> tuple[str, ...]:
        blamed = tuple(event["party"] for event in events if event["event"] == "blamed")
        return tuple(party for party in blamed if party in self._put_out())

    def _put_out(self) -> tuple[str, ...]:
        out = self._findings.blamed if self.options.on_blame == "exclude" else {}
        return tuple(party for party in out if party not in self._findings.untold)

    def _excluded(self) -> Tensor:
        return self._flags(self._put_out())

    def _flags(self, parties: Collection[str]) -> Tensor:
        flags = [party in parties for party in self.setup.parties]
        return torch.tensor(flags, device=self.setup.device)

    def _weigh_history(self, contradictions: int) -> list[dict[str, Any]]:
        """Reading the whole history is slow, so it waits until enough has changed."""
        self._unweighed += contradictions
        if self._unweighed < max(4, self.setup.train_rows // 1000):
            return []
        self._unweighed = 0
        self.settle()
        standing = self._screen.history.contradictions()
        return self._findings.weigh(*standing, _LEAPT)

    def _last_leaps(self, trained: Batch) -> list[Charge]:
        """The contradictions that stood at the last step, among these rows."""
        if trained.rows is None or trained.labels is None:
            return []
        _, seen, since = self._screen.history.recall(trained.rows)
        leapt = self._screen.history.leaps(trained.rows) > CONTRADICTING_LEAP
        return [(leapt, trained.labels.where(seen.any(0), -1), since, _LEAPT)]


def _on_device(state: Any, device: torch.device) -> Any:
    if isinstance(state, dict):
        return {key: _on_device(value, device) for key, value in state.items()}
    return state.to(device) if isinstance(state, Tensor) else state
