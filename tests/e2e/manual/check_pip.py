"""Installs the last commit as a user would, outside the checkout. Each case downloads torch, and compiles dtrain."""

import shutil
import subprocess
import sys

import pytest
from harness import ROOT

KEEPS_STATE = """
    import os, signal, dtrain, torch
    model = torch.nn.Linear(1, 1)
    state = dtrain.State(model=model)
    print("restored", state.step, model.bias.item())
    torch.nn.init.constant_(model.bias, 7)
    state.commit(force=True)
    if os.environ["DTRAIN_ATTEMPT"] == "0":
        os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.parametrize("torch", ["2.16.0", "2.11.0"])
@pytest.mark.parametrize("source", ["git", "wheel"])
def test_an_install_trains(box, source, torch):
    prefix = box.folder / "env"
    subprocess.run([sys.executable, "-m", "venv", prefix], check=True)
    box.write("tools/git", f'#!/bin/sh\nexec {shutil.which("git")} "$@"\n')

    def install(*words):
        """With no compiler, CMake or conda in sight."""
        options = box.options({"PATH": f"{box.folder}/tools", "XDG_CACHE_HOME": None})
        subprocess.run([prefix / "bin/pip", "install", *words], check=True, **options)

    if source == "git":
        if torch != "2.16.0":
            install(f"torch=={torch}")
        install(f"git+file://{ROOT}")
    else:
        subprocess.run([ROOT / "scripts/package", *(["--torch", torch] * (torch != "2.16.0"))], check=True)
        install("--find-links", ROOT / "dist", "dtrain[engine]", f"torch=={torch}")

    def dtrain(*words):
        result = box.run(*words, program=prefix / "bin/dtrain", env={"PATH": "/usr/bin:/bin"}, status=0)
        return result.stdout + result.stderr

    assert torch in dtrain("--version")
    configs, launch = prefix / "share/dtrain/configs", ("launch", "--nproc-per-node", 2)
    assert "identical on all ranks" in dtrain(*launch, configs / "fashion-mnist.yaml", "train.epochs=1")
    assert "identical on all ranks" in dtrain(*launch, configs / "python/detector.yaml", "train.epochs=1")
    assert "restored 1 7.0" in dtrain("launch", "--max-restarts", 1, box.write("keep.py", KEEPS_STATE))
    shutil.rmtree(prefix)
