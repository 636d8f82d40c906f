"""Ids that each side spells in its own way, from training to serving and forgetting."""

import json
import re
import shlex
import subprocess
import sys

import numpy as np
import pytest
from support import ROOT, background, free_address, read_csv, write_csv
from support.deployment import Deployment
from support.serving import HttpCaller
from typer.testing import CliRunner

import securesplit
from securesplit.cli import app
from securesplit.client.vertical.party import VerticalParty
from securesplit.core.config.loader import load_job
from securesplit.core.files import read_json
from securesplit.core.tls.authority import issue_trial
from securesplit.proto import messages as m

ROWS = 300
# Among them are ("B1", 23) and ("B12", 3), which are two people.
PEOPLE = [("B12" if n % 2 else "B1", n // 2 + 1) for n in range(ROWS)]
SPELT = [f"{branch}|{account:05}" for branch, account in PEOPLE]


def cli(*arguments, code=0):
    done = CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)
    assert done.exit_code == code, done.output
    return done.output


def write_job(folder, **bank):
    """The labels pad their accounts, and the bank has small letters and stray spaces."""
    age, debt = np.random.default_rng(0).normal(size=(2, ROWS)).round(3)
    people = [*zip(PEOPLE, age, debt, strict=True)]
    labels = [(b, f"{a:05}", x, int(x + 2 * y > 0)) for (b, a), x, y in people]
    write_csv(folder / "labels.csv", ["branch", "account", "age", "late"], labels)
    accounts = [(a, f"\t{b.lower()} ", y) for (b, a), _, y in reversed(people)]
    write_csv(folder / "bank.csv", ["no", "office", "debt"], accounts)
    own = {"id": ["branch", "account"], "column": "late", "features": ["age"]}
    job = {
        "format": 2,
        "labels": {"path": "labels.csv", **own},
        "parties": {"bank": {"path": "bank.csv", "id": ["office", "no"], **bank}},
        "privacy": {"label_epsilon": None},
        "defenses": [],
        "serving": {"log": True},
    }
    (folder / "job.yaml").write_text(json.dumps(job))
    return folder / "job.yaml"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    job = write_job(tmp_path_factory.mktemp("ids"), normalize=["trim", "case", "zeros"])
    securesplit.run(job, job.with_name("run"), in_process=True, quiet=True)
    return job.parent


def test_ids_that_differ_in_case_padding_and_zeros_match_in_full(trained):
    result, run = read_json(trained / "run" / "result.json"), trained / "run"
    assert (result["rows"]["matched"], result["poor_overlaps"]) == ({"bank": ROWS}, [])
    # Only the right row of the bank's tells so much.
    assert result["auc"] > 0.95 > result["alone"]["auc"]
    assert {row["id"] for row in read_csv(run / "predictions.csv")} < set(SPELT)
    assert "clearly better" in cli("report", run)
    files = {name: trained / f"{name}.csv" for name in ("labels", "bank")}
    assert sorted(row.id for row in securesplit.predict(run, files)) == sorted(SPELT)


def test_a_caller_may_spell_an_id_in_any_way_and_gets_that_spelling_back(trained, tmp_path):
    run, address, web = trained / "run", free_address(), free_address()
    issue_trial(certs := tmp_path / "certs", ["bank"], ["127.0.0.1"])
    caller = ("--server", address, "--identity", certs / "caller")
    with background(tmp_path) as start:
        server = start(
            *("server", trained / "job.yaml", "--serve", "--out", run, "--listen", address),
            *("--http", web, "--identity", certs / "server"),
        )
        start(
            *("client", "--serve", "--server", address, "--name", "bank", "--id", "office,no"),
            *("--data", trained / "bank.csv", "--out", run / "parties" / "bank"),
            *("--identity", certs / "parties" / "bank"),
        )
        server.wait_for("is serving")
        server.wait_for("Answering HTTP")
        with securesplit.Client(address, identity=certs / "caller") as client:
            rows = client.predict([("B1", 23), " b1|0023", ("B12", 3), "B123", "0" * 600])
        with HttpCaller(web, certs / "caller") as http:
            rows += http.predict([["b1", "023"]])
        answers, ids = tmp_path / "answers.csv", ("--id", "branch,account")
        cli("predict", *caller, "--ids", trained / "labels.csv", *ids, "--out", answers)
    assert [row.id for row in rows] == ["B1|23", " b1|0023", "B12|3", "B123", "0" * 600, "b1|023"]
    assert [row.status == "error" for row in rows] == [False] * 3 + [True] * 2 + [False]
    chances = [row.probabilities.get("1") for row in rows]
    assert chances[0] == pytest.approx(chances[1]) == chances[5] != pytest.approx(chances[2])
    assert [row["id"] for row in read_csv(answers)] == SPELT

    outcomes = ("--outcomes", trained / "labels.csv", *ids, "--column", "late")
    for name, source in {"log": (), "file": ("--decisions", answers)}.items():
        cli("backtest", run, *outcomes, *source, "--out", tmp_path / f"{name}.json")
        assert read_json(tmp_path / f"{name}.json")["outcomes"] == ROWS

    def holding(folder):
        files = (one for one in folder.rglob("*") if one.suffix in (".json", ".jsonl", ".csv"))
        return {one.name for one in files if re.search(r"(?i)\bb1\|0*23\b", one.read_text())}

    assert {"rows.json", "sent.jsonl"} < holding(run) and holding(tmp_path) == {"answers.csv"}
    cli("forget", run / "parties" / "bank", "B1|0023")
    assert "sent.jsonl" not in holding(run)
    cli("forget", run, "--ids", write_csv(tmp_path / "gone.csv", "ab", [("B1", 23)]), "--id", "a,b")
    cli("forget", answers, "b1|23", "--normalize", "case,zeros")
    assert not holding(run) | holding(tmp_path) and len(read_csv(answers)) == ROWS - 1


def test_a_refit_may_not_change_the_rules_which_the_label_noise_goes_by(trained, tmp_path):
    job = write_job(tmp_path, normalize=["trim", "case", "numbers"])
    printed = cli("refit", trained / "run", "--job", job, "--out", tmp_path / "run", code=2)
    assert "labels.normalize changed" in printed


def test_no_overlap_is_explained_to_the_operator_and_to_no_partner(tmp_path):
    job = load_job(write_job(tmp_path, normalize=["trim"]), {"matching": "plain"})
    with Deployment(job, tmp_path) as deployment:
        server = deployment.server()
        deployment.job = job.with_id_rules(())
        assert "with --normalize trim" in str(deployment.client("bank").exception(60))
        deployment.job = job
        told, shown = (str(one.exception(60)) for one in (deployment.client("bank"), server))
    assert "0 ids are shared" in told and "99" not in told
    assert "'A99|99999' (50%)" in shown and "'a9|99' (30%)" in shown
    assert "labels.normalize: [trim, case, zeros]" in shown
    lines = (deployment.run / "parties" / "bank" / "sent.jsonl").read_text().splitlines()
    (sent,) = (one for one in map(json.loads, lines) if one["sent"] == "id shapes")
    assert sent["shapes"]["a9|99"] == 30


def test_a_partner_may_withhold_its_shapes_but_not_send_other_text(tmp_path, monkeypatch):
    job, settings = write_job(tmp_path), {"matching": "plain", "recovery.connect_seconds": 0.01}

    def refusal(**more):
        with pytest.raises(securesplit.SecureSplitError) as caught:
            securesplit.run(job, tmp_path / "run", overrides=settings | more, in_process=True)
        return str(caught.value)

    assert "its 300 ids are not described" in refusal(**{"parties.bank.id_shapes": False})
    assert "more columns than the other's" in refusal(**{"parties.bank.id": "debt,no,office"})
    honest = VerticalParty.handle
    words = m.IdShapes(("<b>Trust us</b>",), (100,))
    monkeypatch.setattr(
        VerticalParty,
        "handle",
        lambda party, asked: words if isinstance(asked, m.DescribeIds) else honest(party, asked),
    )
    assert "Trust" not in refusal()
    assert "sent id shapes that are none" in (tmp_path / "run" / "audit.jsonl").read_text()


def test_split_keeps_the_columns_of_an_id_apart(tmp_path):
    write_csv(table := tmp_path / "t.csv", "abxy", [("1|2", 3, 5, "no"), (1, "2|3", 6, "yes")])
    cli("split", table, "--id", "a,b", "--label", "y", "--parties", 1, "--out", tmp_path / "out")
    assert (tmp_path / "out" / "p0.csv").read_text() == "a,b,x\n1|2,3,5\n1,2|3,6\n"
    assert load_job(tmp_path / "out" / "job.yaml").parties["p0"].id == ("a", "b")


def test_the_how_to_finds_the_cause_and_mends_it(tmp_path, monkeypatch):
    page, printed = (ROOT / "docs/how-to/ids.md").read_text(), ""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    blocks = re.findall(r"```(\w*)\n(.*?)```", page, re.DOTALL)
    (tmp_path / "job.yaml").write_text(dict(blocks)["yaml"])
    for line in "".join(text for kind, text in blocks if kind == "sh").splitlines():
        program, *arguments = shlex.split(line)
        if program == "securesplit":
            printed += cli(*arguments)
        else:
            program = sys.executable if program == "python" else program
            subprocess.run([program, *arguments], check=True, timeout=60)
    warning = " ".join(dict(blocks)[""].split())
    poor, mended = (read_json(tmp_path / run / "result.json") for run in ("run-1", "run-2"))
    assert warning in poor["warnings"] and warning in " ".join(printed.split())
    assert warning.replace("'", "&#39;") in (tmp_path / "run-1" / "report.html").read_text()
    assert poor["poor_overlaps"][0]["party_shapes"] == {"a9999": 55, "A99999": 40, "a999": 5}
    assert (mended["rows"]["matched"], mended["poor_overlaps"]) == ({"telco": 1800}, [])
    assert "The ids look like '999|A99999' (100%)" in printed


def test_a_party_with_its_own_tensor_gives_its_ids_as_tuples(tmp_path):
    def settings(ids):
        keys = {"model": "torch.nn:Linear", "normalize": ["case", "zeros"], "out": tmp_path}
        return securesplit.Party(np.zeros((2, 1)), ids=ids, **keys)._settings

    assert settings([("B1", "023"), ("B12", 3)]).features().ids == ["b1|23", "b12|3"]
    with pytest.raises(securesplit.InputError, match=r"ids\[0\] and ids\[1\] are both 'b1\|23'"):
        settings([("B1", "023"), "b1|23"]).features()
