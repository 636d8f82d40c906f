"""`securesplit certs`. Each command imports what it needs, so that `--help` stays quick."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from securesplit.core.errors import InputError

if TYPE_CHECKING:
    from cryptography import x509

    from securesplit.core.tls.issuer import Invited

certs = typer.Typer(
    help="Make, renew and revoke the certificates for mutual TLS.", no_args_is_help=True
)


class ClientRole(StrEnum):
    party = "party"
    caller = "caller"


NewFolder = Annotated[Path, Option("--out", help="A new or empty folder.")]
AuthorityFolder = Annotated[Path, Option("--authority", help="The authority's folder.")]
Days = Annotated[int, Option(min=1, max=3650, help="How long the certificate lasts.")]
Server = Annotated[
    str | None, Option(metavar="HOST:PORT", help="The server to ask; commas between replicas.")
]
Hosts = Annotated[
    list[str] | None, Option("--host", help="A name or IP address that partners dial. Repeatable.")
]


@certs.command()
def trial(
    out: NewFolder,
    parties: Annotated[list[str], Option("--party", help="A party's name. Repeatable.")],
    hosts: Hosts = None,
) -> None:
    """Issue everything at once, for a trial in which you may hold every key."""
    from securesplit.core.tls.authority import issue_trial

    hosts = hosts or ["localhost", "127.0.0.1", "::1"]
    issue_trial(out, parties, hosts)
    print(f"Issued a trial's certificates for a server at {', '.join(hosts)}.")
    print("Next, give each side its own folder and no other, to pass as --identity:")
    print(f"  the server: {out / 'server'}")
    for name in parties:
        print(f"  {name}: {out / 'parties' / name}")
    print(f"  whoever asks for predictions: {out / 'caller'}")


@certs.command()
def seal(
    name: Annotated[str, Option(help="This side's name in the job, or fed-server.")],
    out: Annotated[Path, Option(metavar="FILE", help="A new file for the private key.")],
) -> None:
    """Splitfed and U-shaped: make the key that seals weights, and print the line that pins it."""
    from securesplit.core.crypto.sealing import write_key
    from securesplit.core.tls.certificates import check_name

    check_name(name)
    if out.exists():
        raise InputError(f"{out} already exists. Choose another --out.")
    print(write_key(out, name))


@certs.command()
def authority(
    out: NewFolder,
    certificate: Annotated[
        Path | None, Option(help="The certificate of your company's own authority.")
    ] = None,
    key: Annotated[Path | None, Option(help="The key of that authority.")] = None,
) -> None:
    """Operator: make the authority that signs every certificate, or adopt your company's."""
    from securesplit.core.tls.authority import Authority

    if certificate and key:
        made = Authority.adopt(out, certificate, key)
    elif certificate or key:
        raise InputError("Give --certificate and --key together, or neither for a new authority.")
    else:
        made = Authority.create(out)
    print(f"The authority is in {out}. Send it to nobody: whoever has it can pose as anyone.")
    print(_authority_line(made.certificate))
    print(f"Next: securesplit certs server --authority {out} --host HOST --out DIR")


@certs.command()
def server(
    folder: AuthorityFolder,
    out: Annotated[Path, Option(help="The server's folder: new, unless you pass --renew.")],
    hosts: Hosts = None,
    days: Days = 365,
    renew: Annotated[
        bool, Option("--renew", help="Replace the certificate in --out; --host adds to its hosts.")
    ] = False,
    issuer: Annotated[
        bool, Option("--issuer", help="Let the server invite, and renew its own certificate.")
    ] = False,
) -> None:
    """Operator: issue or renew the server's identity."""
    from securesplit.core.tls.authority import Authority

    signer = Authority.load(folder)
    issue = signer.renew_server if renew else signer.issue_server
    print(f"Issued {_describe(issue(out, hosts or [], days, issuer))}.")
    if renew:
        print(f"A server that uses {out} takes it up while running. Partners need no new file.")
        if issuer:
            print("Clients of the first release refuse this certificate, and must be upgraded.")
    elif issuer:
        print(f"Next, move {out} to the server's machine, and there run:")
        print(f"  securesplit invite NAME --server HOST:PORT --identity {out}")
    else:
        print(f"Next, start the server with --identity {out}, and ask each partner for a request:")
        print("  securesplit certs request --name NAME --out DIR")


@certs.command()
def request(
    name: Annotated[str, Option(help="Your party's name in the job.")], out: NewFolder
) -> None:
    """Partner: make a key, which stays with you, and a request for the operator to sign."""
    from securesplit.core.tls.certificates import KEY, REQUEST, fingerprint
    from securesplit.core.tls.enrolment import make_request

    print(f"Request's fingerprint: {fingerprint(make_request(out, name))}")
    print(f"Next, send {out / REQUEST} to the operator, and never {KEY}. With the answer, run:")
    print(f"  securesplit certs install FILE --identity {out}")


@certs.command()
def sign(
    request: Annotated[Path, Argument(help="The partner's request.pem.")],
    folder: AuthorityFolder,
    name: Annotated[str, Option(help="The name to certify, whatever the request asks for.")],
    out: Annotated[Path, Option(help="A new file, to send back.")],
    role: Annotated[
        ClientRole, Option(help="A party supplies columns; a caller asks for predictions.")
    ] = ClientRole.party,
    days: Days = 365,
) -> None:
    """Operator: sign a request. Signing the same request again renews."""
    from securesplit.core.tls.authority import Authority
    from securesplit.core.tls.certificates import fingerprint, read_request

    signer = Authority.load(folder)
    print(f"Issued {_describe(signer.sign(request, out, name, role.value, days))}.")
    print(f"Request's fingerprint: {fingerprint(read_request(request))}")
    print(_authority_line(signer.certificate))
    print(f"Next, compare both fingerprints with {name} by phone or in person, and send them {out}")
    print("with the server's address. They run: securesplit certs install FILE --identity DIR")


@certs.command()
def install(
    answer: Annotated[Path, Argument(help="The file that the operator sent back.")],
    folder: Annotated[Path, Option("--identity", help="The folder of your request.")],
) -> None:
    """Partner: check the operator's answer and put it beside your key, also when renewing."""
    from securesplit.core.tls import enrolment

    identity = enrolment.install(answer, folder)
    print(f"Installed {_describe(identity.certificate)}.")
    print(_authority_line(identity.authority))
    print("Next, compare that fingerprint with the operator by phone or in person.")
    print(f"Then connect with --identity {folder}. A running process takes it up by itself.")


@certs.command()
def join(
    invitation: Annotated[Path, Argument(help="The file that `securesplit invite` wrote.")],
    folder: Annotated[
        Path | None, Option("--identity", help="A new folder; by default beside the file.")
    ] = None,
    server: Server = None,
) -> None:
    """Partner or caller: make a key, and get its certificate with an invitation."""
    from securesplit.client.joining import joined

    folder = joined(invitation, folder, False, None, server, 0)[0]
    show(folder)
    print(f"Next, connect with --identity {folder}.")


@certs.command()
def renew(
    folder: Annotated[Path, Option("--identity", help="A folder that came of an invitation.")],
    server: Server = None,
) -> None:
    """Renew now what would renew itself later. A partner or a caller needs --server."""
    from securesplit.client.joining import renew
    from securesplit.core.files import claimed
    from securesplit.core.tls.identity import Identity
    from securesplit.core.tls.issuer import Issuer
    from securesplit.proto.channel import addresses

    identity = Identity.load(folder, None)
    if identity.role != "server" and not server:
        raise InputError(f"A {identity.role}'s certificate is renewed by the server. Add --server.")
    with claimed(folder):
        if identity.role == "server":
            Issuer.load(folder).renew_server()
        else:
            renew(identity, addresses(server or ""))
    print(f"Renewed {_describe(identity.refresh())}. A running process takes it up by itself.")


@certs.command()
def revoke(
    who: Annotated[str, Argument(help="A name, or one serial or invitation's number from `show`.")],
    folder: Annotated[
        Path | None, Option("--authority", help="The authority's folder, for what it has signed.")
    ] = None,
    server: Annotated[
        Path | None, Option(help="The server's identity folder, to put the new list in.")
    ] = None,
) -> None:
    """Operator: revoke certificates and invitations. A running server needs no restart."""
    from securesplit.core.tls.authority import Authority
    from securesplit.core.tls.certificates import ISSUER_REVOKED, REVOKED, holder
    from securesplit.core.tls.issuer import Issuer

    signer = Authority.load(folder) if folder else None
    issuer = Issuer.load(server) if server and Issuer.is_in(server) else None
    if issuer and (invited := issuer.find(who)):
        issuer.revoke(invited)
        for each in invited:
            print(f"Revoked {_describe_invited(each)}, with every certificate that came of it.")
        print(f"A server that uses {server} now refuses them.")
        print(f"A replica with a copy of that folder needs the new {ISSUER_REVOKED}.")
        if not signer:
            print(f"If you also signed a certificate for {who} by hand, add --authority.")
        if not (signer and signer.find(who)):
            return
    if not signer:
        raise InputError(
            f"Found no invitation for {who!r}. Give --server the folder in which it was made, or "
            "--authority for the server's certificate or one that was signed by hand."
        )
    revoked = signer.revoke(who, [server] if server else [])
    for certificate in revoked:
        print(f"Revoked {_describe(certificate)}.")
    listed = signer.folder / REVOKED
    if server:
        print(f"A server that uses {server} now refuses them.")
    else:
        print(f"Not in force yet. Next, copy {listed} into the server's identity folder.")
        print(f"If you also invited {who}, revoke that with --server.")
    if any(holder(certificate, "It").role in ("server", "issuer") for certificate in revoked):
        print(f"Next, have every partner and caller put {listed} in its identity folder.")
        print("Until they do, whoever has the old key can pose as the server to them.")


@certs.command()
def show(folder: Annotated[Path, Argument(help="An identity's or an authority's folder.")]) -> None:
    """Check an identity, and list a server's invitations or what an authority has issued."""
    from securesplit.core.tls.authority import AUTHORITY_KEY, Authority
    from securesplit.core.tls.identity import Identity
    from securesplit.core.tls.issuer import Issuer

    if (folder / AUTHORITY_KEY).exists():
        signer = Authority.load(folder)
        revoked = signer.revoked()
        for each in signer.issued():
            print(_describe(each) + (", REVOKED" if each.serial_number in revoked else ""))
        print(_authority_line(signer.certificate))
        return
    identity = Identity.load(folder, None)
    print(_describe(identity.certificate))
    if Issuer.is_in(folder):
        issuer = Issuer.load(folder)
        revoked = issuer.revoked()
        for invited in issuer.invited():
            print(_describe_invited(invited) + (", REVOKED" if invited.number in revoked else ""))
    print(_authority_line(identity.authority))


def _describe(certificate: "x509.Certificate") -> str:
    from securesplit.core.tls.certificates import holder, hosts, invitation_number, serial, when

    owner, number = holder(certificate, "A certificate"), invitation_number(certificate)
    where = f" at {', '.join(hosts(certificate))}" if owner.role == "server" else ""
    known_by = f"invitation {number:x}" if number else f"serial {serial(certificate)}"
    return (
        f"{owner.name} (role {owner.role}{where}), until {when(certificate.not_valid_after_utc)}, "
        f"{known_by}"
    )


def _describe_invited(invited: "Invited") -> str:
    from securesplit.core.tls.certificates import when

    state = "used" if invited.used else f"unused, open until {when(invited.expires)}"
    owner = invited.owner
    return f"invitation {invited.number:x} for {owner.name} (role {owner.role}, {state})"


def _authority_line(certificate: "x509.Certificate") -> str:
    from securesplit.core.tls.certificates import fingerprint

    return f"Authority's fingerprint: {fingerprint(certificate)}"
