"""The `invite` command."""

from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from securesplit.core import limits
from securesplit.core.errors import InputError


def invite(
    server: Annotated[
        str, Option(metavar="HOST:PORT", help="What they will dial; commas between replicas.")
    ],
    parties: Annotated[
        list[str] | None, Argument(metavar="[NAME]...", help="The partners' names in the job.")
    ] = None,
    callers: Annotated[
        list[str] | None,
        Option("--caller", metavar="NAME", help="One who asks for predictions. Repeatable."),
    ] = None,
    identity: Annotated[
        Path, Option(metavar="DIR", help="The server's folder, which is made if there is none.")
    ] = Path("identity"),
    authority: Annotated[
        Path, Option(metavar="DIR", help="The authority's folder, needed only the first time.")
    ] = Path("authority"),
    out: Annotated[Path, Option(metavar="DIR", help="Where to write NAME.invite.")] = Path(),
    hours: Annotated[int, Option(min=1, max=720, help="How long an invitation is open.")] = 72,
    days: Annotated[
        int, Option(min=1, max=3650, help="How long a certificate lasts without renewal.")
    ] = 365,
) -> None:
    """Operator: make a single-use file with which a partner or a caller joins."""
    from securesplit.core.tls.certificates import Peer, fingerprint, when
    from securesplit.core.tls.issuer import Issuer
    from securesplit.proto.channel import addresses, split_address

    invitees = [Peer(name, "party") for name in parties or ()]
    invitees += [Peer(name, "caller") for name in callers or ()]
    files = _new_files([one.name for one in invitees], out)
    servers = addresses(server)
    _prepare(identity, authority, [split_address(one, "--server")[0] for one in servers], days)
    issuer = Issuer.load(identity)
    for owner, file in zip(invitees, files, strict=True):
        made = issuer.invite(owner, servers, timedelta(hours=hours), timedelta(days=days))
        made.write(file, issuer.key)
        end = when(made.chain[0].not_valid_after_utc)
        print(f"Wrote {file}, which lets in the {owner.role} {owner.name} once, until {end}.")
    print(f"Authority's fingerprint: {fingerprint(made.authority)}")
    print(f"Next, start the server with --identity {identity}, and send each file as you would a")
    print("password. Its receiver passes it as --invite to `securesplit client` or `predict`.")


def _new_files(names: Sequence[str], out: Path) -> list[Path]:
    if not names:
        raise InputError("Name the partners to invite, or give --caller NAME.")
    for name in names:
        if not limits.PARTY_NAME.fullmatch(name):
            raise InputError(
                f"{name!r} cannot be invited. A name has up to 64 letters, digits, '_' and '-', "
                "and starts with a letter or a digit."
            )
        if names.count(name) > 1:
            raise InputError(f"{name!r} is named twice. Give each a name of its own.")
    files = [out / f"{name}.invite" for name in names]
    for file in files:
        if file.exists():
            raise InputError(f"{file} already exists. Delete it, or choose another --out.")
    return files


def _prepare(identity: Path, authority: Path, hosts: Sequence[str], days: int) -> None:
    """Make what the server still lacks: an authority, an identity, an issuer."""
    from securesplit.core.files import require_unused
    from securesplit.core.tls import certificates
    from securesplit.core.tls.authority import AUTHORITY_KEY, Authority
    from securesplit.core.tls.identity import Identity
    from securesplit.core.tls.issuer import Issuer
    from securesplit.core.tls.signing import host_names, require_hosts

    host_names(hosts)
    if (identity / certificates.CERTIFICATE).exists():
        require_hosts(Identity.load(identity, "server").certificate, hosts)
        if Issuer.is_in(identity):
            return
        Authority.load(authority).add_issuer(identity)
        print(f"Gave the server in {identity} an issuer, with which it certifies those invited.")
    else:
        require_unused(identity, "Choose another --identity")
        if not (authority / AUTHORITY_KEY).exists():
            require_unused(authority, "Choose another --authority")
            Authority.create(authority)
            print(f"Made a new authority in {authority}. Whoever has it can pose as anyone.")
        Authority.load(authority).issue_server(identity, hosts, days, issuer=True)
        print(f"Made the server's identity in {identity}, for {', '.join(dict.fromkeys(hosts))}.")
    print(f"The server never reads the folder {authority}. Move it to a safer machine.")
