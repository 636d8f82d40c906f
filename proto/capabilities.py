"""What a run needs of its clients beyond protocol 1, and whether two ends can work together.

A reader ignores fields that it does not know, so an older client would take a new kind of job
for an ordinary one. `Hello` therefore lists what a client supports, `Welcome` what the run
requires, and the server refuses a client that lacks any of it.
"""

from securesplit.proto.messages import PROTOCOL, Hello, Welcome, quotable

SCORES, PATCHES, FISHER, BLIND = "scores", "patches", "fisher", "blind"
# Never required: a party that lists it is shown that the server has matched the rows it names.
PROOFS = "proofs"
NORMALIZE = "normalize"
SUPPORTED = (SCORES, PATCHES, FISHER, BLIND, PROOFS, NORMALIZE)
# Never required: a party lists it only if its owner lets it name columns, or describe its ids.
REASONS, SHAPES = "reasons", "shapes"
# Never required: a party lists it only if it holds events, and so asks for its rows' times.
EVENTS = "events"
# Never required: a serving party lists it to be sent ids as they are, in place of matching them.
LOOKUP = "lookup"


def mismatch(hello: Hello, welcome: Welcome) -> str | None:
    """Why this client cannot take part in this run, in words that suit either side."""
    if hello.protocol != welcome.protocol:
        return version_mismatch(hello.protocol, welcome.protocol)
    if missing := [name for name in welcome.requires if name not in hello.supports]:
        names = quotable(", ".join(missing), 200)
        return f"The run needs what the client does not support: {names}. Upgrade the client."
    if hello.purpose != "preview" and hello.mode != welcome.mode:
        server, client = (quotable(one.mode, 20) or "vertical" for one in (welcome, hello))
        return f"The server runs the mode '{server}', and the client '{client}'. Check --mode."
    if hello.purpose != "preview" and hello.id_rules != welcome.id_rules:
        return _other_rules(hello.id_rules, welcome.id_rules)
    return None


def rule_names(rules: tuple[str, ...], comma: str = ", ") -> str:
    """A peer's rules for ids, without their versions."""
    return quotable(comma.join(rule.partition("/")[0] for rule in rules), 100)


def _other_rules(client: tuple[str, ...], server: tuple[str, ...]) -> str:
    if rule_names(client) == rule_names(server):
        return "The two sides have different versions of the rules for ids. Upgrade the older one."
    flag = f"with --normalize {rule_names(server, ',')}" if server else "without --normalize"
    return (
        f"The server normalises ids by [{rule_names(server)}], and the client by "
        f"[{rule_names(client)}]. Start the client {flag}, or have the operator set "
        f"labels.normalize to [{rule_names(client)}] and start a new run."
    )


def version_mismatch(client: int, server: int = PROTOCOL) -> str:
    older = "server" if client > server else "client"
    return f"The client speaks protocol {client} and the server {server}. Upgrade the {older}."
