import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
FOLDERS = {"harness": "", "analysis": "analysis", "conf": "conf", "injectors": "injectors"}


def call(*command, **how):
    return subprocess.run([str(part) for part in command], check=True, stdout=subprocess.PIPE, text=True, **how).stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_outside_the_checkout_runs_the_main_job(tmp_path, small, source):
    project, site = tmp_path / "project", tmp_path / "site"
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, project / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, project)
    (project / "harness" / "added_later").mkdir()
    (project / "harness" / "added_later" / "__init__.py").touch()
    expected = {
        Path(package, file.relative_to(project / folder))
        for folder, package in FOLDERS.items()
        for file in (project / folder).rglob("*.*")
    }
    if source == "wheel":
        call(sys.executable, "-m", "build", "--no-isolation", project)  # The wheel is built from the sdist.
        [requirement] = project.glob("dist/*.whl")
    else:
        for step in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=t", "-c", "user.email=t@example.org", "commit", "-m", "t"],
        ):
            call("git", *step, cwd=project)
        requirement = f"git+{project.as_uri()}"
    call(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--no-compile",
        "--target",
        site,
        requirement,
    )
    shutil.rmtree(project)
    assert {file.relative_to(site / "trainsdc") for file in (site / "trainsdc").rglob("*.*")} == expected

    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert str(site) in call(sys.executable, "-c", "import trainsdc; print(trainsdc.__file__)", **outside)
    [row] = json.loads(call(site / "bin" / "trainsdc", "run", "--format", "json", *small, **outside))
    assert row["status"] == "ok" and row["events"] == 1
