"""Tandem as users get it: a fresh clone, a wheel, a git URL.

To spare downloads, each new environment borrows this one's packages, but only those that the chosen extras
declare, and never Tandem itself. So a missing dependency or a file left out of the wheel fails here.
"""

import os
import shutil
import subprocess
import sys
import tomllib
import venv
from importlib import metadata
from pathlib import Path

import psutil
import pytest
from packaging.requirements import Requirement

from service import launch, printed_request, serve, wait_until
from tiny_models import SMOL, tiny_model

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
# pip reads its negative option the wrong way round: 0 turns build isolation off.
OFFLINE = {"PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0", "PYTHONPATH": ""}


def run(*command, cwd=None):
    result = subprocess.run(command, cwd=cwd, env=os.environ | OFFLINE, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def needed(requirements):
    """The installed distributions that `requirements` lead to."""
    found, seen, queue = {}, set(), [(Requirement(text), "") for text in requirements]
    while queue:
        requirement, extra = queue.pop()
        if str(requirement) in seen or (
            requirement.marker and not requirement.marker.evaluate({"extra": extra})
        ):
            continue
        seen.add(str(requirement))
        distribution = metadata.distribution(requirement.name)
        found[distribution.name] = distribution
        for text in distribution.requires or []:
            queue += [(Requirement(text), extra) for extra in ("", *requirement.extras)]
    return found.values()


def new_environment(folder, *extras):
    """Return the `bin` of a new virtual environment."""
    venv.create(folder, symlinks=True)
    borrowed = folder / "borrowed"
    borrowed.mkdir()
    wanted = [text for extra in extras for text in PROJECT["optional-dependencies"][extra]]
    for distribution in needed([*PROJECT["dependencies"], *wanted, "pip", "setuptools"]):
        for name in {file.parts[0] for file in distribution.files} - {"..", *os.listdir(borrowed)}:
            (borrowed / name).symlink_to(distribution.locate_file(name))
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(str(borrowed))
    (folder / "bin/pip").write_text('#!/bin/sh\nexec "$(dirname "$0")/python" -m pip "$@"\n')
    (folder / "bin/pip").chmod(0o755)
    return folder / "bin"


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a repository of one commit, so that what is not committed yet is tested too."""
    folder = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split(
        "\0"
    ):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run("git", "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "Copy", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, repository, cwd=folder)
    (wheel,) = folder.glob("*.whl")
    return wheel


def assert_runs_from(folder, programs, service):
    where = "for name in 'tandem', 'tandem_kernels', 'tandem_operator': print(__import__(name).__file__)"
    files = run(programs / "python", "-P", "-c", where).split()
    assert [Path(file).is_relative_to(folder) for file in files] == [True] * 3
    assert {Path(psutil.Process(worker["pid"]).cmdline()[0]).parent for worker in service.workers()} == {
        programs
    }


@pytest.mark.skipif(
    not metadata.version("torch").startswith("2.13.0"), reason="make would fetch another torch"
)
def test_make_serve_answers_a_chat_from_a_fresh_clone(repository, tmp_path):
    clone = tmp_path / "clone"
    run("git", "clone", repository, clone)
    programs = new_environment(clone / ".venv", "cpu")
    make = ["sh", "-c", 'exec make serve DEVICE=cpu ARGS= PORT="${1#--port=}"', "sh"]
    with launch(command=make, cwd=clone, env=OFFLINE | {"MAKEFLAGS": ""}) as service:
        wait_until(service.healthy, timeout=280)
        assert sorted(worker["role"] for worker in service.workers()) == ["decode", "prefill"]
        question = [{"role": "user", "content": "What is the capital of France?"}]
        chat = service.client.chat.completions.create(
            model=SMOL, messages=question, temperature=0, max_tokens=12
        )
        assert "Paris" in chat.choices[0].message.content
        assert printed_request(service)["object"] == "chat.completion"
        assert_runs_from(clone, programs, service)
    assert run("git", "status", "--porcelain", cwd=clone) == ""


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_outside_the_checkout_answers(source, wheel, repository, tmp_path):
    programs = new_environment(tmp_path / "env", "cpu")
    origin = wheel.as_uri() if source == "wheel" else f"git+file://localhost{repository}"
    run(programs / "pip", "install", f"tandem-serve[cpu] @ {origin}", cwd=tmp_path)
    with serve(tiny_model(), command=[programs / "tandem", "serve"], cwd=tmp_path, env=OFFLINE) as service:
        assert printed_request(service)["usage"]["completion_tokens"] > 0
        assert_runs_from(tmp_path / "env", programs, service)


def test_the_base_install_needs_no_torch(wheel, tmp_path):
    programs = new_environment(tmp_path / "env")
    run(programs / "pip", "install", wheel, cwd=tmp_path)
    absent = "from importlib.util import find_spec; print(find_spec('torch'), find_spec('kopf'))"
    assert run(programs / "python", "-c", absent, cwd=tmp_path) == "None None\n"
    assert "bench" in run(programs / "tandem", "--help")
    run(programs / "python", "-c", "import tandem.bench.session, tandem.api.app", cwd=tmp_path)
    command = [programs / "tandem", "serve", tiny_model(), "--port=0"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert result.returncode == 78
    assert "cpu or gpu extra" in result.stderr
    assert "Traceback" not in result.stderr
