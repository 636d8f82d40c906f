"""How the engine merges and orders calls: real parties, whose answers the test lets through."""

import asyncio
import contextlib
import datetime
from concurrent.futures import Future

import numpy as np
import pytest
from support import read_csv, write_csv
from support.scoring import NETWORK, files_of, train, write_applicants

import securesplit
from securesplit import rollout
from securesplit.cli.refit import refit as refit_command
from securesplit.core import limits
from securesplit.core.config.loader import load_job
from securesplit.core.config.sides import LabelsConfig
from securesplit.core.inputs import tabular
from securesplit.core.reloading import ReloadRequest
from securesplit.core.tables.table import read_table
from securesplit.lab.local.predict import _serving_party
from securesplit.proto import messages as m
from securesplit.server.parties.link import MemoryLink
from securesplit.server.serving.front import Front, Refusal
from securesplit.server.serving.merging import Merger
from securesplit.server.serving.models import ServedModels
from securesplit.server.serving.own_columns import OwnColumns

QUIET_TELCO = {"parties.telco.reasons": False}
IDS = [f"c{number:05}" for number in range(300)]


@pytest.fixture(scope="module", params=["scores", "network"])
def trained(request, tmp_path_factory):
    job = write_applicants(tmp_path_factory.mktemp("engine"), len(IDS))
    train(job, run := job.with_name("run"), NETWORK if request.param == "network" else QUIET_TELCO)
    return job, run, {row.id: row for row in securesplit.predict(run, files_of(job))}


class GatedLink(MemoryLink):
    """Answers in turn, while its gate is open."""

    def __init__(self, party, welcome):
        super().__init__(party.hello(), party.handle)
        party.handle(welcome)
        self.gate, self._turn, self._tasks = asyncio.Event(), asyncio.Lock(), []
        self.gate.set()
        self.embeds = []

    def ask(self, messages, seconds, size):
        async def later():
            async with self._turn:
                await self.gate.wait()
                answer.set_result(self._handle(request))

        (request,), answer = messages, Future()
        self.embeds += [len(request.rows)] if isinstance(request, m.Embed) else []
        self._tasks.append(asyncio.create_task(later()))
        return answer


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


def served(scenario, trained, home=None, **settings):
    """Run `scenario(front, bank, telco)`."""
    job, run, _ = trained

    async def go():
        checked = load_job(job, {"recovery.serve_seconds": 100} | settings)
        models, links = ServedModels(checked, home or run, "test", ReloadRequest()), []
        for name in ("bank", "telco"):
            party = _serving_party(run, name, job.with_name(f"{name}.csv"), name == "bank")
            links.append(GatedLink(party, models.live.welcome))
            await models.live.engine.partners[name].admit(links[-1])
        async with asyncio.timeout(100):
            await scenario(Front(models), *links)

    asyncio.run(go())


def assert_right(rows, ids, due):
    assert [row.id for row in rows] == ids
    for row in rows:
        assert (row.status, row.reasons) == (due[row.id].status, due[row.id].reasons)
        assert row.probabilities == pytest.approx(due[row.id].probabilities, abs=1e-6)


@pytest.mark.parametrize("matching", ["plain", "private"])
def test_waiting_calls_share_a_request_and_nothing_else(trained, matching):
    async def scenario(front, bank, _):
        calls = [[id_] for id_ in IDS[:20]] + [IDS[5:9], [IDS[3]] * 2]
        good = asyncio.gather(*(front.predict(ids, {}) for ids in calls))
        odd = asyncio.gather(
            front.predict(["nobody", IDS[0]], {"age": [1e300, "-1e99"]}),
            front.predict([IDS[0]], {"age": ["old"]}),
            front.predict(["\ud800"], {}),
            return_exceptions=True,
        )
        for ids, reply in zip(calls, await good, strict=True):
            assert_right(reply.rows, ids, trained[2])
            assert {row.model for row in reply.rows} == {front.model}
        extreme, *refused = await odd
        assert [row.status == "error" for row in extreme.rows] == [True, False]
        assert [one.reason for one in refused] == ["invalid"] * 2
        assert bank.embeds[0] >= sum(map(len, calls))

    served(scenario, trained, matching=matching)


def test_a_small_call_passes_a_bulk_one_at_the_partner_too(trained):
    async def scenario(front, bank, telco):
        bank.gate.clear()
        many = (IDS * 17)[: limits.IDS_A_MESSAGE]
        bulk = asyncio.create_task(front.predict(many, {}))
        await until(lambda: bank.embeds)
        small = asyncio.create_task(front.predict(IDS[:1], {}))
        await until(lambda: len(bank.embeds) == 2 and sum(telco.embeds) > len(many))
        bank.gate.set()
        assert_right((await small).rows, IDS[:1], trained[2])
        assert bank.embeds[1] == 1 and not bulk.done()
        assert_right((await bulk).rows, many, trained[2])

    served(scenario, trained, **{"serving.monitor": False})


@pytest.mark.parametrize("alone", [False, True], ids=["error", "from its own columns"])
def test_a_deadline_is_met_with_what_has_come(trained, alone):
    async def scenario(front, bank, telco):
        bank.gate.clear()
        # More than may be in flight. On a busy machine the telco may be late for some as well.
        for id_ in IDS[:4]:
            while (row := (await front.predict([id_], {}, 0.1)).rows[0]).parties != ("bank",):
                assert row.parties == ("bank", "telco")
            assert row.status == "partial"
        assert len(bank.embeds) == 2 and front.ready()
        telco.gate.clear()
        young, old = (await front.predict(IDS[:2], {"age": [-2, 2]}, 0.05)).rows
        assert (young.status, young.parties) == ("partial" if alone else "error", ("bank", "telco"))
        assert young.probabilities != old.probabilities if alone else "late" in young.error
        bank.gate.set(), telco.gate.set()
        assert_right((await front.predict(IDS[4:6], {})).rows, IDS[4:6], trained[2])
        assert (await front.predict(["nobody"], {"age": [0]})).rows[0].status == "error"

    served(scenario, trained, **{"serving.without_partners": alone})


def test_bulk_calls_leave_places_and_a_stop_waits_for_calls(trained):
    async def call(front, ids):
        with front.place():
            return await front.predict(ids, {})

    async def scenario(front, bank, _):
        bank.gate.clear()
        calls = [asyncio.create_task(call(front, IDS[:40])) for _ in range(limits.BULK_CALLS)]
        calls.append(asyncio.create_task(call(front, IDS[:1])))
        await until(lambda: len(bank.embeds) == 2)
        with pytest.raises(Refusal, match="Too many"):
            await call(front, IDS[:40])
        stack = contextlib.AsyncExitStack()
        await stack.enter_async_context(front.draining(100))
        stopping = asyncio.create_task(stack.aclose())
        await until(lambda: not front.ready())
        with pytest.raises(Refusal, match="stopping"):
            await call(front, IDS[:1])
        assert not stopping.done()
        bank.gate.set()
        await asyncio.gather(stopping, *calls)

    served(scenario, trained)


@pytest.mark.parametrize("trained", ["scores"], indirect=True)
def test_a_refit_is_another_model_on_the_same_streams(trained, tmp_path):
    _, run, _ = trained
    home, refit = tmp_path / "home", tmp_path / "refit"
    refit_command(run, refit, ["telco"])
    rollout.add(home, run)

    async def scenario(front, bank, telco):
        first, models = front.model, front._models
        async with models.running():
            rollout.add(home, refit)
            await until(lambda: models.shadow)
            await front.predict(IDS[:9], {})
            await until(lambda: models.shadow.comparison.rows == 9)
            await asyncio.to_thread(rollout.switch, home, "shadow", 60, False)
            rollout.remove(home, run)
            await until(lambda: telco.closed)
            (row,) = (await front.predict(IDS[:1], {})).rows
            assert row.model.startswith(f"{first}-") and not bank.closed
            assert row.contributions.keys() == {"bank", "labels"} and row.status != "partial"

    served(scenario, trained, home)


def test_an_item_that_breaks_merged_work_fails_alone():
    async def inverses(numbers):
        return [1 / number for number in numbers]

    async def go():
        merger = Merger(inverses, 8)
        return await asyncio.gather(*map(merger.submit, (2, 0, 4)), return_exceptions=True)

    half, broken, quarter = asyncio.run(go())
    assert (half, type(broken), quarter) == (0.5, ZeroDivisionError, 0.25)


@pytest.mark.parametrize("style", ["network", "scores"])
@pytest.mark.parametrize("plain", [True, False], ids=["plain", "as people write"])
def test_a_callers_cell_means_what_it_does_in_the_label_file(tmp_path, monkeypatch, style, plain):
    def cells(row):
        day = datetime.datetime(1960, 1, 1) + datetime.timedelta(hours=int(random.integers(10**6)))
        amount = random.normal() * 10 ** random.integers(6)
        spelt = [f"{amount:.3f}", f"{amount:.0f}", f"{amount:.0e}", f"{amount:+.2E}", "", "-1"]
        days = [f"{day:%Y-%m-%d}", f"{day:%Y-%m-%dT%H:%M:%SZ}", str(day), ""]
        if not plain:
            spelt, days = [f" ${abs(amount):,.2f}", "n/a"], [f"{day:%d %b %Y}", "-"]
        return [row, *map(random.choice, (spelt, days, ["Plus ", "plus", "2.0", "2", "", "-1"]))]

    random = np.random.default_rng(0)
    path = write_csv(tmp_path / "l.csv", ["id", "limit", "born", "plan"], map(cells, range(200)))
    labels = LabelsConfig(path=path, id="id", column="y", read={"missing": ["-1"]})
    table = read_table(path, "id", labels.read)
    encoder = tabular.TableEncoder.fit(table, np.arange(200), style=style)
    given = {name.title(): [row[name] for row in read_csv(path)] for name in table.columns}
    if plain:
        monkeypatch.delattr(tabular, "table_of")
    inputs, _ = OwnColumns(encoder.state(), labels).inputs(table.ids, given)
    np.testing.assert_array_equal(inputs, encoder.encode(table))
