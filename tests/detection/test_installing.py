"""The installed package, away from the checkout."""

import os
import shutil
import subprocess
import sys

import pytest

import detection
from tests.builders import ROOT, flags, small_overrides

PIP = [sys.executable, "-m", "pip"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]


def run(*line, **options):
    return subprocess.run([str(each) for each in line], capture_output=True, text=True, **options)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A git repository of the working tree."""
    copy = tmp_path_factory.mktemp("source")
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).stdout.splitlines():
        if (ROOT / name).exists():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "Copy"]):
        run("git", *arguments, cwd=copy, check=True)
    return copy


def install(package, site):
    """Returns the files of our packages, with their content."""
    run(*PIP, "install", *OFFLINE, "--no-compile", "--target", site, package, check=True)
    files = [each for each in site.rglob("*") if each.is_file() and ".dist-info" not in str(each)]
    return {each.relative_to(site): each.read_bytes() for each in files}


@pytest.mark.slow
def test_a_wheel_installs_what_git_does_and_trains_beside_a_users_own_configs(
    source, shapes, tmp_path
):
    run(*PIP, "wheel", *OFFLINE, "-w", tmp_path, source, check=True)
    (wheel,) = tmp_path.glob("*.whl")
    assert install(wheel, tmp_path / "site") == install(f"git+{source.as_uri()}", tmp_path / "git")
    work = tmp_path / "work"
    (work / "configs").mkdir(parents=True)
    (work / "configs/__init__.py").touch()
    (work / "configs/mine.yaml").write_text("extends: retinanet.yaml")
    options = {"cwd": work, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    settings = flags([*small_overrides("retinanet.yaml"), "train.total_steps=1"])
    arguments = ["train", "--config", "configs/mine.yaml", "--data", shapes, *settings]
    result = run(tmp_path / "site/bin/detection", *arguments, **options)
    assert result.returncode == 0, result.stderr
    assert list(work.glob("runs/*/model/weights.safetensors"))
    assert list(work.glob("runs/*/report.html"))


@pytest.mark.parametrize(
    ("name", "clashes"),
    [("dataloader.py", True), ("configs/__init__.py", True), ("configs/mine.yaml", False)],
)
def test_a_script_is_told_which_of_its_files_hides_one_of_ours(name, clashes, tmp_path):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).touch()
    (tmp_path / "script.py").write_text(
        "import sys, detection\n"
        "detection.load_params('retinanet.yaml')\n"
        "assert 'tensorflow' not in sys.modules"
    )
    result = run(sys.executable, tmp_path / "script.py", env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert result.returncode == clashes
    assert (f"{tmp_path / name} hides" in result.stderr) == clashes


def test_every_public_name_can_be_imported():
    assert all(getattr(detection, name) for name in detection.__all__)
