"""Text and images in whole runs, starting with those of their page in the manual."""

import re
import runpy
import shlex

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from support import ROOT, read_csv, write_csv
from typer.testing import CliRunner

import securesplit
from securesplit.cli import app
from securesplit.client.hook import Hook
from securesplit.client.privacy.page import summary, write_findings
from securesplit.client.settings import PartySettings
from securesplit.client.vertical.exposure import audit
from securesplit.client.vertical.live import LiveParty
from securesplit.core.config.job import Job
from securesplit.core.config.sides import PartyConfig
from securesplit.core.errors import InputError
from securesplit.core.inputs.features import read_features
from securesplit.server.training.result import read_result


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("insurer"))
        runpy.run_path(ROOT / "examples/insurer/write_tables.py", run_name="__main__")
    (folder / "examples").symlink_to(ROOT / "examples")
    return folder


@pytest.fixture
def follow(files, monkeypatch):
    """Runs a section's commands on its job, in this process, which has done the imports."""

    def run(heading):
        page = (ROOT / "docs/how-to/text-and-images.md").read_text()
        section = page.split(f"\n## {heading}\n")[1]
        job, commands = re.findall(r"```(?:sh|yaml)\n(.*?)```", section, re.DOTALL)[:2]
        monkeypatch.chdir(files)
        (files / "job.yaml").write_text(job)
        for line in commands.splitlines():
            done = CliRunner().invoke(app, shlex.split(line)[1:], catch_exceptions=False)
            assert done.exit_code == 0, done.output

    return run


def test_a_score_learns_from_text_and_names_the_column(follow, files):
    follow("Text")
    assert read_result(files / "notes")["auc"] > 0.8
    assert any("desk: note" in row["reasons"] for row in read_csv(files / "answers.csv"))


def test_a_network_learns_from_images_beside_a_table(follow, files):
    follow("Images")
    without = read_result(files / "photos-too")["worth"]
    assert without["garage"]["auc"] > 0.8 and without["desk"]["auc"] > 0.6
    new = {name: files / f"new-{name}.csv" for name in ("desk", "garage")}
    answers = securesplit.predict(files / "photos-too", new)
    assert len(answers) == 20 and not {row.status for row in answers} & {"partial", "error"}


def test_an_encoder_from_the_model_hub_learns_from_the_images(follow, files):
    try:
        hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    except Exception as error:
        pytest.skip(f"the model hub cannot be reached: {error}")
    follow("A pretrained encoder")
    assert read_result(files / "pretrained")["worth"]["desk"]["auc"] > 0.62


def train(files, out, kind, desk, labels=None, **more):
    job = {
        "format": 2,
        "labels": {
            "path": files / "claims.csv",
            "id": "claim",
            "column": "written_off",
            **(labels or {}),
        },
        "parties": {"desk": {"path": files / "desk.csv", "id": "claim"} | desk},
        "model": {"kind": kind, "bottom": [16], "top": [16]} if kind == "network" else {},
        "train": {"epochs": 5, "learning_rate": 0.01} if kind == "network" else {},
        "privacy": {"label_epsilon": None},
        "matching": "plain",
        "defenses": [],
    }
    return securesplit.run(job, out, in_process=True, quiet=True, **more)


def test_the_audit_has_no_figure_for_text_and_says_so(files, tmp_path):
    desk = {"text": ["note"], "read": {"ignore": ["car_age"]}}
    assert train(files, tmp_path / "run", "network", desk)["auc"] > 0.75
    findings = audit(tmp_path / "run/parties/desk", files / "desk.csv")
    assert (findings["columns"], findings["texts"]) == ({}, ["note"])
    page = write_findings(tmp_path / "audit.json", findings).read_text()
    assert all("no figure for the text" in one for one in (page, summary(findings)[-1]))


@pytest.mark.parametrize(("kind", "cap"), [("scores", 0.9), ("network", {"car_age": 0.9})])
def test_a_cap_leaves_the_text_out(files, tmp_path, kind, cap):
    train(files, tmp_path / "run", kind, {"text": ["note"], "max_exposure": cap})
    rows = [(row["claim"], row["car_age"], "towed away") for row in read_csv(files / "desk.csv")]
    changed = write_csv(tmp_path / "desk.csv", ["claim", "car_age", "note"], rows)
    first, second = (
        [row.probability for row in securesplit.predict(tmp_path / "run", {"desk": one})]
        for one in (files / "desk.csv", changed)
    )
    assert first == second and len(set(first)) > 10


def test_the_label_holder_learns_from_its_own_text_and_so_do_the_baselines(files, tmp_path):
    pairs = zip(read_csv(files / "claims.csv"), read_csv(files / "desk.csv"), strict=True)
    rows = [(*claim.values(), desk["note"]) for claim, desk in pairs]
    path = write_csv(tmp_path / "claims.csv", ["claim", "written_off", "note"], rows)
    labels, desk = {"path": path, "text": ["note"]}, {"read": {"ignore": ["note"]}}
    with pytest.raises(InputError, match=r"Add it to labels\.features"):
        train(files, tmp_path / "run", "network", desk, labels)
    labels["features"] = ["note"]
    result = train(files, tmp_path / "run", "network", desk, labels, baselines=True)
    figures = [result["alone"], *map(result["baselines"].get, ("pooled", "scores"))]
    assert min(one["auc"] for one in figures) > 0.75


def test_quorum_does_not_blame_a_network_for_learning_a_telling_phrase(tmp_path):
    random = np.random.default_rng(1)
    classes = random.integers(3, size=1200)
    telling = (classes == 1) & (random.random(1200) < 0.5)
    rows = [(n, "card was stolen" * one, f"desk {n % 9}") for n, one in enumerate(telling.tolist())]
    notes = write_csv(tmp_path / "desk.csv", ["id", "note", "from"], rows)
    labels = write_csv(tmp_path / "labels.csv", ["id", "y"], enumerate(classes))
    job = {
        "labels": {"path": labels, "id": "id", "column": "y"},
        "parties": {"desk": {"path": notes, "id": "id", "text": ["note", "from"]}},
        "train": {"epochs": 3},
        "matching": "plain",
        "defenses": ["quorum"],
    }
    result = securesplit.run(job, tmp_path / "run", in_process=True, quiet=True)
    assert result["accuracy"] > 0.42 and not result["blamed"]


def test_images_make_a_network_of_patches_the_default():
    labels = {"path": "claims.csv", "id": "claim", "column": "written_off"}
    job = Job.parse({"format": 2, "labels": labels, "parties": {"a": {"images": "photo"}}}, "")
    assert (job.model.kind, job.model.architecture) == ("network", "patches")


def test_images_are_not_looked_up_live(tmp_path):
    own = PartyConfig(database="garage.db", query="select 1", images="photo")
    with pytest.raises(InputError, match="Images are read at the start"):
        LiveParty(PartySettings("garage", own, tmp_path), Hook())


@pytest.mark.parametrize(
    ("cell", "problem"),
    [
        ("photos/none.png", "there is no image file .*none.png"),
        ("photos", "there is no image file"),
        ("x" * 5000, "there is no image file"),
        ("", "'photo' is empty"),
        ("desk.csv", "Cannot read the image .*desk.csv"),
    ],
    ids=["missing", "folder", "long", "empty", "unreadable"],
)
def test_a_bad_image_is_named_with_its_line(files, cell, problem):
    path = write_csv(files / "bad.csv", ["id", "photo"], [(1, "photos/1.png"), (2, cell)])
    with pytest.raises(InputError, match=f"bad.csv, line 3: {problem}"):
        read_features(PartyConfig(path=path, images="photo"))
