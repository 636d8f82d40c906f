"""The client process: training to the end, or serving until it is stopped."""

import asyncio
import logging
import signal
from collections.abc import Callable, Coroutine, Sequence
from pathlib import Path
from typing import Any

from securesplit.client.background import Runner, completes
from securesplit.client.folder import Finished
from securesplit.client.hook import Hook
from securesplit.client.participant import Participant
from securesplit.client.serving import ServingClient
from securesplit.client.session import Session, Unreachable
from securesplit.client.settings import PartySettings
from securesplit.core.errors import RunError
from securesplit.core.files import claimed, require_unused, write_json
from securesplit.core.reloading import ReloadRequest
from securesplit.core.storage.run_folder import RunFolder
from securesplit.proto.messages import Welcome

log = logging.getLogger(__name__)


def _until_signalled(work: Coroutine[Any, Any, None]) -> bool:
    """The `Runner` of a process that is a client and no more: Ctrl-C and SIGTERM stop it."""

    async def watched() -> bool:
        task = asyncio.create_task(work)
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        return await completes(task)

    return asyncio.run(watched())


def preview(name: str, session: Session) -> Welcome:
    return asyncio.run(session.preview(name))


def train(
    folder: Path,
    make: Callable[[], Participant],
    session: Session,
    resume: bool,
    run: Runner = _until_signalled,
) -> None:
    if not resume:
        require_unused(folder, "Continue it with --resume, or choose another --out")
    if RunFolder(folder).finished.exists():
        log.info("The run in %s is finished already.", folder)
        return
    party = make()
    with claimed(folder):
        try:
            if not run(session.take_part(party)):
                raise RunError("Stopped. Continue with --resume.")
        except Unreachable as error:
            if not Finished.is_in(folder):
                raise
            log.warning("The model is saved, but the run's end was never confirmed. %s", error)
            return
        write_json(RunFolder(folder).finished, {"run_id": Finished.load(folder).run_id})
    log.info("Finished. The model is in %s.", folder)


def serve(
    settings: PartySettings,
    hook: Hook,
    sessions: Sequence[Session],
    reload: ReloadRequest,
    check: bool = True,
    run: Runner = _until_signalled,
) -> None:
    run(ServingClient(settings, hook, sessions, check).serve(reload))
