"""Text and images in whole runs. tests/docs/test_manual.py follows their page."""

import runpy

import pytest
from support import ROOT, read_csv, write_csv

import securesplit
from securesplit.client.privacy.page import summary, write_findings
from securesplit.client.vertical.exposure import audit
from securesplit.core.config.job import Job, PartyConfig
from securesplit.core.errors import InputError
from securesplit.core.inputs.features import read_features


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("insurer"))
        runpy.run_path(ROOT / "examples/insurer/write_tables.py", run_name="__main__")
    return folder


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


@pytest.mark.parametrize("kind", ["scores", "network"])
def test_the_audit_has_no_figure_for_text_and_says_so(files, tmp_path, kind):
    desk = {"text": ["note"], "read": {"ignore": ["car_age"]}}
    assert train(files, tmp_path / "run", kind, desk)["auc"] > 0.65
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
    assert min(one["auc"] for one in figures) > 0.65


def test_images_make_a_network_of_patches_the_default():
    labels = {"path": "claims.csv", "id": "claim", "column": "written_off"}
    job = Job.parse({"format": 2, "labels": labels, "parties": {"a": {"images": "photo"}}}, "")
    assert (job.model.kind, job.model.architecture) == ("network", "patches")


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
