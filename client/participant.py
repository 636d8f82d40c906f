"""What everything that dials a server does alike: the handshake and the checkpoints."""

import logging
from abc import ABC, abstractmethod
from dataclasses import replace
from pathlib import Path

from securesplit.client.consent import Consent, ConsentError, describe
from securesplit.core import limits
from securesplit.core.errors import ProtocolError
from securesplit.core.ids.rules import versioned
from securesplit.core.storage import State
from securesplit.core.storage.checkpoints import Checkpoints, step_of
from securesplit.proto import messages as m
from securesplit.proto.capabilities import EVENTS, SUPPORTED

log = logging.getLogger(__name__)


class Participant(ABC):
    _own_model = False

    def __init__(
        self,
        name: str,
        folder: Path,
        consent: Consent,
        mode: str,
        serving: bool = False,
        offers: tuple[str, ...] = (),
        id_rules: tuple[str, ...] = (),
    ) -> None:
        self.name = name
        self.folder = folder
        self._consent, self._serving = consent, serving
        purpose: m.Purpose = "serve" if serving else "train"
        self._hello = m.Hello(
            name,
            purpose,
            mode=m.wire_mode(mode),
            supports=SUPPORTED + offers,
            id_rules=versioned(id_rules),
        )
        self._checkpoints = Checkpoints(folder, name)
        self._welcome: m.Welcome | None = None

    @property
    @abstractmethod
    def _run_id(self) -> str:
        """Empty until it has begun a run."""

    @abstractmethod
    def _act(self, message: m.Message, welcome: m.Welcome) -> m.FromParty | None: ...

    @abstractmethod
    def _state(self) -> State: ...

    @abstractmethod
    def _load_state(self, state: State) -> None: ...

    @abstractmethod
    def _drop_pending(self) -> None:
        """Forget the step that was under way."""

    def excluded(self) -> None:  # noqa: B027
        """The run goes on without it."""

    def hello(self) -> m.Hello:
        """Opens a stream. Nothing that was under way on the last one is carried over."""
        self._welcome = None
        self._drop_pending()
        whole = () if self._serving else self._checkpoints.whole(self._run_id)
        return replace(self._hello, run_id=self._run_id, checkpoints=tuple(n for n, _ in whole))

    def handle(self, message: m.Message) -> m.FromParty | None:
        """Act on a message from the server; a request gets an answer."""
        if self._welcome is None:
            self._accept(m.expect(message, m.Welcome))
            return None
        trains = self._run_id and not self._serving
        match message:
            case m.Ping():
                return m.Ready()
            case m.Checkpoint(name, keep) if trains and len(keep) <= limits.KEPT_CHECKPOINTS:
                self._checkpoints.save(_checked_name(name), self._run_id, self._state())
                self._checkpoints.keep_only({name, *keep})
            case m.Restore(name) if trains and _checked_name(name) in self._checkpoints.names():
                self._load_state(self._checkpoints.load(name, self._run_id))
                log.info("Back at the checkpoint of step %d.", step_of(name))
            case _:
                return self._act(message, self._welcome)
        self._drop_pending()
        return m.Ready()

    def _accept(self, welcome: m.Welcome) -> None:
        self._consent.approve(self._hello, welcome)
        if self._run_id not in ("", welcome.run_id):
            raise ConsentError(
                f"The client's folder belongs to run {self._run_id}, and the server has run "
                f"{welcome.run_id}. Give the client's --out that run's folder, or a new one."
            )
        log.info("%s", describe(welcome, EVENTS in self._hello.supports, self._own_model))
        self._welcome = welcome

    def _require_untrained(self) -> None:
        if any(step_of(name) for name in self._checkpoints.names()):
            raise ConsentError(
                "The server wants to start again, which would discard this client's training. "
                "Restore the server's checkpoints, or start a new run in new folders."
            )


def out_of_turn(message: m.Message) -> ProtocolError:
    return ProtocolError(f"sent {type(message).__name__} out of turn")


def _checked_name(name: str) -> str:
    if not limits.CHECKPOINT_NAME.fullmatch(name):
        raise ProtocolError("sent a malformed checkpoint name")
    return name
