"""Asks the parties of a score model which of their columns lie behind their last scores."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from securesplit.core import limits
from securesplit.core.errors import ProtocolError
from securesplit.proto import messages as m
from securesplit.proto.capabilities import REASONS
from securesplit.server.parties.pool import PartyPool


def fetch_columns(pool: PartyPool, present: Tensor, patience: float = 1) -> NDArray[Any]:
    """Names, rows x parties x scores x NAMED_COLUMNS, with "" where a party names none."""
    held = dict(zip(pool.parties, present.cpu().numpy().T, strict=True))
    shape = (pool.width, limits.NAMED_COLUMNS)

    def accept(party: str, reply: m.Message) -> NDArray[Any]:
        return checked_names(reply, held[party].sum(), pool.width)

    willing = [p for p, link in pool.links.items() if REASONS in link.hello.supports]
    requests = {party: m.Explain(pool.ticket) for party in willing if held[party].any()}
    answers = pool.ask(requests, accept, 4 * len(present) * shape[0] * shape[1], patience)
    columns = np.full((*present.shape, *shape), "", object)
    for party, names in answers.items():
        columns[held[party], pool.parties.index(party)] = names
    return columns


def checked_names(reply: m.Message, rows: int, width: int) -> NDArray[Any]:
    """One party's names, rows x scores x NAMED_COLUMNS."""
    sent = m.expect(reply, m.Reasons)
    due = (rows, width * limits.NAMED_COLUMNS)
    if sent.codes.shape != due or sent.codes.max(initial=0) > len(sent.names):
        raise ProtocolError("sent reasons that do not fit its scores")
    names = [m.quotable(name, limits.REASON_LETTERS) for name in sent.names]
    return np.array(["", *names], object)[sent.codes].reshape(rows, width, limits.NAMED_COLUMNS)
