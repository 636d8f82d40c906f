"""A client's side of the conversation in the modes splitfed and u-shaped."""

import logging
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from securesplit.client.consent import ConsentError
from securesplit.client.hook import Hook
from securesplit.client.horizontal.initial_model import Inbox, first_model, model_design
from securesplit.client.horizontal.learner import ClientDesign, HalfLearner
from securesplit.client.participant import Participant, out_of_turn
from securesplit.client.settings import PartySettings
from securesplit.core import limits
from securesplit.core.config.job import FED_SERVER
from securesplit.core.crypto.sealing import Keyring, Parcel, Sealed, Unreadable
from securesplit.core.errors import Diverged, InputError, ProtocolError
from securesplit.core.inputs import agreement
from securesplit.core.inputs.labelled import read_examples
from securesplit.core.inputs.proposal import propose
from securesplit.core.models.halves import server_half, weight_count, weights_of
from securesplit.core.models.networks import choose_device
from securesplit.core.progress import report_progress
from securesplit.core.seeds import fresh_seed, generator
from securesplit.core.storage import State
from securesplit.core.tasks.labels import draw_rows
from securesplit.core.tasks.metrics import auc
from securesplit.proto import messages as m
from securesplit.proto.capabilities import FISHER

log = logging.getLogger(__name__)


@dataclass
class _Pending:
    request: m.Embed
    block: Tensor
    labels: Tensor


class HorizontalParty(Participant):
    def __init__(self, settings: PartySettings, hook: Hook, keyring: Keyring) -> None:
        super().__init__(settings.name, settings.folder, settings.consent, settings.mode)
        self.settings, self._hook, self._keyring = settings, hook, keyring
        self._federated = settings.mode == "splitfed"
        self._readers = [FED_SERVER] if self._federated else keyring.names
        keyring.require(self._readers)
        self._device = choose_device(settings.device)
        names = (settings.id_setting, settings.label_setting)
        self._examples = read_examples(settings.own, settings.own.label, names)
        self._inbox = Inbox(keyring)
        self._seed = fresh_seed() if settings.seed is None else settings.seed
        self._splits: list[Tensor] = []
        self._proposal: State = {}
        self._learner: HalfLearner | None = None
        self._pending: _Pending | None = None
        if ClientDesign.is_in(self.folder):
            stored = settings.stored(ClientDesign)
            self._seed, self._learner = stored.seed, self._learner_for(stored)
            settings.require_same_data(stored.fingerprint, self._learner.fingerprint)

    def _learner_for(self, design: ClientDesign) -> HalfLearner:
        return HalfLearner(design, self._examples, self._hook, self.folder, self._device)

    @property
    def _run_id(self) -> str:
        return self._learner.design.run_id if self._learner else ""

    def _act(self, message: m.Message, welcome: m.Welcome) -> m.FromParty | None:
        model, pending = self._learner, self._pending
        match message:
            case m.Describe():
                return self._describe(message, welcome)
            case m.Deliver(sealed) if not self._federated:
                self._inbox.add(sealed, welcome.run_id)
                return None
            case m.Agree(classes) if not self._federated:
                return first_model(self._inbox, self._keyring, welcome, classes, self._seed)[1]
            case m.Begin() if self._splits:
                self._begin(message, welcome)
                return m.Ready()
            case m.Load(sealed) if model:
                return self._load(model, sealed)
            case m.Embed() if model:
                return self._embed(model, message, welcome)
            case m.Output() if model and pending:
                return self._answer_output(model, pending, message)
            case m.Gradient() if model and pending and pending.request.training:
                self._learn(model, pending, message)
                return None
            case m.Collect(step) if model:
                return self._submit(model, step, FISHER in welcome.requires)
            case m.Complete(block) if model:
                self._complete(model, block)
                return m.Ready()
        raise out_of_turn(message)

    def _describe(self, request: m.Describe, welcome: m.Welcome) -> m.Description:
        self._require_untrained()
        if not (0 < request.test_fraction < 1 and 0 < request.validation_fraction < 1):
            raise ProtocolError("sent a share of rows that is not between 0 and 1")
        self._splits = self._split(request)
        labels, train_rows = self._examples.labels, self._splits[0].numpy()
        note = {"run": welcome.run_id, "kind": "proposal"} | propose(self._examples, train_rows)
        self._proposal = agreement.joined(note)
        self.settings.record_sent("class names, row counts and sealed preprocessing")
        classes = tuple(sorted(set(labels) - {""}))
        counts = tuple(map(len, self._splits))
        return m.Description(self._keyring.seal(self._readers, note), classes, counts)

    def _split(self, request: m.Describe) -> list[Tensor]:
        """Each split in a secret order, so that a place says nothing about the file."""
        examples, random = self._examples, generator(self._seed, "splits")
        ids, targets = examples.features.ids, np.unique(examples.labels, return_inverse=True)[1]
        labelled = [row for row, label in enumerate(examples.labels) if label]
        rows = random.permutation(np.array(sorted(labelled, key=ids.__getitem__), np.int64))
        is_test = rows >= len(ids) - examples.test_count
        if not examples.test_count:
            is_test = draw_rows(targets[rows], request.test_fraction, random)
        rest = rows[~is_test]
        is_validation = draw_rows(targets[rest], request.validation_fraction, random)
        splits = [rest[~is_validation], rest[is_validation], rows[is_test]]
        if not all(map(len, splits)):
            raise InputError(
                f"{self.settings.own} has {len(rows)} labelled rows, too few to keep some for "
                "validation and test. Add rows."
            )
        return [torch.from_numpy(split) for split in splits]

    def _open(self, sealed: Sealed, run_id: str) -> Parcel:
        parcel = self._keyring.open(sealed, {"run": run_id, "kind": "model"})
        if parcel.sender not in self._readers:
            raise Unreadable
        return parcel

    def _begin(self, request: m.Begin, welcome: m.Welcome) -> None:
        self._require_untrained()
        try:
            note = self._open(request.sealed, welcome.run_id).note
            if not (preprocessing := agreement.checked(note.get("preprocessing"))):
                raise Unreadable
        except Unreadable as error:
            raise ConsentError(
                "This client cannot read the first model: its maker's key is not the pinned one, "
                "or the maker has not pinned this client's. Give every side the same --pins file."
            ) from error
        preprocessing = agreement.adopted(preprocessing, self._proposal)
        design = ClientDesign(
            **dict(model_design(welcome, request.classes, preprocessing)),
            party=self.name,
            run_id=welcome.run_id,
            seed=self._seed,
            order=torch.cat(self._splits),
            counts=list(map(len, self._splits)),
        )
        learner = self._first_learner(design)
        if learner.labels[learner.order].min() < 0:
            raise ProtocolError("left out one of this client's classes")
        self._learner = learner
        learner.save_design()

    def _first_learner(self, design: ClientDesign) -> HalfLearner:
        disputes = agreement.disputes(design.preprocessing, self._proposal)
        try:
            learner = self._learner_for(design)
        except InputError as error:
            # The reader's own advice is for a client that decides alone.
            if disputes:
                raise InputError(f"{self.settings.own}: {' '.join(disputes)}") from error
            raise
        for dispute in disputes:
            log.warning("%s: %s", self.settings.own, dispute)
        return learner

    def _load(self, model: HalfLearner, sealed: Sealed) -> m.Loaded:
        self._drop_pending()
        try:
            weights = self._open(sealed, self._run_id).weights
        except Unreadable:
            return m.Loaded(False)
        if fits := len(weights) == len(model.received):
            model.take_up(torch.from_numpy(weights))
        return m.Loaded(fits)

    def _embed(self, model: HalfLearner, request: m.Embed, welcome: m.Welcome) -> m.Embedding:
        self._drop_pending()
        self._consent.check_request(len(request.rows), model.design.embedding, model.design.hidden)
        available = model.counts[0] if request.training else len(model.order)
        if not len(request.rows) or request.rows.max() >= available:
            raise ProtocolError("asked for no rows, or for rows that this client has not offered")
        rows = model.order[torch.from_numpy(request.rows.astype(np.int64)).to(self._device)]
        self._consent.count_people(self._examples.features.ids[row] for row in rows.tolist())
        if request.training:
            block = self._hook.train(rows, request.step, request.epoch)
            labels = self._hook.labels(rows)
            report_progress("Epochs", request.epoch, welcome.epochs, f"step {request.step}")
        else:
            with torch.no_grad():
                block, labels = self._hook.evaluate(rows), model.labels[rows]
        self._pending = _Pending(request, block, labels)
        shown = tuple(labels.tolist()) if request.training and self._federated else ()
        self.settings.record_sent("embeddings", rows=len(rows), labels=len(shown))
        return m.Embedding(request.ticket, m.tamed(block), shown)

    def _answer_output(self, model: HalfLearner, pending: _Pending, sent: m.Output) -> m.FromParty:
        design, training, labels = model.design, pending.request.training, pending.labels
        if (training and self._federated) or any(row >= len(labels) for row in sent.left_out):
            raise out_of_turn(sent)
        kept = torch.ones_like(labels, dtype=torch.bool)
        kept[list(sent.left_out)] = False
        if not kept.any() or not (training or kept.all()):
            raise ProtocolError("left out rows that it may not")
        width = len(design.classes) if self._federated else design.top[-1]
        block = m.checked_block(sent, pending.request.ticket, int(kept.sum()), width)
        output = torch.from_numpy(block).to(self._device)
        if training:
            loss, slope = model.through_tail(output, labels, kept)
            return m.Slope(sent.ticket, m.tamed(slope), min(loss, limits.MAGNITUDE))
        self._pending = None
        with torch.no_grad():
            logits = model.half.tail(output)
        area = auc(logits.softmax(1)[:, 1], labels == 1) if logits.shape[1] == 2 else None
        loss = min(cross_entropy(logits, labels).item(), limits.MAGNITUDE)
        return m.Tally(int((logits.argmax(1) == labels).sum()), loss, -1 if area is None else area)

    def _learn(self, model: HalfLearner, pending: _Pending, sent: m.Gradient) -> None:
        gradient = m.checked_block(sent, pending.request.ticket, *pending.block.shape)
        self._pending = None
        if pending.block.requires_grad:
            pending.block.backward(torch.from_numpy(gradient).to(self._device))
        model.optimizer.step_unless_wild()

    def _submit(self, model: HalfLearner, step: int, fisher: bool) -> m.Sealed:
        self._require_finite(model)
        weights = self._hook.submit(weights_of(model.half), model.received, step)
        if fisher and self._federated:
            weights = torch.cat([weights, model.optimizer.mean_squares()])
            self.settings.record_sent("sealed Fisher information", readers=self._readers)
        kind = "update" if self._federated else "model"
        note = {"run": self._run_id, "kind": kind, "step": step, "rows": model.counts[0]}
        self.settings.record_sent("sealed weights", readers=self._readers)
        return m.Sealed(self._keyring.seal(self._readers, note, weights.cpu()))

    def _complete(self, model: HalfLearner, block: m.Array) -> None:
        if block.shape != (1, weight_count(server_half(model.design, 0))) or not m.is_tame(block):
            raise ProtocolError("sent weights that do not fit the model")
        model.save_model(torch.from_numpy(block[0]), self.settings.source())

    def _require_finite(self, model: HalfLearner) -> None:
        if not m.is_tame(weights_of(model.half).cpu().numpy()):
            raise Diverged(f"The weights of {self.name} overflowed. Lower train.learning_rate.")

    def _state(self) -> State:
        assert self._learner
        self._require_finite(self._learner)
        return self._learner.state()

    def _load_state(self, state: State) -> None:
        assert self._learner
        self._learner.load_state(state)

    def _drop_pending(self) -> None:
        if self._pending and self._learner:
            self._learner.half.zero_grad()
        self._pending = None
