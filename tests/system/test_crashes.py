"""Signals, full disks and taken ports, on real processes."""

import resource
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil
import pytest
import torch
from support import processes_naming, wait_until, write_lender
from support.deployment import Deployment, lender, steps_of, undisturbed, weights
from support.forked import Forked, ForkedCluster
from support.killing import INTERVAL, checkpoints, kill_run

import securesplit
from securesplit.core.errors import RunError
from securesplit.core.storage.checkpoints import step_of
from securesplit.lab.chaos.backend import with_tripwire
from securesplit.lab.chaos_tripwire import Tripwire, held_file, hold_file
from securesplit.lab.local.folders import party_folder
from securesplit.lab.local.process import SERVER

WAIT = 120


# Seeds 0 and 3 aim at a save, of the server and of a client; 2 and 3 stop early.
@pytest.mark.parametrize(
    ("seed", "defense"), [*((seed, "quorum") for seed in range(4)), (4, "securesplit")]
)
def test_a_kill_at_a_random_moment_changes_nothing(seed, defense):
    outcome = kill_run(seed, defense)
    assert outcome.identical and outcome.repeated <= INTERVAL, outcome


class Held(ForkedCluster):
    """A cluster whose server waits before a step until it is let go."""

    def __init__(self, job, folder, step):
        job = with_tripwire(job, Tripwire.__module__, folder)
        super().__init__(job, folder / "run", folder, None)
        self.hold, self.held = hold_file(folder, step), held_file(folder, step)
        self.hold.touch()

    def run_to_the_hold(self):
        self.start_all()
        wait_until(lambda: self.held.exists() or self.processes[SERVER].exit_code is not None)
        assert self.held.exists(), self.processes[SERVER].output


def test_a_server_killed_at_step_120_takes_everyone_back_to_100(tmp_path):
    job = lender(tmp_path, {"train.epochs": 10, "recovery.checkpoint_steps": 50})
    with Held(job, tmp_path, 120) as cluster:
        cluster.run_to_the_hold()
        cluster.processes[SERVER].popen.kill()
        cluster.processes[SERVER].wait(WAIT)
        cluster.hold.unlink()
        # What a kill during the next save would have left.
        folder = tmp_path / "run" / "server" / "checkpoints"
        torn = folder / ".00000150-0123abcd.safetensors.partial"
        torn.write_bytes(max(folder.iterdir()).read_bytes()[:1000])
        cluster.start(SERVER)
        cluster.wait()
    for process in cluster.processes.values():
        assert "Back at the checkpoint of step 100." in process.output
    assert torch.equal(weights(tmp_path / "run"), undisturbed(job, tmp_path / "reference"))


@pytest.mark.skipif(sys.platform != "linux", reason="limits another process's files")
@pytest.mark.parametrize("victim", [SERVER, "telco"])
def test_a_full_disk_during_a_save_leaves_the_last_checkpoint(tmp_path, victim):
    job = lender(tmp_path, {"model.bottom": [512], "model.top": [512], "recovery.policy": "stop"})
    run = tmp_path / "run"
    folder = run / "server" if victim == SERVER else party_folder(run, victim)
    with Held(job, tmp_path, 15) as cluster:
        cluster.run_to_the_hold()
        before, process = checkpoints(folder), cluster.processes[victim]
        # Room for the logs, but for half a checkpoint only.
        room = max(folder.glob("checkpoints/*")).stat().st_size // 2
        resource.prlimit(process.popen.pid, resource.RLIMIT_FSIZE, (room, room))
        cluster.hold.unlink()
        assert all(one.wait(WAIT) and one.exit_code == 1 for one in cluster.processes.values())
        assert f"Could not write {folder / 'checkpoints'}" in process.output
        assert "What was saved before is intact" in process.output
        assert not any("Traceback" in one.output for one in cluster.processes.values())
        assert sorted(path.stem for path in (folder / "checkpoints").iterdir()) == before
        cluster.start_all()
        cluster.wait()
    assert steps_of(run, "rollback") == [10]
    assert torch.equal(weights(run), undisturbed(job, tmp_path / "reference"))


def test_a_second_server_on_the_port_refuses_and_the_first_keeps_its_clients(tmp_path):
    with Held(lender(tmp_path), tmp_path, 15) as cluster:
        cluster.run_to_the_hold()
        flags = [f"--listen={cluster.address}", f"--out={tmp_path / 'second'}", "--insecure"]
        second = Forked("", ["server", str(tmp_path / "job.yaml"), *flags], tmp_path / "log", 1)
        assert second.wait(WAIT) and second.exit_code == 2
        assert cluster.address in second.output and "--listen" in second.output
        assert not (tmp_path / "second").exists()
        cluster.hold.unlink()
        cluster.wait()
    assert steps_of(tmp_path / "run", "fault") == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill"])
def test_ending_run_saves_and_leaves_no_process(tmp_path, start, cold, monkeypatch, number):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    endless = {"train": {"epochs": 100_000}, "recovery": {"checkpoint_steps": 10**9}}
    job, run = write_lender(tmp_path, matching="plain", **endless), tmp_path / "run"
    launcher = start("run", job, "--out", run)
    wait_until(lambda: steps_of(run, "step") or launcher.poll() is not None)
    lines = [" ".join(child.cmdline()) for child in psutil.Process(launcher.pid).children()]
    for role in ("child server ", "--name=bank ", "--name=telco "):
        assert sum(role in line for line in lines) == 1, lines
    launcher.send_signal(number)
    if number == signal.SIGINT:
        assert "--resume" in launcher.finish(1)
        assert not processes_naming(run) and not list(tmp_path.glob("securesplit-*"))
    wait_until(lambda: not processes_naming(run))
    newest = checkpoints(run / "server")[-1]
    assert step_of(newest) == len(steps_of(run, "step")) > 0
    assert all(checkpoints(party_folder(run, name))[-1] == newest for name in ("bank", "telco"))
    assert steps_of(run, "fault") == []


def test_kept_parties_outlast_a_stop_of_the_server(tmp_path):
    class Keeping(Held):
        def _server_arguments(self):
            return [*super()._server_arguments(), "--keep-parties"]

    job = lender(tmp_path)
    with Keeping(job, tmp_path, 25) as cluster:
        cluster.run_to_the_hold()
        server = cluster.processes[SERVER]
        server.popen.terminate()
        cluster.hold.unlink()
        assert server.wait(WAIT) and server.exit_code == 1
        cluster.start(SERVER)
        cluster.wait()
    assert steps_of(tmp_path / "run", "rollback") in ([25], [26])
    assert steps_of(tmp_path / "run", "fault") == []
    assert torch.equal(weights(tmp_path / "run"), undisturbed(job, tmp_path / "reference"))


def test_a_program_that_holds_a_connection_can_launch_a_run(tmp_path):
    job = lender(tmp_path)
    with Deployment(job, tmp_path) as here, here.endpoint("bank").channel() as channel:
        server = here.server()
        grpc.channel_ready_future(channel).result(WAIT)
        with ThreadPoolExecutor(1) as worker:
            values = job.model_dump(mode="json")
            worker.submit(securesplit.run, values, tmp_path / "launched", quiet=True).result(300)
        grpc.channel_ready_future(channel).result(WAIT)
    assert isinstance(server.exception(), RunError)
    assert torch.equal(weights(tmp_path / "launched"), undisturbed(job, tmp_path / "reference"))
