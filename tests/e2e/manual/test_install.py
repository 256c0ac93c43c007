"""An install works after it has been moved, and a user's own worker builds against it."""

import shutil
import subprocess

import pytest
from harness import BUILD, FAKE_DRIVER, ROOT, needs_engine

TOOLS = ROOT / ".deps/bin"

# CUDA's own complaint about the stand-in driver shows that libdtrain_cuda.so was found.
WITH_DRIVER = {"LD_LIBRARY_PATH": FAKE_DRIVER}

pytestmark = needs_engine


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    subprocess.run(
        [TOOLS / "cmake", "--install", BUILD, "--prefix", folder / "first"], check=True, capture_output=True
    )
    return (folder / "first").rename(folder / "moved here")


def test_the_sample_job_trains(box, prefix):
    job = prefix / "share/dtrain/configs/fashion-mnist.yaml"
    result = box.run(
        "launch", "--nproc-per-node", 2, job, "train.epochs=1", program=prefix / "bin/dtrain", status=0
    )
    assert "identical on all ranks" in result.stdout + result.stderr
    assert "hang\\-timeout" in (prefix / "share/man/man1/dtrain.1").read_text()
    assert (prefix / "share/zsh/site-functions/_dtrain").read_text().startswith("#compdef dtrain")


def test_a_job_with_python_components_runs(box, prefix):
    job = prefix / "share/dtrain/configs/python/detector.yaml"
    result = box.run("check", job, program=prefix / "bin/dtrain", env=WITH_DRIVER, status=0)
    assert "the model's own" in result.stdout
    assert "NVIDIA driver" in result.stdout + result.stderr


def test_the_example_worker_builds_against_it(box, prefix):
    shutil.copytree(ROOT / "apps/example-worker", box.folder / "mine")
    cmake = {"program": TOOLS / "cmake", "env": {"CXX": TOOLS / "g++"}, "status": 0}
    box.run("-G", "Ninja", "-S", "mine", "-B", "build", f"-DCMAKE_PREFIX_PATH={prefix}", **cmake)
    box.run("--build", "build", **cmake)
    result = box.run(
        "launch",
        "--nproc-per-node",
        2,
        "--no-python",
        "build/example-worker",
        "mine/squares.yaml",
        program=prefix / "bin/dtrain",
        env=WITH_DRIVER,
        status=0,
    )
    assert "NVIDIA driver" in result.stdout + result.stderr
