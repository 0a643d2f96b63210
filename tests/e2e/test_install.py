"""Installs the package as a user would, outside the checkout."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from support.checkpoints import REAL
from support.serving import CHAT, Server, user

ROOT = Path(__file__).parents[2]


def run(*command, **options):
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def install_and_ask(folder, *requirements):
    run(sys.executable, "-m", "venv", folder / "venv")
    programs = folder / "venv/bin"
    run(programs / "pip", "install", "-q", *requirements)
    installed = [path for path in (folder / "venv").rglob("*") if not path.is_symlink()]
    assert sum(path.stat().st_size for path in installed) < 400e6
    assert not any(path.name == "torch" and path.parent.name == "site-packages" for path in installed)
    env = os.environ | {"PATH": str(programs), "HOTLOOP_CACHE_DIR": str(folder / "cache")}  # no compiler
    question = ["run", "What is the capital of France?", "--temperature=0"]
    assert "Paris" in run(programs / "hotloop", *question, env=env, cwd=folder, input="")
    with Server(REAL, python=programs / "python", env=env, cwd=folder) as server:
        assert (
            server.ask(CHAT, messages=user("Is snow cold?"), guided_choice=["Yes", "No"])["choices"][0]["finish_reason"]
            == "stop"
        )
        assert [server.send(path).status for path in ("/", "/page/main.js")] == [200, 200]


@pytest.mark.long
def test_from_a_wheel(tmp_path):
    run(sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, ROOT)
    (wheel,) = tmp_path.glob("hotloop-*-py3-none-any.whl")
    assert zipfile.Path(wheel, "hotloop/weights/quant/sample.txt").exists()  # only q4 reads it
    install_and_ask(tmp_path, wheel)


@pytest.mark.long
def test_from_a_git_url_beside_the_tokenizers_that_transformers_pins(tmp_path):
    install_and_ask(tmp_path, f"git+{ROOT.as_uri()}", "tokenizers<1")
