"""A real gRPC server and real sessions under mutual TLS, on threads of the test's process."""

import asyncio
import contextlib
import threading
from concurrent.futures import Future

import torch

from securesplit.client.consent import Consent
from securesplit.client.hook import Hook
from securesplit.client.session import Session
from securesplit.client.settings import PartySettings
from securesplit.client.vertical.party import VerticalParty
from securesplit.core.config.loader import load_job
from securesplit.core.storage.checkpoints import Checkpoints, step_of
from securesplit.core.storage.state import load_state
from securesplit.core.tls.authority import issue_trial
from securesplit.core.tls.identity import Identity
from securesplit.lab.local.folders import party_folder, party_seed
from securesplit.lab.local.in_process import train_in_process
from securesplit.proto.dialing import Endpoint
from securesplit.server.coordinator import Coordinator
from securesplit.server.rpc.grpc_server import GrpcServer
from securesplit.server.stopping import StopRequest
from support import audit_events, free_address, wait_until, write_lender

# 420 training rows make 14 steps an epoch, and 56 steps in all.
STEPS = 56
SETTINGS = {"train.epochs": 4, "matching": "plain", "recovery.checkpoint_steps": 10}


def lender(folder, settings=(), rows=600):
    return load_job(write_lender(folder, rows), SETTINGS | dict(settings))


def weights(run):
    """Every weight of a finished local run, in one vector."""
    models = [load_state(run / "server" / "model.safetensors", "server's model")["top"]]
    for path in sorted(run.glob("parties/*/model.safetensors")):
        models.append(load_state(path, "party's model")["weights"])
    return torch.cat([model[name].flatten() for model in models for name in sorted(model)])


def undisturbed(job, run):
    train_in_process(job, run, {})
    return weights(run)


def faults(run):
    return [(entry["party"], entry["step"], entry["fault"]) for entry in audit_events(run, "fault")]


def steps_of(run, kind):
    return [entry["step"] for entry in audit_events(run, kind)]


def saved_steps(folder):
    return [step_of(name) for name in Checkpoints(folder, "").names()]


def checkpoint_files(folder):
    return sorted(folder.glob("checkpoints/*.safetensors"))


class Crash(Exception):
    """Ends a client's thread with no goodbye, as a killed process would."""


def crash():
    raise Crash


class At(Hook):
    """An honest party that does something as it is asked for a step, the first time only."""

    def __init__(self, step, action=crash):
        self.step, self.action = step, action

    def train(self, rows, step, epoch):
        if step == self.step:
            self.step = None
            self.action()
        return super().train(rows, step, epoch)


class Deployment(contextlib.AbstractContextManager):
    def __init__(self, job, folder):
        self.job = job
        self.run = folder / "run"
        self.address = free_address()
        self.certificates = folder / "certificates"
        issue_trial(self.certificates, job.party_names, ["127.0.0.1"])
        self.stop = StopRequest()
        self._threads, self._cancels = [], []

    def __exit__(self, *_):
        self.stop.make()
        for cancel in self._cancels:
            with contextlib.suppress(RuntimeError):  # Its loop has ended already.
                cancel()
        for thread in self._threads:
            thread.join(60)
            assert not thread.is_alive()

    def endpoint(self, name):
        return Endpoint(self.address, Identity.load(self.certificates / "parties" / name, "party"))

    def server(self, **recovery):
        """Start the server, or start it again. Returns the future of its result."""
        changed = self.job.recovery.model_copy(update=recovery)
        job = self.job.model_copy(update={"recovery": changed})
        self.stop = StopRequest()
        self.run.mkdir(exist_ok=True)
        coordinator = Coordinator(job, self.run, job.train.seed, self.stop)
        self.admission = coordinator.admission
        listener = GrpcServer(self.address, Identity.load(self.certificates / "server", "server"))
        listening = threading.Event()

        def work():
            with listener.listening([coordinator.admission]):
                listening.set()
                return coordinator.run()

        outcome = self._spawn(work)
        wait_until(lambda: listening.is_set() or outcome.done())
        return outcome

    def party(self, name, hook=None, folder=None):
        settings = PartySettings(
            name=name,
            own=self.job.parties[name].model_copy(update={"reasons": False}),
            folder=folder or party_folder(self.run, name),
            seed=party_seed(self.job, name),
            device="cpu",
            consent=Consent(allow_plain_ids=True),
        )
        settings.folder.mkdir(parents=True, exist_ok=True)
        return VerticalParty(settings, hook or Hook())

    def client(self, name, hook=None, folder=None, connect_seconds=120):
        """Start a client, or start it again. Returns the future of its end."""
        session = Session(self.endpoint(name), connect_seconds)
        if hasattr(hook, "attach"):
            hook.attach(session)
        party = self.party(name, hook, folder)
        started = threading.Event()

        async def take_part():
            loop, task = asyncio.get_running_loop(), asyncio.current_task()
            self._cancels.append(lambda: loop.call_soon_threadsafe(task.cancel))
            started.set()
            await session.take_part(party)

        outcome = self._spawn(lambda: asyncio.run(take_part()))
        started.wait(60)
        return outcome

    def _spawn(self, work):
        outcome = Future()

        def report():
            try:
                outcome.set_result(work())
            except BaseException as error:
                outcome.set_exception(error)

        self._threads.append(threading.Thread(target=report, daemon=True))
        self._threads[-1].start()
        return outcome
