"""A finished score model as the start of another, which adds or drops parties.

The new run has the same rows, seed and label noise, and so spends no privacy. A party that stays
is played by a link that answers from its stored scores, and takes no part itself. The run's id
stays too, since the parties' finished models go by it.
"""

import secrets
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from securesplit.core.config.job import Job
from securesplit.core.errors import InputError
from securesplit.core.storage.checkpoints import Checkpoints
from securesplit.core.storage.run_folder import RunFolder
from securesplit.proto import messages as m
from securesplit.proto.capabilities import REASONS, SCORES
from securesplit.server.model import StoredModel
from securesplit.server.parties.link import MemoryLink
from securesplit.server.parties.overlap import PoorOverlap
from securesplit.server.records.scores import StoredScores
from securesplit.server.training.manifest import RunManifest
from securesplit.server.training.trainer import NoRows
from securesplit.server.vertical.cohort import ID_HINT, ChosenRows, Rows


class EarlierRun:
    def __init__(self, folder: Path) -> None:
        self.folder, self._stored = folder, StoredScores.load(folder)
        self.manifest = RunManifest[ChosenRows].load(folder)
        self.job = Job.parse(self.manifest.job, str(folder))
        model = StoredModel.load(folder)
        self._added_by, self._mark = model.design.added_by, secrets.token_hex(3)
        self.parties = [name for name in self.job.party_names if name not in model.absent]
        """Those whose scores can be used again."""
        self._asked: dict[str, Rows] = {}

    def require_alike(self, job: Job, new: RunManifest[ChosenRows]) -> None:
        """`job` is settled."""
        assert job.labels and self.job.labels
        fixed = ("train", "privacy")
        changed = [
            f"'{key}' in the job" for key in fixed if getattr(job, key) != getattr(self.job, key)
        ]
        # The labels' noise goes by their ids, and new noise would spend privacy again.
        changed += ["labels.normalize"] * (job.id_rules != self.job.id_rules)
        changed += ["the read option ids"] * (job.labels.read.ids != self.job.labels.read.ids)
        changed += ["model.kind"] * (not job.scores)
        changed += ["the label file"] * (new.labels != self.manifest.labels)
        changed += ["the times in labels.time"] * (self.manifest.times not in ("", new.times))
        if changed:
            raise InputError(
                f"Since the run in {self.folder}, {' and '.join(changed)} changed, so its scores "
                "no longer fit. Refit with what it had, or train a new model."
            )

    def kept(self, job: Job) -> tuple[str, ...]:
        return tuple(name for name in job.party_names if name in self.parties)

    def poor_overlaps(self, job: Job) -> dict[str, PoorOverlap]:
        before = self.manifest.cohort.poor_overlaps if self.manifest.cohort else []
        return {one.party: one for one in before if one.party in self.kept(job)}

    def lineage(self, job: Job) -> dict[str, Any]:
        """The fields of the new model's design that tell it from this one."""
        new = {name: self._mark for name in job.party_names if name not in self.parties}
        return {"refit": self._mark, "added_by": self._added_by | new}

    def links(self, job: Job, run: Path) -> list[MemoryLink]:
        held = tuple(Checkpoints(RunFolder(run).server, "the server").names())
        hello = partial(m.Hello, purpose="train", checkpoints=held, supports=(SCORES, REASONS))
        return [MemoryLink(hello(name), partial(self._answer, name)) for name in self.kept(job)]

    def cohort(self, job: Job, found: dict[str, Rows]) -> ChosenRows:
        """`found` are the new parties' positions. A row that one of them lacks does without it."""
        before = self.manifest.cohort
        assert before
        positions = np.full((len(before.label_rows), len(job.party_names)), -1)
        matched = {name: before.matched[name] for name in self.kept(job)}
        for index, name in enumerate(job.party_names):
            if name in self.parties:
                sent = ~self._stored.scores[:, self.job.party_names.index(name), 0].isnan()
                positions[sent.numpy(), index] = np.flatnonzero(sent.numpy())
            elif name in found:
                positions[:, index] = found[name][before.label_rows.numpy()]
                matched[name] = int((positions[:, index] >= 0).sum())
                if not (positions[: before.counts["train"], index] >= 0).any():
                    raise NoRows(name, f"{name} holds none of the training rows. {ID_HINT}")
        changes = {"positions": torch.from_numpy(positions), "matched": matched}
        return before.model_copy(update=changes | {"replayed": self.kept(job)})

    def _answer(self, party: str, message: m.Message) -> m.FromParty:
        index = self.job.party_names.index(party)
        match message:
            case m.Embed(ticket, rows, training):
                self._asked[party] = rows
                sent = self._stored.scores if training else self._stored.last
                return m.Embedding(ticket, sent[rows, index].numpy())
            case m.Explain():
                codes = self._stored.codes[self._asked[party], index].flatten(1)
                return m.Reasons(codes.numpy(), tuple(self._stored.names[index]))
        return m.Ready()
