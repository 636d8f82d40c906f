"""A whole run in one process, over the in-memory transport."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from securesplit.client.consent import Consent
from securesplit.client.hook import Hook
from securesplit.client.horizontal.party import HorizontalParty
from securesplit.client.participant import Participant
from securesplit.client.settings import PartySettings
from securesplit.client.vertical.party import VerticalParty
from securesplit.core.config.job import FED_SERVER, Job
from securesplit.core.errors import InputError
from securesplit.core.files import claimed
from securesplit.core.inputs.features import Features
from securesplit.fed.aggregation import FedServer
from securesplit.lab.local.folders import party_folder, party_seed
from securesplit.lab.local.keys import keyrings
from securesplit.server.coordinator import Coordinator
from securesplit.server.parties.admission import AdmissionQueue
from securesplit.server.parties.link import MemoryLink
from securesplit.server.stopping import StopRequest
from securesplit.server.training.result import Result
from securesplit.server.vertical.earlier import EarlierRun


def connect(party: Participant, admission: AdmissionQueue) -> MemoryLink:
    """The handshake, without a wire."""
    link = MemoryLink(party.hello(), party.handle)
    link.goodbye = admission.refusal(link.hello)
    if link.goodbye is None:
        party.handle(admission.welcome)
    elif link.goodbye.outcome == "refused":
        raise InputError(f"{party.name}: {link.goodbye.reason}")
    return link


def train_in_process(
    job: Job,
    run: Path,
    hooks: Mapping[str, Hook],
    features: Mapping[str, Features] = {},
    pause_epoch: int | None = None,
    earlier: EarlierRun | None = None,
) -> None:
    """A party without a hook is honest, and one without features reads its file."""
    stop = StopRequest()
    with claimed(run), stop.on_signals():
        coordinator = Coordinator(job.for_server(), run, job.train.seed, stop, earlier)
        coordinator.pause_epoch = pause_epoch
        if Result.is_in(run):
            return
        links = {}
        new = {
            name: one
            for name, one in job.parties.items()
            if not earlier or name not in earlier.parties
        }
        for member in _members(job.model_copy(update={"parties": new}), run, hooks, features):
            links[member] = connect(member, coordinator.admission)
            if not links[member].goodbye:
                coordinator.admission.enter(links[member])
        coordinator.run()
    for party, link in links.items():
        if link.goodbye and link.goodbye.outcome == "excluded":
            party.excluded()


def _members(
    job: Job, run: Path, hooks: Mapping[str, Hook], features: Mapping[str, Features]
) -> Iterator[Participant]:
    rings = keyrings(job) if job.horizontal else {}
    for name, source in job.parties.items():
        settings = PartySettings(
            name=name,
            own=source,
            folder=party_folder(run, name),
            id_setting=f"parties.{name}.id",
            seed=party_seed(job, name),
            device=job.device,
            consent=Consent(allow_plain_ids=True),
            record=False,
            mode=job.mode,
        )
        hook = hooks.get(name) or Hook()
        if not job.horizontal:
            yield VerticalParty(settings, hook, features.get(name))
        else:
            yield HorizontalParty(settings, hook, rings[name])
    if job.mode == "splitfed":
        folder, seed = party_folder(run, FED_SERVER), party_seed(job, FED_SERVER)
        yield FedServer(job, folder, rings[FED_SERVER], seed)
