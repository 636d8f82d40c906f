"""Tells the parties that hold events as of when each row is to be read."""

import logging
from collections.abc import Callable

import numpy as np

from securesplit.core.errors import ProtocolError
from securesplit.core.tables.events.times import Seconds
from securesplit.proto import messages as m
from securesplit.proto.capabilities import EVENTS
from securesplit.server.parties.pool import PartyPool
from securesplit.server.training.trainer import NoRows
from securesplit.server.vertical.cohort import Rows

log = logging.getLogger(__name__)

Found = dict[str, Rows]
"""By party, each label row's position in its catalog, or -1."""


def with_events(pool: PartyPool) -> list[str]:
    return [party for party, link in pool.links.items() if EVENTS in link.hello.supports]


def untimed_warning(party: str) -> str:
    return (
        f"{party} holds events, and without labels.time all of them count. If any came after a "
        "row's decision, the model tests better than it will work."
    )


def send_cutoffs(
    pool: PartyPool,
    times: Seconds | None,
    found: Found,
    usable: Callable[[Found], Rows],
    prove: Callable[[str, Rows], None],
) -> Found:
    """`found` as it would be if no party listed those whose events all come later. `usable` gives
    the label rows that a run would then have, and no other row's time is sent."""
    asking = with_events(pool)
    if times is None or not asking:
        return found

    def ask(found: Found, last: bool) -> dict[str, Rows]:
        rows, asked, requests = usable(found), {}, {}
        for party in asking:
            held = rows[found[party][rows] >= 0]
            if len(held):
                # By position, so that their order says nothing about the label file's.
                asked[party] = held = held[found[party][held].argsort()]
                prove(party, found[party][held])
                pairs = np.column_stack([found[party][held], times[held]])
                requests[party] = m.Cutoffs(pairs.astype(np.uint32))

        def accept(party: str, reply: m.Message) -> Rows:
            named = m.expect(reply, m.Eventless).rows
            lacking = asked[party][np.isin(found[party][asked[party]], named)]
            if len(lacking) != len(named) or (last and len(lacking)):
                raise ProtocolError("answered the cut-offs with rows that it may not name")
            return lacking

        lacking = pool.ask(requests, accept, 4 * len(rows))
        for party in () if last else lacking:
            _report(party, len(asked[party]), len(lacking[party]))
        return lacking

    earlier = {party: positions.copy() for party, positions in found.items()}
    for party, rows in ask(found, last=False).items():
        earlier[party][rows] = -1
    # A row that one party has dropped must not stay in another's table either.
    ask(earlier, last=True)
    return earlier


def _report(party: str, sent: int, lacking: int) -> None:
    if lacking == sent:
        raise NoRows(
            party,
            f"{party} has no event before the time of any row that it shares. Check labels.time, "
            "and the column of times that the party names.",
        )
    log.log(
        logging.WARNING if lacking else logging.INFO,
        "%s",
        f"Sent {party} the times of {sent:,} rows."
        + f" {lacking:,} have no earlier event, and count as rows that it lacks." * bool(lacking),
    )
