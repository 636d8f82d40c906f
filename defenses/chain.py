"""The interceptor chain: every batch passes each defense in turn before the top model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from securesplit.core.config.job import Job, ModelKind, PluginConfig
from securesplit.core.errors import InputError
from securesplit.core.models import TopModel
from securesplit.core.models.additive import AdditiveTop
from securesplit.core.options import Options
from securesplit.core.seeds import derive_seed
from securesplit.core.storage import State
from securesplit.defenses import DEFENSES, Batch, Defense, Round, Setup, Verdict

# From least to most in need of attention; a row gets the highest that any link gives it.
_STATUSES = ("unchecked", "corroborated", "dependent", "partial", "suspect")
_PARTIAL, _SUSPECT = _STATUSES.index("partial"), _STATUSES.index("suspect")


@dataclass
class Inspection:
    """What the chain made of a training batch."""

    batch: Batch
    """As the last link left it: `present` marks the blocks that were kept."""
    visible: Tensor
    rejected: dict[str, Tensor] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    excluded: dict[str, str] = field(default_factory=dict)
    """Each party to put out, with the defense that says so."""
    events: list[dict[str, Any]] = field(default_factory=list)
    refit: bool = False

    def note_findings(self, defense: str, verdict: Verdict) -> None:
        self.refit |= verdict.refit
        self.excluded |= dict.fromkeys(verdict.exclude, defense)
        self.events += [{**event, "defense": defense} for event in verdict.events]


@dataclass(frozen=True)
class Answers:
    probabilities: Tensor
    statuses: list[str]
    concerned: Tensor
    """Rows x parties: whom each status is about."""
    predicted: Tensor
    amounts: Tensor | None
    """For regression, in units of the training amounts' spread."""
    contributions: Tensor | None
    """Of a score model: rows x sides x outputs."""
    suspects: Tensor
    """Rows x parties: the blocks that make a row `suspect`."""

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        def join(column: Sequence[Any]) -> Any:
            if isinstance(column[0], list):
                return [one for part in column for one in part]
            return None if column[0] is None else torch.cat(list(column))

        return cls(*map(join, zip(*(vars(part).values() for part in parts), strict=True)))


def resolve(
    named: Sequence[PluginConfig], mode: str, model: ModelKind = "network"
) -> list[tuple[type[Defense], Options]]:
    """Each defense's class and checked options, or an InputError."""
    names = [defense.name for defense in named]
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f"The defense '{twice[0]}' is listed twice. List it once.")
    kinds = [DEFENSES.find(name, mode).for_kind(model) for name in names]
    if unfit := [name for name, kind in zip(names, kinds, strict=True) if model not in kind.kinds]:
        raise InputError(
            f"The defense '{unfit[0]}' cannot serve model.kind '{model}'. Take it out of "
            "'defenses', or change model.kind."
        )
    if len(joining := [name for name in names if _aggregates(name)]) > 1:
        raise InputError(f"'{joining[0]}' and '{joining[1]}' both aggregate weights. Keep one.")
    return [
        (kind, kind.options_type.parse(defense.options, f"defense '{defense.name}'"))
        for kind, defense in zip(kinds, named, strict=True)
    ]


def with_all_options(job: Job, stored: Sequence[PluginConfig] = ()) -> tuple[PluginConfig, ...]:
    """The job's defenses with every option written out, so that a later default changes no run.
    Where the job is silent, the options that a run has `stored` come before today's defaults."""
    before = {one.name: one.options for one in stored}
    named = [PluginConfig(name=d.name, **before.get(d.name, {}) | d.options) for d in job.defenses]
    return tuple(
        PluginConfig(name=one.name, **options.model_dump(mode="json", by_alias=True))
        for one, (_, options) in zip(named, resolve(named, job.mode, job.model.kind), strict=True)
    )


def _aggregates(name: str) -> bool:
    return DEFENSES.find(name).aggregate is not Defense.aggregate


def aggregators(job: Job) -> list[PluginConfig]:
    return [defense for defense in job.defenses if _aggregates(defense.name)]


def aggregator_name(job: Job) -> str:
    """As the handshake gives it: empty for the mean, and outside splitfed."""
    return ",".join(one.name for one in aggregators(job)) if job.mode == "splitfed" else ""


class Chain:
    def __init__(self, named: Sequence[PluginConfig], setup: Setup) -> None:
        self.setup = setup
        self.names = [defense.name for defense in named]
        self.defenses = [
            kind(options, replace(setup, seed=derive_seed(setup.seed, name)))
            for name, (kind, options) in zip(
                self.names, resolve(named, setup.mode, setup.kind), strict=True
            )
        ]
        for defense in self.defenses:
            defense.warm_up()

    def inspect(self, batch: Batch) -> Inspection:
        seen = Inspection(batch, batch.present)
        for name, defense in zip(self.names, self.defenses, strict=True):
            before = seen.batch
            verdict = defense.inspect(before)
            seen.batch = _after(before, verdict)
            seen.rejected[name] = before.present & ~verdict.keep
            seen.visible = seen.visible & verdict.keep
            if verdict.hide is not None:
                seen.visible = seen.visible & ~verdict.hide
            if verdict.skipped:
                seen.skipped[name] = verdict.skipped
            seen.note_findings(name, verdict)
        return seen

    def penalties(self, batch: Batch, top: TopModel, logits: Tensor) -> list[Tensor]:
        terms = (defense.penalty(batch, top, logits) for defense in self.defenses)
        return [term for term in terms if term is not None]

    def client_penalties(self, batch: Batch, half: nn.Module) -> list[Tensor]:
        terms = (defense.client_penalty(batch, half) for defense in self.defenses)
        return [term for term in terms if term is not None]

    def client_offsets(self, batch: Batch) -> list[Tensor]:
        terms = (defense.client_offsets(batch) for defense in self.defenses)
        return [term for term in terms if term is not None]

    def distrusted(self) -> set[str]:
        return {client for defense in self.defenses for client in defense.distrusted()}

    @torch.no_grad()
    def aggregate(self, round_: Round) -> Tensor:
        """Unless a defense says otherwise, the mean, weighted by rows."""
        for defense in self.defenses:
            if (weights := defense.aggregate(round_)) is not None:
                return weights
        return (round_.rows / round_.rows.sum()).to(round_.trained) @ round_.trained

    @torch.no_grad()
    def review(self, round_: Round) -> int:
        return max((defense.review(round_) for defense in self.defenses), default=0)

    def outgoing(self, batch: Batch, gradients: Tensor) -> Tensor:
        for defense in self.defenses:
            gradients = defense.outgoing(batch, gradients)
        return gradients

    def settle(self) -> None:
        for defense in self.defenses:
            defense.settle()

    @torch.no_grad()
    def vet(self, validation: Batch, top: TopModel) -> Batch:
        for defense in self.defenses:
            validation = _after(validation, defense.vet(validation, top))
        return validation

    def calibrate(self, trained: Batch, held_out: Batch, top: TopModel) -> Inspection:
        seen = Inspection(trained, trained.present)
        for name, defense in zip(self.names, self.defenses, strict=True):
            if verdict := defense.calibrate(trained, held_out, top):
                seen.note_findings(name, verdict)
        return seen

    @torch.no_grad()
    def kept(self, batch: Batch, top: TopModel) -> Batch:
        """What a prediction would be made from."""
        for defense in self.defenses:
            batch = _after(batch, defense.guard(replace(batch, rows=None, labels=None), top))
        return batch

    @torch.no_grad()
    def answer(self, batch: Batch, top: TopModel, doubted: Tensor | None = None) -> Answers:
        """The blocks of `doubted` parties are used, and make their rows `suspect`."""
        batch = replace(batch, rows=None, labels=None, noisy=None)
        concerned = ~batch.present
        rank = concerned.any(1) * _PARTIAL
        if doubted is not None:
            flagged = batch.present & doubted
            rank = rank.where(~flagged.any(1), _SUSPECT)
            concerned = flagged.where(flagged.any(1, keepdim=True), concerned)
        logits = None
        for defense in self.defenses:
            verdict = defense.guard(batch, top)
            its_rank, its_parties = _ranked(batch, verdict)
            concerned = torch.where((its_rank > rank)[:, None], its_parties, concerned)
            concerned |= (its_rank == rank)[:, None] & its_parties
            rank = torch.maximum(rank, its_rank)
            before, batch = batch, _after(batch, verdict)
            if verdict.logits is not None:
                logits = verdict.logits
            elif logits is not None:
                # An earlier link's answer stands only for the rows that this one left alone.
                same = (before.present == batch.present) & (before.blocks == batch.blocks).all(2)
                plain = top(batch.blocks, batch.present, batch.own)
                logits = torch.where(same.all(1, keepdim=True), logits, plain)
        if logits is None:
            logits = top(batch.blocks, batch.present, batch.own)
        statuses = [_STATUSES[index] for index in rank.tolist()]
        kept = (batch.blocks, batch.present, batch.own)
        parts = top.contributions(*kept) if isinstance(top, AdditiveTop) else None
        decided = top.decision.decide(logits)
        suspects = concerned & (rank == _SUSPECT)[:, None]
        return Answers(
            logits.softmax(1), statuses, concerned, decided, top.amounts(*kept), parts, suspects
        )

    def findings(
        self, evaluate: Callable[[Defense], dict[str, Any]] = lambda _: {}
    ) -> dict[str, Any]:
        """What the defenses have found in training, with what `evaluate` adds for each."""
        found: dict[str, Any] = {"blamed": []}
        for defense in self.defenses:
            its = defense.findings() | evaluate(defense)
            found |= its | {"blamed": found["blamed"] + its.get("blamed", [])}
        return found

    def state(self) -> list[State]:
        return [defense.state() for defense in self.defenses]

    def load_state(self, states: list[State]) -> None:
        for defense, state in zip(self.defenses, states, strict=True):
            defense.load_state(state)


def _after(batch: Batch, verdict: Verdict) -> Batch:
    blocks = batch.blocks if verdict.blocks is None else verdict.blocks
    return replace(batch, blocks=blocks, present=batch.present & verdict.keep)


def _ranked(batch: Batch, verdict: Verdict) -> tuple[Tensor, Tensor]:
    """A rejected block always surfaces as `suspect`, since masking may be what a cheat wants."""
    rejected = batch.present & ~verdict.keep
    statuses = verdict.statuses or ["unchecked"] * len(batch)
    rank = torch.tensor([_STATUSES.index(name) for name in statuses], device=rejected.device)
    named = rejected if verdict.concerned is None else verdict.concerned | rejected
    return torch.where(rejected.any(1), _SUSPECT, rank.long()), named
