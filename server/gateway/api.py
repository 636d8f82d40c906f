"""The routes: who may call them, and how a refusal becomes a status."""

import math
from http import HTTPStatus
from typing import Annotated, Any

from fastapi import FastAPI, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.requests import ClientDisconnect

from securesplit.core import limits
from securesplit.core.errors import InputError
from securesplit.core.ids.keys import as_text
from securesplit.core.tls.identity import Identity, Refused
from securesplit.proto.channel import HANDSHAKE_SECONDS
from securesplit.server.gateway.bodies import Health, PredictReply, PredictRequest, Problem, encoded
from securesplit.server.gateway.connection import Connection
from securesplit.server.gateway.tokens import Tokens
from securesplit.server.serving.front import Front, Reason, Refusal
from securesplit.server.stalls import running_timeout

_JSON = "application/json"
_STATUSES: dict[Reason, HTTPStatus] = {
    "denied": HTTPStatus.UNAUTHORIZED,
    "late": HTTPStatus.REQUEST_TIMEOUT,
    "too_large": HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
    "invalid": HTTPStatus.UNPROCESSABLE_ENTITY,
    "busy": HTTPStatus.TOO_MANY_REQUESTS,
    "training": HTTPStatus.SERVICE_UNAVAILABLE,
    "stopping": HTTPStatus.SERVICE_UNAVAILABLE,
}
_CREDENTIALS = {
    "token": {"type": "http", "scheme": "bearer", "description": "From `securesplit token`."},
    "certificate": {"type": "mutualTLS", "description": "One with the role caller."},
}
_NO_CREDENTIAL = (
    "You presented no credential. Connect with a caller's certificate, or send the header "
    "`Authorization: Bearer TOKEN`."
)
_TOO_LARGE = (
    f"The body is larger than {limits.MESSAGE_BYTES:,} bytes. Ask for fewer ids at a time, or "
    "pass fewer columns."
)


class Callers:
    """Judges each call afresh, so that a revocation holds on a connection that is open already."""

    def __init__(self, identity: Identity) -> None:
        self._identity, self._tokens = identity, Tokens(identity.folder)

    def objection(self, certificate: bytes | None, authorization: str | None) -> str | None:
        """Why the call is refused. It needs a credential, and each that it has must be good."""
        if certificate:
            try:
                role = self._identity.peer({"x509_pem_cert": [certificate]}).role
            except Refused as error:
                return str(error)
            if role != "caller":
                return f"Your certificate has the role {role}. Ask the operator for a caller's."
        scheme, _, token = (authorization or "").partition(" ")
        if scheme.lower() == "bearer":
            return self._tokens.objection(token.strip())
        return None if certificate else _NO_CREDENTIAL


def build_api(front: Front, callers: Callers | None) -> FastAPI:
    """Without `callers`, anyone may call."""
    api = FastAPI(
        title="SecureSplit",
        version="1",
        # These pages would load their scripts from another site.
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        # A trace would carry requests, and so ids, out of the process.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    refusals: dict[int | str, dict[str, Any]] = {
        status.value: {"model": Problem} for status in _STATUSES.values()
    }
    schema = PredictRequest.model_json_schema()

    # FastAPI would read a declared body whole, before anyone has been checked.
    @api.post(
        "/v1/predict",
        operation_id="predict",
        response_model=PredictReply,
        responses=refusals,
        openapi_extra={"requestBody": {"required": True, "content": {_JSON: {"schema": schema}}}},
    )
    async def predict(request: Request) -> Response:
        """Answer for each id. An id that nobody holds fails its own row only."""
        connection: Connection = request.state.connection
        authorization = request.headers.get("authorization")
        if callers and (objection := callers.objection(connection.certificate, authorization)):
            raise front.refusal("denied", objection)
        with connection.answering(), front.place():
            asked = await _read(request, front)
            reply = await front.predict(
                [*map(as_text, asked.ids)], asked.own_columns(), asked.timeout
            )
            return Response(await encoded(reply), media_type=_JSON)

    @api.get("/livez", operation_id="live")
    async def liveness() -> Health:
        """The server is running, whichever partners are connected."""
        return Health(ok=True)

    @api.get(
        "/readyz",
        operation_id="ready",
        responses={422: {"model": Problem}, 503: {"model": Health}},
    )
    async def readiness(
        response: Response,
        partial: Annotated[bool, Query(description="Ask only for partial answers.")] = False,
    ) -> Health:
        """Every partner of the model is connected, so that whole answers can be had."""
        ready = front.can_answer() if partial else front.ready()
        response.status_code = HTTPStatus.OK if ready else HTTPStatus.SERVICE_UNAVAILABLE
        return Health(ok=ready)

    @api.exception_handler(Refusal)
    async def refused(_: Request, refusal: Refusal) -> Response:
        return _problem(refusal.reason, str(refusal), refusal.retry_seconds)

    @api.exception_handler(RequestValidationError)
    async def misspelt(_: Request, __: RequestValidationError) -> Response:
        return _problem("invalid", "'partial' must be true or false.")

    described = api.openapi()
    if callers:
        described["components"]["securitySchemes"] = _CREDENTIALS
        described["paths"]["/v1/predict"]["post"]["security"] = [{one: []} for one in _CREDENTIALS]
    return api


async def _read(request: Request, front: Front) -> PredictRequest:
    if int(request.headers.get("content-length", 0)) > limits.MESSAGE_BYTES:
        raise front.refusal("too_large", _TOO_LARGE)
    body = bytearray()
    try:
        async with running_timeout(HANDSHAKE_SECONDS):
            async for piece in request.stream():
                body += piece
                if len(body) > limits.MESSAGE_BYTES:
                    raise front.refusal("too_large", _TOO_LARGE)
        return PredictRequest.parse(bytes(body))
    except (TimeoutError, ClientDisconnect) as error:
        raise front.refusal("late") from error
    except InputError as error:
        raise front.refusal("invalid", str(error)) from error


def _problem(reason: Reason, detail: str, retry_seconds: float | None = None) -> Response:
    headers = {"WWW-Authenticate": "Bearer"} if reason == "denied" else {}
    if retry_seconds is not None:
        headers["Retry-After"] = str(math.ceil(retry_seconds))
    body = Problem(reason=reason, detail=detail).model_dump_json()
    return Response(body, _STATUSES[reason], headers, _JSON)
