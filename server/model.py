"""The label holder's part of a model: the top, with the chain in front of it."""

import functools
from collections.abc import Collection
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import BaseModel

from securesplit.core import limits
from securesplit.core.config.job import Job
from securesplit.core.config.model_names import Builder, Given, named_builder, stored_builder
from securesplit.core.inputs.tabular import TableEncoder, codes_in
from securesplit.core.models import TopModel
from securesplit.core.models.additive import AdditiveTop
from securesplit.core.models.own import load_weights
from securesplit.core.scores.objective import Objective
from securesplit.core.scores.scorer import Scorer
from securesplit.core.seeds import derive_seed
from securesplit.core.storage import State
from securesplit.core.storage.manifests import Manifest
from securesplit.core.tasks.decision import Decision
from securesplit.core.tasks.privacy import stray_chance
from securesplit.defenses import Batch, Setup
from securesplit.defenses.chain import Answers, Chain

_ROWS_AT_ONCE = 4096
_CPU = torch.device("cpu")


class ModelDesign(BaseModel):
    """All that is fixed before training."""

    run_id: str
    seed: int
    classes: tuple[str, ...]
    train_rows: int
    batch_size: int
    own_width: int
    own: State
    """The preprocessing of the label holder's own columns."""
    positive: int | None = None
    # For regression: the ranges that stand in for classes, and the training amounts' scale.
    strata: int = 0
    mean: float = 0
    spread: float = 1
    # A refit keeps the run's id, so it has a mark of its own, and each added partner that refit's.
    refit: str = ""
    added_by: dict[str, str] = {}

    @property
    def name(self) -> str:
        return f"{self.run_id}-{self.refit}" if self.refit else self.run_id


class StoredModel(Manifest):
    FILE, KIND = "server/model.safetensors", "server's model"
    MISSING: ClassVar[str] = "holds no finished model. Check the path, or finish training."

    job: dict[str, Any]
    design: ModelDesign
    absent: tuple[str, ...]
    top: dict[str, torch.Tensor]
    defenses: list[Any]
    own_scorer: State | None = None
    decision: Decision = Decision()


class ServerModel:
    def __init__(
        self,
        job: Job,
        design: ModelDesign,
        device: torch.device,
        finished: bool = False,
        builder: Builder | None = None,
    ) -> None:
        """A model with its first weights. A stored job's own top must come as `builder`."""
        self.job, self.design, self.device = job, design, device
        self.run_id, self.classes, self.parties = design.run_id, design.classes, job.party_names
        self.absent: tuple[str, ...] = ()
        """Parties that have no part in the finished model."""
        self.own_scorer: Scorer | None = None
        """A score model's, if the label holder has columns of its own."""
        self.strata = self.classes or tuple(
            f"part {n + 1} of {design.strata}" for n in range(design.strata)
        )
        """The classes, or for regression the ranges of amounts that stand in for them."""
        if job.scores:
            self.top: TopModel = AdditiveTop(len(self.parties), Objective(len(self.classes)))
        else:
            sizes = (len(self.parties), len(self.strata), design.own_width)
            seed = derive_seed(design.seed, "top")
            if job.model.own_top and not finished:
                builder = named_builder(job.model.own_top)
            self.top = TopModel(
                job.model, *sizes, seed, not self.classes, codes_in(design.own), builder
            )
        self.top.to(device)
        setup = Setup(
            parties=self.parties,
            classes=self.strata,
            width=job.model.embedding,
            merge=job.model.merge,
            train_rows=design.train_rows,
            batch_size=design.batch_size,
            seed=derive_seed(design.seed, "defenses"),
            device=device,
            kind=job.model.kind,
            stray=stray_chance(job.epsilon, len(self.strata)),
            finished=finished,
            format=job.format,
            own_top=bool(builder),
        )
        self.chain = Chain(job.defenses, setup)

    @functools.cached_property
    def own_encoder(self) -> TableEncoder:
        return TableEncoder.from_state(self.design.own)

    def own_block(self, inputs: NDArray[np.float32]) -> torch.Tensor:
        """What the top takes of the label holder's inputs: in a score model, its score."""
        block = self.own_scorer.scores(inputs) if self.own_scorer else inputs
        return torch.from_numpy(block).float().to(self.device)

    def own_columns(self, inputs: NDArray[np.float32]) -> NDArray[Any]:
        """The label holder's telling columns, in the form of one more party's."""
        columns = np.full((len(inputs), self.job.model.embedding, limits.NAMED_COLUMNS), -1)
        if self.own_scorer:
            columns = self.own_scorer.telling_columns(inputs, self.own_encoder.slots)
        return np.take(np.array([*self.own_encoder.names, ""], object), columns[:, None])

    def answer(self, batch: Batch, doubted: Collection[str] = ()) -> Answers:
        """Rows with a block from a `doubted` party are `suspect`."""
        flags = torch.tensor([party in doubted for party in self.parties], device=self.device)
        starts = range(0, max(len(batch), 1), _ROWS_AT_ONCE)
        pieces = (batch.take(slice(start, start + _ROWS_AT_ONCE)) for start in starts)
        return Answers.joined([self.chain.answer(piece, self.top, flags) for piece in pieces])

    @torch.no_grad()
    def unguarded(self, batch: Batch) -> torch.Tensor:
        """What the top says with no defense in between: logits, or rows x 1 amounts in units."""
        inputs = (batch.blocks, batch.present, batch.own)
        amounts = self.top.amounts(*inputs)
        return self.top(*inputs) if amounts is None else self.in_units(amounts)[:, None]

    def in_units(self, amounts: torch.Tensor) -> torch.Tensor:
        """From units of the amounts' spread to the label file's."""
        return self.design.mean + self.design.spread * amounts.double()

    def assess(self, batch: Batch) -> dict[str, Any]:
        """What the defenses have found, in training and in these rows as a whole."""
        return self.chain.findings(lambda defense: defense.evaluate(batch, self.top))

    def state(self) -> State:
        own = {"own_scorer": self.own_scorer.state()} if self.own_scorer else {}
        return {"top": self.top.state_dict(), "defenses": self.chain.state(), **own}

    def load_state(self, state: State) -> None:
        load_weights(self.top, state["top"])
        self.chain.load_state(state["defenses"])
        self.own_scorer = Scorer.from_state(own) if (own := state.get("own_scorer")) else None

    def save(self, run: Path) -> None:
        job, decision = self.job.model_dump(mode="json"), self.top.decision
        own = {"design": self.design, "absent": self.absent, "decision": decision}
        StoredModel.model_validate({"job": job, **own, **self.state()}).save(run)

    @classmethod
    def load(
        cls, run: Path, device: torch.device = _CPU, top: Given = None, setting: str = "--model"
    ) -> Self:
        """`top` is the own top that the user has named, with `setting`."""
        stored = StoredModel.load(run)
        job = Job.parse(stored.job, str(run / stored.FILE))
        builder = stored_builder(job.model.own_top, top, setting) if job.model.own_top else None
        model = cls(job, stored.design, device, True, builder)
        model.load_state(dict(stored))
        model.absent, model.top.decision = stored.absent, stored.decision
        return model
