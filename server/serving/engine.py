"""Answers calls from one finished model and whichever of its partners are connected.

Each partner is asked at its own pace, so a slow one keeps no other's blocks from a call. Small
calls that wait together are merged, for each partner and again for the top model. A bulk call goes
a piece at a time, so a small one is never behind more than one piece.
"""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np
import torch

from securesplit.core import limits
from securesplit.core.ids.rules import normalized
from securesplit.core.predictions import Prediction, respelt
from securesplit.defenses import Batch
from securesplit.server import metrics
from securesplit.server.serving.answerer import Answerer
from securesplit.server.serving.merging import Merger
from securesplit.server.serving.own_columns import Columns, OwnColumns
from securesplit.server.serving.partner import Partner, Question
from securesplit.server.serving.rows import Rows, cuts
from securesplit.server.stalls import running_timeout

T = TypeVar("T")

# The rows in a piece of a bulk call. While small calls come, a piece is about as much work as the
# quickest of them took, which on a slow link is a good deal.
_LEAST_ROWS, _MOST_ROWS = 64, 1_000
_ROW_SECONDS, _LATELY_SECONDS = 0.0004, 60.0
# Apart from the loop's own threads, since columns in unusual spellings are slow to read.
_COLUMN_READERS = ThreadPoolExecutor(4, "columns")


def _normalized(ids: Sequence[str], rules: Sequence[str]) -> list[str]:
    """Text that is far too long for an id matches nobody, and could take minutes to normalise."""
    short = [id_ if len(id_) <= 2 * limits.ID_BYTES else "" for id_ in ids]
    return [new or id_ for new, id_ in zip(normalized(short, rules), ids, strict=True)]


class ServingEngine:
    """For use on the network's event loop only. The model computes on the `worker`."""

    def __init__(
        self,
        answerer: Answerer,
        own: OwnColumns,
        partners: dict[str, Partner],
        seconds: float,
        worker: Executor,
        secret: bytes | None = None,
    ) -> None:
        """`seconds` is the longest that a small call waits for a partner. With a `secret` for
        the blinds, a partner can tell when an id comes again."""
        self.model, self.own = answerer.model, own
        self._answerer, self._seconds, self._worker = answerer, seconds, worker
        self.partners, self._secret = partners, secret
        self._small = {
            shadow: Merger(partial(self._answer_merged, shadow), limits.MERGED_CALLS)
            for shadow in (False, True)
        }
        self._bulk = asyncio.Lock()
        self._lately: deque[tuple[float, float]] = deque(maxlen=100)
        """When each of the latest small calls ended, and how long it took."""

    def away(self) -> tuple[str, ...]:
        """The model's partners that cannot be asked now. Any thread may ask."""
        return tuple(name for name, partner in self.partners.items() if not partner.connected)

    def can_answer(self) -> bool:
        return self._answerer.without_partners or len(self.away()) < len(self.partners)

    async def predict(
        self, ids: Sequence[str], columns: Columns, until: float | None, shadow: bool = False
    ) -> list[Prediction]:
        """One prediction for each id, from the blocks that have come by the loop's time `until`.
        The log and the monitor know a person by one id, and the caller gets its own spelling."""
        if not (rules := self.model.job.id_rules):
            return await self._predict(ids, columns, until, shadow)
        work, loop = partial(_normalized, ids, rules), asyncio.get_running_loop()
        bulk = len(ids) > limits.SMALL_CALL
        normal = await loop.run_in_executor(_COLUMN_READERS, work) if bulk else work()
        return respelt(await self._predict(normal, columns, until, shadow), ids)

    async def _predict(
        self, ids: Sequence[str], columns: Columns, until: float | None, shadow: bool
    ) -> list[Prediction]:
        began, bulk = time.monotonic(), len(ids) > limits.SMALL_CALL
        inputs = partial(self.own.inputs, ids, columns)
        loop = asyncio.get_running_loop()
        own = await loop.run_in_executor(_COLUMN_READERS, inputs) if columns else inputs()
        rows = Rows.empty(self.model, ids, *own)
        pieces = cuts(len(ids), self._piece_rows() if bulk else len(ids))
        await self._fetch([rows.take(piece) for piece in pieces], bulk, until)
        for party, unheard in zip(self.model.parties, rows.unheard.sum(0).tolist(), strict=True):
            if unheard and not shadow and self.partners[party].connected:
                metrics.LATE_ROWS.labels(party).inc(unheard)
        if bulk:
            return await self._answer_bulk(rows, pieces, shadow)
        predictions = await self._small[shadow].submit(rows)
        self._lately.append((now := time.monotonic(), now - began))
        return predictions

    def _piece_rows(self) -> int:
        if not self._lately or time.monotonic() - self._lately[-1][0] > _LATELY_SECONDS:
            return _MOST_ROWS
        quickest = min(seconds for _, seconds in self._lately)
        return min(max(int(quickest / _ROW_SECONDS), _LEAST_ROWS), _MOST_ROWS)

    async def _fetch(self, pieces: list[Rows], bulk: bool, until: float | None) -> None:
        asked = [
            (one, Question(one.ids[one.known].tolist(), self._secret))
            for one in pieces
            if one.known.any()
        ]
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout_at(until):
                await asyncio.gather(*(self._fill(name, asked, bulk) for name in self.partners))

    async def _fill(self, party: str, asked: list[tuple[Rows, Question]], bulk: bool) -> None:
        column = self.model.parties.index(party)
        for rows, question in asked:
            try:
                # Bulk calls wait for each other, and the stream's own deadline bounds each turn.
                async with contextlib.nullcontext() if bulk else running_timeout(self._seconds):
                    blocks = await self.partners[party].ask(question, bulk)
            except TimeoutError:
                return
            if blocks is not None:
                held = np.flatnonzero(rows.known)[blocks.held]
                rows.blocks[held, column], rows.present[held, column] = blocks.values, True
                rows.unheard[:, column] = False
                if blocks.names is not None:
                    rows.names[held, column] = blocks.names

    async def _answer_merged(self, shadow: bool, calls: list[Rows]) -> list[list[Prediction]]:
        def work() -> list[Prediction]:
            batch = self._answerer.batch(rows := Rows.joined(calls))
            return self._answer(rows, batch, self._answerer.broken(rows, batch), shadow)

        predictions = iter(await self._compute(work))
        return [[next(predictions) for _ in call.ids] for call in calls]

    async def _answer_bulk(self, rows: Rows, pieces: list[slice], shadow: bool) -> list[Prediction]:
        async def in_turn(work: Callable[..., T], *arguments: object) -> T:
            async with self._bulk:
                return await self._compute(partial(work, *arguments))

        batches = [await in_turn(self._answerer.batch, rows.take(piece)) for piece in pieces]
        parts = zip(*((one.blocks, one.present, one.own) for one in batches), strict=True)
        blocks, present, own = (torch.cat(part) for part in parts)
        broken = await in_turn(self._answerer.broken, rows, Batch(blocks, present, own))
        predictions = []
        for piece, batch in zip(pieces, batches, strict=True):
            predictions += await in_turn(self._answer, rows.take(piece), batch, broken, shadow)
        return predictions

    def _answer(
        self, rows: Rows, batch: Batch, broken: list[str], shadow: bool
    ) -> list[Prediction]:
        answered = self._answerer.answer(rows, batch, broken, shadow)
        return [replace(one, model=self.model.design.name) for one in answered]

    async def _compute(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._worker, work)
