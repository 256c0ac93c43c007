"""How dtrain finds the interpreter, the GPUs and the engine, and what it refuses by name."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from harness import DTRAIN, ENGINE, FAKE_DRIVER, SANITIZED, require_engine


def copy_of_dtrain(prefix):
    (prefix / "bin").mkdir(parents=True, exist_ok=True)
    return shutil.copy(DTRAIN, prefix / "bin")


def test_the_order_in_which_an_interpreter_is_chosen(box):
    for name in ("chosen", "beside", "virtual", "conda", "path"):
        box.write(f"{name}/bin/python", f"#!/bin/sh\necho {name}\n")
    script = box.write("train.py", "")
    dtrain = copy_of_dtrain(box.folder / "beside")
    marker = box.write("beside/pyvenv.cfg", "")
    env = {
        "PYTHON_EXEC": "chosen/bin/python",
        "VIRTUAL_ENV": box.folder / "virtual",
        "CONDA_PREFIX": box.folder / "conda",
        "PATH": f"{box.folder}/path/bin:{os.environ['PATH']}",
    }

    def interpreter():
        return box.run("launch", script, program=dtrain, env=env, status=0).stdout.strip()

    for expected, remove in (
        ("chosen", lambda: env.pop("PYTHON_EXEC")),
        ("beside", marker.unlink),
        ("virtual", lambda: env.pop("VIRTUAL_ENV")),
        ("conda", lambda: env.pop("CONDA_PREFIX")),
        ("path", lambda: env.update(PATH="/nowhere")),
    ):
        assert interpreter() == expected
        remove()
    assert "set PYTHON_EXEC" in box.run("launch", script, program=dtrain, env=env, status=2).stderr


@pytest.mark.parametrize(("choice", "argument"), [("dash", "--local-rank"), ("underscore", "--local_rank")])
def test_the_old_launchers_argument(box, choice, argument):
    result = box.launch("--nproc-per-node", 2, "--local-rank-arg", choice, "--no-python", "echo", "x")
    assert sorted(result.stdout.splitlines()) == [f"{argument}=0 x", f"{argument}=1 x"]


def world_size(box, count, **options):
    return int(
        box.launch(
            "--nproc-per-node", count, "--no-python", "printenv", "WORLD_SIZE", **options
        ).stdout.split()[0]
    )


def test_workers_are_counted_by_the_driver_and_else_by_affinity(box):
    one_cpu = {"preexec_fn": lambda: os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])}
    three_gpus = {"LD_LIBRARY_PATH": FAKE_DRIVER, "FAKE_GPUS": 3}
    no_gpu = {"LD_LIBRARY_PATH": FAKE_DRIVER, "FAKE_GPUS": 0}
    assert world_size(box, "gpu", env=three_gpus) == world_size(box, "auto", env=three_gpus) == 3
    assert (
        world_size(box, "cpu", env=three_gpus, **one_cpu)
        == world_size(box, "auto", env=no_gpu, **one_cpu)
        == 1
    )
    assert "no GPU is visible" in box.launch("--nproc-per-node", "gpu", "x.py", env=no_gpu, status=2).stderr
    box.launch(
        "--nproc-per-node",
        "gpu",
        "--no-python",
        "false",
        env=three_gpus | {"CUDA_VISIBLE_DEVICES": "5,GPU-7a,1"},
        status=1,
    )
    assert [rank["gpu"] for rank in box.report()["attempts"][0]["nodes"][0]["ranks"]] == ["5", "GPU-7a", "1"]


def test_numa_binding_reaches_the_workers(box):
    device = min(Path("/sys/bus/pci/devices").glob("*/numa_node"), default=None)
    cores = {
        Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text()
        for cpu in os.sched_getaffinity(0)
    }
    if device is None or len(cores) < 2:
        pytest.skip("needs a PCI device to stand for the GPUs, and two cores")
    env = {"LD_LIBRARY_PATH": FAKE_DRIVER, "FAKE_GPUS": 2, "FAKE_PCI_ADDRESS": device.parent.name.upper()}
    script = box.write("cpus.py", "import os\nprint(sorted(os.sched_getaffinity(0)))")
    result = box.launch("--nproc-per-node", "gpu", "--numa-binding", "exclusive", script, env=env)
    first, second = (set(json.loads(line)) for line in result.stdout.splitlines())
    assert first and second and not first & second


@pytest.mark.parametrize(
    ("line", "env", "phrase"),
    [
        ("--rdzv-backend zookeeper", {}, "--rdzv-backend zookeeper: dtrain loads no Python plug-ins"),
        ("--logs-specs mine", {}, "--logs-specs mine: dtrain loads no Python plug-ins"),
        ("--rdzv-conf store_type=file", {}, "only store_type=tcp"),
        ("--nproc-per-node xpu", {}, "--nproc-per-node xpu"),
        ("--nnodes 3:2", {}, "MIN <= MAX"),
        ("--nnodes 2 --node-rank 2", {}, "--node-rank 2: it must be below --nnodes"),
        ("--numa-binding node", {"LD_LIBRARY_PATH": FAKE_DRIVER, "FAKE_GPUS": 0}, "each worker needs a GPU"),
        ("--master-addr 192.0.2.1", {}, "not an address of this host"),
        ("--log-dir train.py/logs", {}, "--log-dir"),
        ("--nproc-per-node 2 --virtual-local-rank", {"CUDA_VISIBLE_DEVICES": "0"}, "fewer entries"),
        ("", {"PET_STANDALONE": "true"}, "PET_STANDALONE=true"),
        ("", {"PET_MAX_RESTARTS": "-1"}, "(from PET_MAX_RESTARTS)"),
        ("", {"TORCHELASTIC_ENABLE_FILE_TIMER": 1}, "use --hang-timeout"),
    ],
)
def test_what_cannot_work_is_refused_by_name(box, line, env, phrase):
    result = box.launch(*line.split(), box.write("train.py", "print('ran')"), env=env, status=2)
    assert phrase in " ".join(result.stderr.split()) and not result.stdout


@pytest.mark.parametrize(
    ("line", "status", "phrase"),
    [
        ("lanuch train.py", 2, "Did you mean launch?"),
        ("--nproc-per-node 2 train.py", 2, "In place of `torchrun`, write `dtrain launch`"),
        ("help", 0, "inspect"),
        ("help logs", 0, "--rank"),
        ("help launch", 0, "--nproc-per-node"),
        ("launch --max-restrats 2 train.py", 2, "Did you mean --max-restarts?"),
        ("launch python train.py", 127, "Drop it: dtrain runs Python itself"),
        ("launch run.sh", 127, "Put --no-python before it"),
        ("launch -m train.py", 127, "Drop -m"),
        ("launch --local-ranks-filter 1 train.py", 0, "hides every worker"),
    ],
)
def test_a_slip_gets_its_remedy(box, line, status, phrase):
    box.write("train.py", "")
    box.write("run.sh", "#!/bin/sh\n")
    result = box.run(*line.split(), status=status)
    assert phrase in " ".join((result.stdout + result.stderr).split())


def test_the_launcher_alone_runs_scripts_and_explains_job_files(box):
    alone = copy_of_dtrain(box.folder / "alone")
    assert "without the engine" in box.run("--version", program=alone, status=0).stdout
    assert box.run("launch", box.write("a.py", "print(1)"), program=alone, status=0).stdout == "1\n"
    assert (
        "beside torch 2.11 or newer"
        in box.run("launch", box.write("job.yaml", ""), program=alone, status=1).stderr
    )


def test_an_engine_for_another_libtorch_is_explained(box):
    require_engine()
    dtrain = copy_of_dtrain(box.folder / "moved")
    box.write("moved/libexec/dtrain/libtorch-version", "2.11.9\n")
    (box.folder / "moved/libexec/dtrain/dtrain-worker").symlink_to(ENGINE)
    for command in ("launch", "check"):
        result = box.run(command, box.write("job.yaml", ""), program=dtrain, status=1)
        assert "built for LibTorch 2.11.9" in result.stderr and "torch==2.11.9" in result.stderr


@pytest.mark.skipif(SANITIZED, reason="sanitizers are shared libraries")
def test_the_launcher_needs_only_glibc_2_17():
    libraries = {
        line.split()[0].split(".so")[0]
        for line in subprocess.check_output(["ldd", DTRAIN], text=True).splitlines()
    }
    assert {name for name in libraries if name.startswith("lib")} <= {
        "libc",
        "libm",
        "libdl",
        "libpthread",
        "librt",
    }
    assert max(map(int, re.findall(rb"GLIBC_2\.(\d+)", DTRAIN.read_bytes()))) <= 17


def test_zsh_completion_is_whole(box):
    script = box.launch("--print-completion", "zsh").stdout
    assert "compadd launch sweep inspect" in script and "--nproc-per-node" in script


def test_doctor(box):
    healthy = box.run("doctor", status=0).stdout
    assert "ok       all-reduce  two ranks agree" in healthy and sys.version.split()[0] in healthy
    box.write("broken/torch.py", "raise ImportError('libcudart is missing')")
    sick = box.run("doctor", env={"PYTHONPATH": box.folder / "broken"}, status=1).stdout
    assert "FAILED   torch" in sick and "libcudart is missing" in sick


def test_bash_completes_commands_and_flags(box):
    script = box.launch("--print-completion", "bash").stdout
    script += 'try() { COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1)); _dtrain; echo "${COMPREPLY[*]}"; }\n'
    script += "try dtrain st; try dtrain launch --hang"
    assert (
        box.run("-c", script, program="bash", status=0).stdout
        == "status stop store\n--hang-warning --hang-timeout\n"
    )
