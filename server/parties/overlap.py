"""Says when few of the labelled ids are found at a party, and what each side's ids look like."""

from collections.abc import Mapping

import numpy as np
from pydantic import BaseModel

from securesplit.core.config.job import Job
from securesplit.core.errors import ProtocolError
from securesplit.core.ids.rules import checked_rules
from securesplit.core.ids.shapes import Shapes, are_shapes, helpful_rules, in_words, shapes_of
from securesplit.core.tasks.labels import LabelTable
from securesplit.core.text import percent
from securesplit.proto import messages as m
from securesplit.proto.capabilities import SHAPES
from securesplit.server.parties.id_index import IdIndex
from securesplit.server.parties.pool import PartyPool

_ENOUGH = {"all": 0.8, "any": 0.5}


class PoorOverlap(BaseModel):
    """For the operator alone: no party is told another side's shapes."""

    party: str
    matched: int
    labelled: int
    held: int
    """How many ids the party has."""
    label_shapes: Shapes
    party_shapes: Shapes | None
    """None if it does not send them."""

    def warning(self, job: Job) -> str:
        return (
            f"Poor overlap: {self.party} holds {self.matched:,} of the {self.labelled:,} labelled "
            f"ids ({percent(self.matched / self.labelled)}). {self.explanation(job)}"
        )

    def explanation(self, job: Job) -> str:
        if self.matched == self.held:
            return "It has no other ids, so ask whether its table is complete."
        theirs = self.party_shapes
        shown = "are not described" if theirs is None else in_words(theirs)
        return (
            f"The labels' ids {in_words(self.label_shapes)}, and its {self.held:,} ids {shown}. "
            f"{self._advice(job)}"
        )

    def _advice(self, job: Job) -> str:
        ours, theirs = self.label_shapes, self.party_shapes or {}
        if more := [one for one in helpful_rules(ours, theirs) if one not in job.id_rules]:
            rules = ", ".join(checked_rules([*job.id_rules, *more]))
            return f"If they are the same ids spelt differently, set labels.normalize: [{rules}]."
        if ours and ours.keys() == theirs.keys():
            return "They are spelt alike, so the two sides may hold different people or numbers."
        parts = [{shape.count("|") for shape in side} for side in (ours, theirs)]
        if all(parts) and parts[0].isdisjoint(parts[1]):
            return "One side's id has more columns than the other's. Give both the same ones."
        return "Check that both sides name the same id columns, and see labels.normalize."


def poor_overlaps(
    job: Job, labels: LabelTable, pool: PartyPool, found: Mapping[str, IdIndex]
) -> dict[str, PoorOverlap]:
    """Only a party whose overlap is poor is asked for its shapes."""
    rows = np.flatnonzero(labels.targets >= 0)
    matched = {party: int((index.positions[rows] >= 0).sum()) for party, index in found.items()}
    held = {party: len(index) for party, index in found.items()}
    # Under `join: any` a party may well be small, and only its ids that find no match are lost.
    possible = {p: len(rows) if job.join == "all" else min(len(rows), held[p]) for p in found}
    if not (poor := [p for p in found if matched[p] < _ENOUGH[job.join] * possible[p]]):
        return {}
    ours = shapes_of([labels.ids[row] for row in rows])
    asked = [p for p in poor if matched[p] < held[p] and SHAPES in pool.links[p].hello.supports]
    theirs = pool.ask(dict.fromkeys(asked, m.DescribeIds()), lambda _, reply: _checked(reply))
    return {
        party: PoorOverlap(
            party=party,
            matched=matched[party],
            labelled=len(rows),
            held=held[party],
            label_shapes=ours,
            party_shapes=theirs.get(party),
        )
        for party in poor
    }


def overlap_warnings(job: Job, poor: list[PoorOverlap], used: int, labelled: int) -> list[str]:
    if poor or job.join == "any" or 2 * used >= labelled:
        return [one.warning(job) for one in poor]
    return [
        f"Poor overlap: each party holds most of the {labelled:,} labelled ids, but only {used:,} "
        "are held by all at once. Set 'join: any' to use the others too."
    ]


def _checked(reply: m.Message) -> Shapes:
    sent = m.expect(reply, m.IdShapes)
    if not are_shapes(sent.shapes, sent.percents):
        raise ProtocolError("sent id shapes that are none")
    return dict(zip(sent.shapes, sent.percents, strict=True))
