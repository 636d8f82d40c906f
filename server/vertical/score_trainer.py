"""Training a score model, in one step: targets go out, scores come back, and the top is fitted."""

from pathlib import Path

import numpy as np
import torch

from securesplit.core.inputs.tabular import TableEncoder
from securesplit.core.models.additive import AdditiveTop
from securesplit.core.progress import report_progress
from securesplit.core.scores.objective import Floats, Objective
from securesplit.core.scores.scorer import Scorer
from securesplit.core.seeds import derive_seed, generator
from securesplit.core.storage import State
from securesplit.core.tasks.loss import Targets
from securesplit.core.tasks.metrics import mean
from securesplit.defenses import Batch
from securesplit.proto.messages import Fit, Goodbye
from securesplit.server.model import ServerModel
from securesplit.server.records.audit import Audit
from securesplit.server.records.scores import StoredScores
from securesplit.server.vertical.cohort import Cohort
from securesplit.server.vertical.fetcher import BatchFetcher
from securesplit.server.vertical.trainer import VerticalTrainer

_UNFITTED = Goodbye("excluded", "This party was away when the scores were fitted.")


class ScoreTrainer(VerticalTrainer):
    saves_at_end = True

    def __init__(self, model: ServerModel, fetcher: BatchFetcher, audit: Audit) -> None:
        super().__init__(model, fetcher, audit, model.job.train.model_copy(update={"epochs": 1}), 1)
        self._fitted: list[str] = []
        self._sent = fetcher.record = StoredScores.empty(
            len(fetcher.cohort.ids), len(model.parties), fetcher.pool.width
        )

    def take_step(self) -> dict[str, str]:
        model, cohort = self.model, self.fetcher.cohort
        assert isinstance(model.top, AdditiveTop)
        self._sent.scores.fill_(torch.nan)
        report_progress("Training", 0, 1, "the partners fit their scores")
        with self.timed("model"):
            if cohort.own_inputs.shape[1] and not model.own_scorer:
                encoder = model.own_encoder
                model.own_scorer, cohort.own = own_scores(cohort, encoder, model.design.seed)
        with self.timed("parties"):
            self.fetcher.pool.ask_ready(self._requests(), self.fetcher.patience(len(cohort.train)))
            received = self.fetcher.for_evaluation(
                cohort.train, self.step, self.epoch, training=True
            )
        with self.timed("defense"), torch.no_grad():
            seen = self.chain.inspect(received)
        with self.timed("model"):
            cap = model.job.decision.max_influence
            fit_top(model.top, seen.batch, cohort, cap and cap / cohort.spread, model.design.seed)
        self._fitted = list(self.fetcher.pool.links)
        self.losses.append(self._loss(seen.batch))
        self._record(received, seen)
        self.advance()
        return seen.excluded

    def _requests(self) -> dict[str, Fit]:
        """Weights stay here, since they may follow the labels."""
        cohort, stray = self.fetcher.cohort, self.chain.setup.stray
        targets, classes = cohort.shared.labels, cohort.strata
        # Two noisy halves are best learnt as classes, and more parts as amounts.
        if cohort.shared.amounts is not None and not (stray and classes == 2):
            targets, classes, stray = cohort.shared.amounts, 0, 0
        values, requests = targets[: len(cohort.train)].float().cpu().numpy(), {}
        for party, places in zip(self.model.parties, cohort.positions[cohort.train].T, strict=True):
            order = np.argsort(places)
            requests[party] = Fit(values[order[places[order] >= 0], None], classes, stray)
        return requests

    def _loss(self, batch: Batch) -> float:
        assert batch.rows is not None
        true, logits = self.fetcher.cohort.true.take(batch.rows), self._logits(batch)
        if true.amounts is None:
            return true.loss(logits, None).item()
        return mean((logits[:, 0] - true.amounts).square(), true.weights)

    def _logits(self, batch: Batch) -> torch.Tensor:
        logits: torch.Tensor = self.model.top(batch.blocks, batch.present, batch.own)
        return logits

    def _validate(self) -> None:
        batch, left_out = self._vetted()
        assert batch.labels is not None
        right = mean(self._logits(batch).argmax(1) == batch.labels) if self.model.classes else None
        self.record_epoch(self._loss(batch), right, left_out)

    def end(self) -> None:
        for party in self.fetcher.pool.links.keys() - self._fitted:
            self.fetcher.pool.dismiss(party, _UNFITTED)
        super().end()

    def save(self, run: Path) -> None:
        self._sent.save(run)
        super().save(run)

    def state(self) -> State:
        own = self.fetcher.cohort.own if self.model.own_scorer else None
        return super().state() | {"fitted": self._fitted, "own": own, "scores": self._sent.scores}

    def load_state(self, state: State) -> None:
        super().load_state(state)
        self._fitted, self._sent.scores = state["fitted"], state["scores"]
        self._sent.last = self._sent.scores.clone()
        if state["own"] is not None:
            self.fetcher.cohort.own = state["own"].to(self.model.device)


def own_scores(cohort: Cohort, encoder: TableEncoder, seed: int) -> tuple[Scorer, torch.Tensor]:
    """A scorer of the label holder's inputs on the true labels, and its scores of every row."""
    count, inputs = len(cohort.train), cohort.own_inputs
    targets, weights = _arrays(cohort.true.take(slice(count)))
    task = (targets, Objective(len(cohort.classes)), derive_seed(seed, "own"), weights)
    scorer, out_of_fold = Scorer.fit(
        inputs[:count], encoder.categorical, *task, texts=encoder.texts.values()
    )
    scores = np.concatenate([out_of_fold, scorer.scores(inputs[count:])])
    return scorer, torch.from_numpy(scores).float().to(cohort.own.device)


def fit_top(top: AdditiveTop, batch: Batch, cohort: Cohort, cap: float | None, seed: int) -> None:
    order = torch.from_numpy(generator(seed, "top").permutation(len(batch)))
    batch = batch.take(order.to(batch.blocks.device))
    assert batch.rows is not None
    top.fit((batch.blocks, batch.present, batch.own), *_arrays(cohort.true.take(batch.rows)), cap)


def _arrays(true: Targets) -> tuple[Floats, Floats]:
    targets = (true.labels if true.amounts is None else true.amounts).double().cpu().numpy()
    return targets, np.ones(len(targets)) if true.weights is None else true.weights.cpu().numpy()
