"""The JSON of requests and replies. The docstrings and descriptions appear in /openapi.json."""

import asyncio
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import from_json

from securesplit.core import limits
from securesplit.core.errors import InputError
from securesplit.server.serving.front import Reason, Reply
from securesplit.server.serving.own_columns import Columns

_ROWS_A_TURN = 50
_AN_OBJECT = 'The body must be a JSON object, such as {"ids": ["c0007"]}.'
_SHAPES = {
    "ids": f"a list of 1 to {limits.IDS_A_MESSAGE:,} strings or whole numbers, or for an id of "
    f"several columns lists of up to {limits.ID_PARTS} of these",
    "columns": f"an object of up to {limits.COLUMNS:,} columns, each a list with a string, a "
    "finite number, a boolean or null for each id",
    "timeout": f"a number of seconds, above 0 and at most {limits.SECONDS:,}",
}
_A_CALL = Field(max_length=limits.IDS_A_MESSAGE, fail_fast=True)
_Parts = Annotated[list[str | int], Field(min_length=1, max_length=limits.ID_PARTS, fail_fast=True)]
_Values = Annotated[list[str | int | float | bool | None], _A_CALL]


class PredictRequest(BaseModel):
    model_config = ConfigDict(
        strict=True,
        extra="forbid",
        allow_inf_nan=False,
        json_schema_extra={"examples": [{"ids": ["c0007"]}]},
    )

    ids: Annotated[list[str | int | _Parts], _A_CALL] = Field(
        min_length=1,
        description="Compared as text, under the job's rules. An id of several columns is a list.",
    )
    columns: dict[str, _Values] | None = Field(
        None,
        max_length=limits.COLUMNS,
        description="The label holder's own columns, with a value for each id and null for a "
        "missing one. Without them the server looks in its label file.",
    )
    timeout: float | None = Field(
        None, gt=0, le=limits.SECONDS, description="How many seconds the caller will wait."
    )

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            values = from_json(body)
        except ValueError as error:
            raise InputError(f"{_AN_OBJECT} It is not valid JSON: {error}.") from error
        if not isinstance(values, dict):
            raise InputError(_AN_OBJECT)
        # First, since pydantic would spend seconds and gigabytes on an error for each of many keys.
        for key, value in values.items():
            if key not in _SHAPES:
                raise InputError(f"The body takes {', '.join(_SHAPES)}, and no {key[:100]!r}.")
            if isinstance(value, dict) and len(value) > limits.COLUMNS:
                raise _misshapen(key)
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            first = error.errors(include_url=False, include_input=False)[0]
            raise _misshapen(str(first["loc"][0])) from error

    def own_columns(self) -> Columns:
        """As over gRPC, only fractions stay numbers, so the label file's decimal mark is moot."""
        return {
            name: [v if isinstance(v, float) else "" if v is None else str(v) for v in values]
            for name, values in (self.columns or {}).items()
        }


def _misshapen(key: str) -> InputError:
    return InputError(f"'{key}' must be {_SHAPES[key]}.")


class Opinion(BaseModel):
    prediction: str | float
    probability: float | None


class Prediction(BaseModel):
    """The answer for one id. If `status` is "error" there is none, and `error` says why."""

    id: str
    prediction: str | float = Field(description="The class, or for regression the amount.")
    probability: float | None = Field(description="That of `prediction`.")
    probabilities: dict[str, float]
    status: str = Field(
        description="One of corroborated, dependent, suspect, partial, unchecked and error."
    )
    parties: list[str] = Field(description="The partners that the status is about.")
    error: str
    contributions: dict[str, float] = Field(
        description="Of a score model: what each side adds to `baseline`."
    )
    baseline: float | None
    low: float | None
    high: float | None
    reasons: list[str]
    with_suspect: Opinion | None
    without_suspect: Opinion | None
    model: str = Field(description="The id of the run whose model answered.")


class PredictReply(BaseModel):
    model: str = Field(description="The id of the run whose model answered.")
    classes: list[str] = Field(description="Empty for regression.")
    predictions: list[Prediction] = Field(description="One for each id, in order.")


async def encoded(reply: Reply) -> bytes:
    """A PredictReply, written a few rows at a time so that other calls go on beside a long one."""
    rows: list[str] = []
    for row in reply.rows:
        rows.append(Prediction.model_validate(row, from_attributes=True).model_dump_json())
        if len(rows) % _ROWS_A_TURN == 0:
            await asyncio.sleep(0)
    empty = PredictReply(model=reply.model, classes=list(reply.classes), predictions=[])
    return f"{empty.model_dump_json().removesuffix(']}')}{','.join(rows)}]}}".encode()


class Problem(BaseModel):
    """Why a call got no answer."""

    reason: Reason
    detail: str = Field(description="The cause and the fix, for a person to read.")


class Health(BaseModel):
    ok: bool
