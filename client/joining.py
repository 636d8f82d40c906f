"""Getting an identity from an invitation, and renewing it on request."""

import logging
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Literal

from cryptography import x509

from securesplit.client.session import Session
from securesplit.core.errors import InputError, RunError
from securesplit.core.tls import enrolment
from securesplit.core.tls.certificates import fingerprint
from securesplit.core.tls.identity import Identity, Role
from securesplit.core.tls.invitation import Invitation
from securesplit.core.tls.issuer import UnknownInvitation
from securesplit.proto.channel import addresses
from securesplit.proto.dialing import Endpoint, load_identity

log = logging.getLogger(__name__)

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 2.0
# Waits between two tries, and may raise in order to end them.
Sleep = Callable[[float], None]


def join(
    file: Path,
    folder: Path | None,
    role: Role | None,
    servers: Sequence[str],
    seconds: float,
    sleep: Sleep = time.sleep,
) -> tuple[Invitation, Path]:
    """The invitation, and the identity folder that has come of it, now or before.

    The folder is beside the file unless one is given, and `servers` replace the invitation's own.
    """
    invitation = Invitation.read(file)
    if role not in (None, invitation.owner.role):
        raise InputError(
            f"{file} invites a {invitation.owner.role}, but this command is a {role}'s. Ask the "
            f"operator for a {role}'s invitation."
        )
    folder = folder or file.with_suffix(".identity")
    if not enrolment.has_joined(invitation, folder):
        enrolment.accept(
            invitation,
            folder,
            partial(_ask, "Enrol", servers or invitation.servers, seconds, sleep),
        )
        log.info(
            "Joined as %s; the key and certificate are in %s. Authority's fingerprint: %s",
            invitation.owner.name,
            folder,
            fingerprint(invitation.authority),
        )
    return invitation, folder


def joined(
    file: Path,
    folder: Path | None,
    insecure: bool,
    role: Role | None,
    server: str | None,
    seconds: float,
    sleep: Sleep = time.sleep,
) -> tuple[Path, str, str]:
    """What --invite stands for: the values of --identity, --server and --name."""
    if insecure:
        raise InputError("Give either --invite or --insecure.")
    invitation, folder = join(
        file, folder, role, addresses(server) if server else (), seconds, sleep
    )
    return folder, server or ",".join(invitation.servers), invitation.owner.name


def sessions_for(
    invite: Path | None,
    server: str,
    name: str,
    folder: Path | None,
    insecure: bool,
    seconds: float,
    sleep: Sleep = time.sleep,
) -> tuple[str, list[Session]]:
    """A party's name, and a session for each server. Training has one server, the first."""
    if invite:
        folder, server, invited = joined(invite, folder, insecure, "party", server, seconds, sleep)
        name = name or invited
    elif not (server and name):
        raise InputError("Give --invite FILE, or both --server and --name.")
    identity = load_identity(folder, insecure, "party", name)
    return name, [Session(Endpoint(one, identity), seconds) for one in addresses(server)]


def renew(identity: Identity, servers: Sequence[str]) -> None:
    identity.take_renewed(_ask("Renew", servers, 0, time.sleep, identity))


def _ask(
    call: Literal["Enrol", "Renew"],
    servers: Sequence[str],
    seconds: float,
    sleep: Sleep,
    identity: Identity,
    request: bytes = b"",
) -> list[x509.Certificate]:
    """Ask each server in turn, until one answers or all have disowned the invitation."""
    left = [Endpoint(address, identity) for address in servers]
    deadline, pause = time.monotonic() + seconds, _FIRST_PAUSE
    while True:
        for endpoint in list(left):
            try:
                return endpoint.certify(call, request)
            except UnknownInvitation:
                left.remove(endpoint)
                if not left:
                    raise
            except RunError as error:
                failure = error
        if time.monotonic() >= deadline:
            raise RunError(f"{failure} Check that it is running, and try again.") from failure
        if pause == _FIRST_PAUSE:
            log.info("Waiting for the server at %s, for up to %g s.", left[0].described, seconds)
        sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)
