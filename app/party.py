"""What the `client` command does, from Python."""

import contextlib
import copy
import logging
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from pydantic import Field, NonNegativeInt, PositiveInt

from securesplit.client import main
from securesplit.client.background import Background, Runner
from securesplit.client.consent import Consent
from securesplit.client.counts import Counts
from securesplit.client.hook import Hook
from securesplit.client.joining import sessions_for
from securesplit.client.session import Session
from securesplit.client.settings import PartySettings
from securesplit.client.vertical.exposure import audit_after_training
from securesplit.client.vertical.model import FinishedParty
from securesplit.client.vertical.party import VerticalParty
from securesplit.core import limits
from securesplit.core.config.job import Device
from securesplit.core.config.loader import load_party
from securesplit.core.config.model_names import Builder
from securesplit.core.config.sides import PartyConfig
from securesplit.core.errors import InputError, SecureSplitError
from securesplit.core.frames import is_frame
from securesplit.core.ids.keys import GivenId
from securesplit.core.options import Options
from securesplit.core.reloading import ReloadRequest
from securesplit.core.storage.run_folder import RunFolder
from securesplit.terminal import showing_logs

log = logging.getLogger(__name__)

StrPath = str | PathLike[str]
_STOP_SECONDS = 30.0
_WITHOUT_A_TABLE = {"id", "normalize", "id_shapes", "model", "reasons", "match_cache"}


class Party:
    """A partner in a vertical run, which dials the server to train and then to serve.

        party = Party("bank.csv", id="customer", model=build, invite="bank.invite", out="run")
        party.train(resume=True)
        party.serve()

    `data` is a file or a frame. With `ids` it is a tensor, an array, a list or a Dataset, whose
    rows `collate` may join into a batch. `model` is a torch.nn.Module, perhaps with its
    `optimizer`, or a function `build(inputs, outputs)` that returns a module or both. `keys` are
    those that a party has in a job. The other arguments are the flags of `securesplit client`.
    Failures raise InputError or RunError.
    """

    def __init__(
        self,
        data: Any = None,
        *,
        out: StrPath,
        ids: Iterable[GivenId] | None = None,
        collate: Callable[[list[Any]], Any] | None = None,
        model: Any = None,
        optimizer: Any = None,
        config: StrPath | None = None,
        invite: StrPath | None = None,
        server: str = "",
        name: str = "",
        identity: StrPath | None = None,
        insecure: bool = False,
        allow_plain_ids: bool = False,
        max_width: int = limits.EMBEDDING_WIDTH,
        max_ids: int | None = None,
        max_queries: int | None = None,
        exposure: bool = True,
        connect_seconds: float = 600,
        device: Device = "auto",
        seed: int | None = None,
        quiet: bool = False,
        **keys: Any,
    ) -> None:
        numbers = {"max_width": max_width, "max_ids": max_ids, "max_queries": max_queries}
        numbers_too = {"connect_seconds": connect_seconds, "seed": seed, "device": device}
        _Checked.parse(numbers | numbers_too, "Party")
        builder, self._module = _builder(model, optimizer)
        keys |= {"model": model} if isinstance(model, str) else {}
        if ids is None and not collate:
            own, dataset = _config(data, _path(config), keys), None
        else:
            from securesplit.client.own.dataset import DatasetFeatures

            own, dataset = (
                load_party(_path(config), keys, "Party"),
                DatasetFeatures(data, ids, collate),
            )
            if not (builder or own.model):
                raise InputError("The built-in models need a table. With `ids`, give `model` too.")
            for key in own.model_dump(exclude_defaults=True).keys() - _WITHOUT_A_TABLE:
                raise InputError(f"`{key}` is for a table. With `ids`, leave it out.")
        if own.label:
            raise InputError("A Party is for the vertical mode, which has no `label`. Remove it.")
        self._settings = PartySettings(
            name=name,
            own=own,
            folder=Path(out).absolute(),
            id_setting="`id`",
            seed=seed,
            device=device,
            consent=Consent(allow_plain_ids, max_width, max_ids, max_queries),
            given_model=builder,
            model_setting="`model`",
            dataset=dataset,
        )
        self._address = (_path(invite), server, name, _path(identity), insecure, connect_seconds)
        self._exposure, self._quiet = exposure, quiet
        self._reload = ReloadRequest()
        self._busy: Background | None = None

    def preview(self) -> str:
        """The server's job in words. Nothing is sent but the party's name."""
        found = []

        def work(settings: PartySettings, sessions: list[Session], run: Runner) -> None:
            async def ask() -> None:
                welcome = await sessions[0].preview(settings.name)
                found.append(settings.preview(welcome))

            run(ask())

        self._start(work, False, True)
        return "".join(found)

    def train(self, *, resume: bool = False, wait: bool = True) -> Future[None]:
        """Take part in the server's run to its end. A module given as `model` then has the
        trained weights. Without `wait`, the outcome comes in the future that is returned."""

        def work(settings: PartySettings, sessions: list[Session], run: Runner) -> None:
            folder = settings.folder
            main.train(folder, lambda: VerticalParty(settings, Hook()), sessions[0], resume, run)
            if self._exposure and not settings.dataset:
                audit_after_training(settings)
            if self._module is not None and FinishedParty.load(folder).kind == "network":
                from securesplit.core.models.own import users_weights

                self._module.load_state_dict(users_weights(FinishedParty.load(folder).weights))

        return self._start(work, False, wait)

    def serve(self, *, check: bool = True, wait: bool = True) -> Future[None]:
        """Answer the server's requests with the finished model, until `stop` or Ctrl-C. Without
        `check`, a table that is unlike the training data draws no warning."""

        def work(settings: PartySettings, sessions: list[Session], run: Runner) -> None:
            main.serve(settings, Hook(), sessions, self._reload, check, run)

        return self._start(work, True, wait)

    def reload(self) -> None:
        """While serving, have the file or the query read again, as SIGHUP does."""
        self._reload.make()

    def stop(self) -> None:
        """End `train` or `serve`, from any thread."""
        if self._busy:
            self._busy.stop(_STOP_SECONDS)

    def _start(
        self,
        work: Callable[[PartySettings, list[Session], Runner], None],
        serving: bool,
        wait: bool,
    ) -> Future[None]:
        if self._busy and not self._busy.outcome.done():
            raise InputError("This party is still training or serving. Call stop() first.")

        self._busy = busy = Background()

        def whole() -> None:
            with contextlib.nullcontext() if self._quiet else showing_logs(verbose=True):
                try:
                    name, sessions = sessions_for(*self._address, busy.sleep)
                    counts = Counts(RunFolder(self._settings.folder).counts(serving))
                    consent = replace(self._settings.consent, counts=counts)
                    settings = replace(self._settings, name=name, serving=serving, consent=consent)
                    work(settings, sessions, busy.run)
                except SecureSplitError as error:
                    if not wait:
                        log.error("%s", error)
                    raise

        busy.start(whole)
        try:
            if wait:
                busy.outcome.result()
        except KeyboardInterrupt:
            self.stop()
            raise
        return busy.outcome


class _Checked(Options):
    """What the command line checks of the flags of these names."""

    max_width: PositiveInt
    max_ids: NonNegativeInt | None
    max_queries: NonNegativeInt | None
    connect_seconds: float = Field(ge=0, le=limits.SECONDS)
    seed: NonNegativeInt | None
    device: Device


def _path(given: StrPath | None) -> Path | None:
    return None if given is None else Path(given).expanduser().absolute()


def _builder(model: Any, optimizer: Any) -> tuple[Builder | None, Any]:
    """And the module, if that is what was given."""
    is_module = hasattr(model, "state_dict") and not isinstance(model, type)
    if optimizer is not None and not is_module:
        raise InputError(
            "`optimizer` goes with a module as `model`. Have a function return both as a pair."
        )
    if model is None or isinstance(model, str):
        return None, None
    if not callable(model):
        raise InputError("`model` must be a torch.nn.Module, or a function that builds one.")
    named = model if hasattr(model, "__name__") else type(model)
    name = f"{named.__module__}:{named.__name__}"
    if not is_module:
        return Builder(name, model), None
    # Every fold and every restart begins from these weights, so they are copied.
    return Builder(name, lambda inputs, outputs: copy.deepcopy((model, optimizer))), model


def _config(data: Any, config: Path | None, keys: dict[str, Any]) -> PartyConfig:
    if isinstance(data, str | PathLike):
        keys["path"] = data
    elif is_frame(data):
        keys["data"] = data
    elif data is not None:
        raise InputError(f"A {type(data).__name__} has no id column. Give `ids`, one for each row.")
    if not (own := load_party(config, keys, "Party").anchored(Path(), "data")).located:
        raise InputError("This party has no data. Give `data`, `database` or `config`.")
    return own
