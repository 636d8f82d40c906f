"""Asks a serving server for predictions."""

import math
import random
import time
import weakref
from collections.abc import Mapping, Sequence
from decimal import Decimal
from numbers import Integral, Real
from os import PathLike
from typing import Any, Self

import grpc

from securesplit.core import limits
from securesplit.core.errors import InputError, RunError, SecureSplitError
from securesplit.core.frames import Frame, is_frame
from securesplit.core.ids.keys import GivenId, as_text
from securesplit.core.predictions import Opinion, Prediction, Predictions
from securesplit.core.progress import report_progress
from securesplit.proto.channel import RETRY_AFTER, SERVICE, addresses
from securesplit.proto.dialing import Endpoint, load_identity
from securesplit.proto.messages import PROTOCOL, quotable
from securesplit.proto.wire_pb2 import PredictReply, PredictRequest

# With 1,000 classes, a reply for this many still fits in one message.
_IDS_A_CALL = 400
# A long list is begun again if the model changes on the way.
_MOST_MODELS = 3
# For so long after a failure a replica is asked last, as dialling a dead machine takes 20 s.
_AVOIDED_SECONDS = 300.0
_REFUSALS = {
    grpc.StatusCode.PERMISSION_DENIED,
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.FAILED_PRECONDITION,
}


class _Replica:
    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.failed_at = -math.inf
        self._dial()

    def _dial(self) -> None:
        """The channel before this one closes once no thread has a call on it."""
        self._certificates = self.endpoint.certificates()
        channel = self.endpoint.channel()
        self._call = channel.unary_unary(
            f"/{SERVICE}/Predict", PredictRequest.SerializeToString, PredictReply.FromString
        )
        self.close = weakref.finalize(self._call, channel.close)

    def ask(self, request: PredictRequest, timeout: float, last: bool) -> PredictReply:
        """Finding out why it cannot be reached takes time, which is spent on the `last` only."""
        if self.close.alive and self._certificates != self.endpoint.certificates():
            self._dial()
        certificates, call = self._certificates, self._call
        try:
            reply: PredictReply = call(request, timeout=timeout)
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.UNAVAILABLE:
                # A failed channel waits up to two minutes before it connects again.
                if self.close.alive and call is self._call:
                    self._dial()
                if not last:
                    raise RunError(f"No answer from {self.endpoint.described}.") from error
            explained = self._explain(error, request.ByteSize(), timeout)
            # Explaining it may have found that the server has a new certificate, and a good one.
            if isinstance(explained, RunError) and certificates != self.endpoint.certificates():
                return self.ask(request, timeout, last)
            raise explained from error
        if [row.id for row in reply.rows] != list(request.ids):
            raise RunError("The server answered for other ids. Tell its operator.")
        return reply

    def _explain(self, error: grpc.RpcError, size: int, timeout: float) -> SecureSplitError:
        code, details = error.code(), quotable(error.details() or "", 1000)
        server = self.endpoint.described
        if code in _REFUSALS:
            return InputError(f"The server refused: {details}")
        if code == grpc.StatusCode.RESOURCE_EXHAUSTED:
            if size > limits.MESSAGE_BYTES:
                return InputError(
                    f"The request is too large: {size:,} bytes, and the limit is "
                    f"{limits.MESSAGE_BYTES:,}. Ask for fewer ids at a time, or pass fewer columns."
                )
            if "larger than max" in details:
                return InputError("The answer is too large. Ask for fewer ids at a time.")
            trailers: Any = error.trailing_metadata() or ()
            wait = dict(trailers).get(RETRY_AFTER, "")
            busy = RunError(f"The server at {server} is busy: {details}")
            busy.retry_seconds = int(wait) / 1000 if wait.isdecimal() else None
            return busy
        if code == grpc.StatusCode.DEADLINE_EXCEEDED:
            return RunError(
                f"No answer from {server} within {timeout:g} s. The server may be busy or "
                "paused, or waiting for a partner. Try again, or raise the timeout."
            )
        if code != grpc.StatusCode.UNAVAILABLE:
            return RunError(f"The call to {server} failed ({code.name}: {details}).")
        if fault := self.endpoint.lasting_fault():
            return InputError(fault)
        return RunError(
            f"No answer from {server} ({details}). Check the address, and that the server runs "
            "with --serve."
        )


class Client:
    """A connection to `securesplit server --serve`, or to several that serve one model.

    with securesplit.Client("hub.example:7443", identity="certs/caller") as client:
        (answer,) = client.predict(["c-1041"])
    """

    def __init__(
        self,
        server: str | Sequence[str],
        *,
        identity: str | PathLike[str] | None = None,
        insecure: bool = False,
        timeout: float = 300,
    ) -> None:
        """`server` may list replicas, also as text with commas. `identity` is a folder with a
        caller's certificate, and `timeout` is in seconds a call."""
        listed = addresses(server if isinstance(server, str) else ",".join(server))
        credentials = load_identity(identity, insecure, "caller")
        self._replicas = [_Replica(Endpoint(one, credentials)) for one in listed]
        # Each client stays with one replica, so that many of them spread evenly.
        self._first = random.randrange(len(listed))
        self._timeout = timeout
        self.classes: tuple[str, ...] = ()
        """The model's classes, known after the first call."""

    def predict(
        self, ids: Sequence[GivenId] | Any, *, columns: Mapping[str, Sequence[object]] | Any = None
    ) -> Predictions:
        """One prediction for each id, in order and all from one model. `columns` are the label
        holder's own, a value for each id; without them the server looks in its label file.
        An id of several columns is a tuple. `ids` may be a column of a data frame, and `columns` a
        data frame."""
        if isinstance(ids, str):
            raise InputError("predict takes a list of ids. For one, pass [id].")
        if is_frame(ids):
            raise InputError(
                "predict takes one column of ids, or a tuple for each id of several columns. Pass "
                "the frame as columns=."
            )
        ids = ids.to_pylist() if hasattr(ids, "to_pylist") else list(ids)
        columns = Frame.of(columns).table.to_pydict() if is_frame(columns) else columns or {}
        if any(len(values) != len(ids) for values in columns.values()):
            raise InputError("Each column needs one value for each id.")
        for _ in range(_MOST_MODELS):
            if (predictions := self._from_one_model(ids, columns)) is not None:
                return Predictions(predictions, self.classes)
        raise RunError(
            "The model kept changing during the call. Try again; if it lasts, the replicas serve "
            "different models, so tell their operator."
        )

    def _from_one_model(
        self, ids: Sequence[GivenId], columns: Mapping[str, Sequence[object]]
    ) -> list[Prediction] | None:
        predictions: list[Prediction] = []
        for start in range(0, len(ids), _IDS_A_CALL):
            part = slice(start, start + _IDS_A_CALL)
            request = PredictRequest(protocol=PROTOCOL, ids=map(as_text, ids[part]))
            for name, values in columns.items():
                request.columns[name].CopyFrom(_column(values[part]))
            reply = self._ask(request)
            model = reply.model or reply.run_id
            if predictions and model != predictions[0].model:
                return None
            self.classes = classes = tuple(reply.classes)
            predictions += [_prediction(row, classes, model) for row in reply.rows]
            if len(ids) > _IDS_A_CALL:
                report_progress("Predicting", len(predictions), len(ids))
        return predictions

    def _ask(self, request: PredictRequest) -> PredictReply:
        """Each replica in turn, until one has an answer for every id that a partner may hold."""
        began, count = time.monotonic(), len(self._replicas)
        order = [(self._first + step) % count for step in range(count)]
        order.sort(key=lambda n: began - self._replicas[n].failed_at < _AVOIDED_SECONDS)
        reply, left = None, self._timeout
        for n in order:
            replica, self._first = self._replicas[n], n
            try:
                reply = replica.ask(request, left, last=n == order[-1] and reply is None)
            except RunError as error:
                failure, replica.failed_at = error, time.monotonic()
            else:
                replica.failed_at = -math.inf
                # It may have just started, or be cut off from a partner that the next one has.
                if any(row.status in ("partial", "error") and row.parties for row in reply.rows):
                    self._first = (n + 1) % count
                if not any(row.status == "error" and row.parties for row in reply.rows):
                    break
            if (left := self._timeout - (time.monotonic() - began)) <= 0:
                break
        if reply is None:
            raise failure
        return reply

    def close(self) -> None:
        for replica in self._replicas:
            replica.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _prediction(row: PredictReply.Row, classes: tuple[str, ...], model: str) -> Prediction:
    def answer(text: str) -> str | float:
        try:
            return text if classes or row.error else float(text)
        except ValueError as error:
            raise RunError("The server's answer is no number. Tell its operator.") from error

    def opinion(sent: PredictReply.Opinion) -> Opinion | None:
        chance = sent.probability if classes else None
        return Opinion(answer(sent.prediction), chance) if sent.prediction else None

    return Prediction(
        row.id,
        answer(row.prediction),
        dict(zip(classes, row.probabilities, strict=False)),
        row.status,
        tuple(row.parties),
        row.error,
        # A map has no order on the wire.
        {side: row.contributions[side] for side in sorted(row.contributions)},
        row.baseline if row.HasField("baseline") else None,
        row.low if row.HasField("low") else None,
        row.high if row.HasField("high") else None,
        tuple(row.reasons),
        opinion(row.with_suspect),
        opinion(row.without_suspect),
        model,
    )


def _column(values: Sequence[object]) -> PredictRequest.Column:
    """As text, a fraction would be read with the label file's decimal mark."""
    known = [value for value in values if value is not None]
    whole = all(isinstance(value, Integral) for value in known)
    if not whole and all(isinstance(value, Real | Decimal) for value in known):
        numbers = (math.nan if value is None else float(str(value)) for value in values)
        return PredictRequest.Column(numbers=numbers)
    return PredictRequest.Column(values=("" if value is None else str(value) for value in values))
