"""A serving client: a stream to each server for each of its models, and their reloads."""

import asyncio
import copy
import logging
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from securesplit.client.consent import CapReached
from securesplit.client.hook import Hook
from securesplit.client.session import Session
from securesplit.client.settings import PartySettings
from securesplit.client.vertical.checking import CheckedParty, checked_party, with_stored_rules
from securesplit.core.errors import InputError, SecureSplitError
from securesplit.core.reloading import ReloadRequest, ServedFile
from securesplit.core.storage.lineup import Lineup

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.2
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 10.0


class _Connection:
    """One model at one server. A refusal does not end it, since an operator may add a model after
    its partners have, and one replica may be away for long."""

    def __init__(self, session: Session, file: ServedFile[CheckedParty]) -> None:
        self._session, self._file = session.to(session.endpoint), file
        self._older: set[asyncio.Task[None]] = set()
        self._error: SecureSplitError | None = None
        self._said = ""
        self._begin()

    def _begin(self) -> None:
        self.task = asyncio.create_task(self._take_part())
        # One that is overtaken while it lists its ids ends in an error, which is of no interest.
        self.task.add_done_callback(lambda task: task.cancelled() or task.exception())

    async def _take_part(self) -> None:
        me, pause = asyncio.current_task(), _FIRST_PAUSE
        while self.task is me:
            try:
                # A copy shares the model and the catalog, and has a conversation of its own.
                await self._session.take_part(copy.copy(self._file.rows.party))
                return
            except CapReached:
                raise
            except SecureSplitError as error:
                if self.task is me:
                    self._error, self._session = error, self._session.successor()
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    def ended(self) -> bool:
        """Whether the server has let it go. Raises whatever else has ended it."""
        if self.task.done():
            self.task.result()
        return self.task.done()

    @property
    def failure(self) -> SecureSplitError | None:
        """Why the last try ended, if the server has not taken it since."""
        if self._session.welcomed:
            self._error = None
        return self._error

    def warn(self) -> None:
        if (failure := self.failure) and str(failure) != self._said:
            address, self._said = self._session.endpoint.address, str(failure)
            log.warning("Not serving at %s for now, and trying again. %s", address, failure)

    def take_newer_rows(self) -> None:
        """The old rows are served until the server has the new ids."""
        if not self._session.talking:
            # A dial that is under way could arrive after the new one, and take over from it.
            self.task.cancel()
        self._older.add(self.task)
        self.task.add_done_callback(self._older.discard)
        self._session = self._session.successor()
        self._begin()

    def close(self) -> None:
        for task in (self.task, *self._older):
            task.cancel()


class ServingClient:
    def __init__(
        self, settings: PartySettings, hook: Hook, sessions: Sequence[Session], check: bool
    ) -> None:
        """`sessions` has one for each server. Without `check`, any readable file is served."""
        self._settings, self._hook, self._sessions, self._check = settings, hook, sessions, check
        self._models: dict[Path, tuple[ServedFile[CheckedParty], list[_Connection]]] = {}
        self._retry_at: dict[Path, float] = {}
        self._said: set[str] = set()

    async def serve(self, reload: ReloadRequest) -> None:
        """Return when every server has let it go, and raise once none will have it."""
        reload.take()  # The first reading answers a request made before it.
        await self._follow_lineup()
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            every = [one for _, connections in self._models.values() for one in connections]
            if not (going := [one for one in every if not one.ended()]):
                return
            if (failure := going[0].failure) and all(one.failure for one in going):
                raise failure
            for one in going:
                one.warn()
            self._warn_of_old_events()
            if reload.made:
                await self._reload(reload.take() or not self._check)
            await self._follow_lineup()

    async def _follow_lineup(self) -> None:
        """An error ends the client only if it has nothing else to serve."""
        home, failure = self._settings.folder, None
        try:
            lineup = Lineup.find(home)
        except InputError as error:
            self._go_on_after(error)
            return
        if lineup is None and self._models:
            return
        folders = [one.folder(home) for one in lineup.models] if lineup else [home]
        held = {folder.resolve(): folder for folder in folders}
        for key, folder in held.items():
            if key not in self._models and self._retry_at.get(key, 0) <= time.monotonic():
                try:
                    file = await asyncio.to_thread(self._open, folder)
                    self._models[key] = (file, [_Connection(one, file) for one in self._sessions])
                except SecureSplitError as error:
                    failure, self._retry_at[key] = error, time.monotonic() + _LONGEST_PAUSE
        if failure:
            self._go_on_after(failure)
        if held.keys() & self._models.keys():
            for key in self._models.keys() - held.keys():
                log.info("No longer serving the model in %s.", key)
                for connection in self._models.pop(key)[1]:
                    connection.close()

    def _warn_of_old_events(self) -> None:
        """Once a day, since the words count the days."""
        for file, _ in self._models.values():
            if (stale := file.rows.party.staleness()) and stale not in self._said:
                self._said.add(stale)
                log.warning("%s Export them again, and send SIGHUP.", stale)

    def _go_on_after(self, error: SecureSplitError) -> None:
        if not self._models:
            raise error
        if str(error) not in self._said:
            self._said.add(str(error))
            log.error("Serving the other models only. %s", error)

    def _open(self, folder: Path) -> ServedFile[CheckedParty]:
        settings = with_stored_rules(replace(self._settings, folder=folder))
        file = ServedFile(settings.own.path or settings.data_name, partial(self._read, settings))
        if 2 * (rows := len(file.rows.ids)) < (trained := file.rows.training_rows or 0):
            log.warning(
                "%s has %d rows, where the training file had %d.", settings.own, rows, trained
            )
        return file

    def _read(self, settings: PartySettings) -> CheckedParty:
        return checked_party(settings, copy.copy(self._hook), self._check)

    async def _reload(self, as_it_is: bool) -> None:
        for file, connections in self._models.values():
            try:
                await asyncio.to_thread(file.reload, as_it_is)
            except SecureSplitError as error:
                log.error("Still serving the rows read before. %s", error)
                continue
            log.info("Read %s again.", file.path)
            for connection in connections:
                connection.take_newer_rows()
