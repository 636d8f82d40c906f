import json
import os
import shutil
import subprocess
import sys
import zipfile

from support import MAKE, ROOT

from securesplit.proto.generate import generate

PACKAGES = ["attacks", "client", "core", "defenses", "fed", "lab", "proto", "server"]


def test_the_generated_protobuf_code_is_current(tmp_path):
    generate(ROOT / "proto", tmp_path)
    fresh = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert fresh == {path.name: path.read_text() for path in ROOT.glob("proto/*_pb2*")}, (
        "make proto"
    )


def test_a_wheel_holds_every_module_under_one_name_and_runs_the_demo(tmp_path):
    source = tmp_path / "source"
    for folder in ("app", *PACKAGES):
        shutil.copytree(
            ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__")
        )
    for file in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, source)
    expected = {
        f"securesplit/{path.relative_to(source).as_posix().removeprefix('app/')}"
        for path in source.glob("*/**/*.*")
    }
    build = [
        sys.executable,
        "-m",
        "build",
        "--wheel",
        "--no-isolation",
        "--outdir",
        tmp_path,
        source,
    ]
    subprocess.run(build, check=True, capture_output=True, timeout=200)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected
        wheel.extractall(tmp_path / "site")

    def output(*arguments):
        variables = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
        done = subprocess.run(
            arguments,
            env=variables,
            cwd=source,
            capture_output=True,
            text=True,
            timeout=550,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    where = output(sys.executable, "-c", "import securesplit; print(securesplit.__file__)")
    assert where.startswith(str(tmp_path / "site"))
    assert "Honest blocks dropped" in output(*MAKE, "demo")
    (demo,) = source.glob("runs/demo-*")
    bare, filtered, guarded = (
        json.loads((demo / name / "result.json").read_text())
        for name in ("none", "securesplit", "quorum")
    )
    assert bare["attack"]["asr"] >= 0.8
    assert filtered["attack"]["asr"] <= 0.1 and guarded["attack"]["asr"] <= 0.1
    # Layouts differ between processors, and the accuracy on 360 rows moves by .015 with them.
    assert filtered["accuracy"] >= bare["accuracy"] - 0.05
    assert filtered["detection"]["honest_dropped"] <= 0.25
    assert [finding["party"] for finding in guarded["blamed"]] == ["p3"]
