"""Runs the same command lines under torchrun and dtrain, and compares what the workers get and leave."""

import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import DTRAIN, TORCHRUN, Sandbox, free_port, variant

# It names its file by RANK, since --virtual-local-rank gives all workers the same LOCAL_RANK.
WORKER = """
    import json, os, sys
    seen = {"argv": sys.argv[1:], "name": __name__, "unbuffered": sys.stdout.write_through,
            "leads_session": os.getsid(0) == os.getpid(), "environment": dict(os.environ)}
    if "multiprocessing" not in sys.modules and "runpy" not in sys.modules:
        seen["path"] = [entry.replace(os.getcwd(), ".") for entry in sys.path]
    with open(f"seen-{os.environ['RANK']}.json", "w") as file:
        json.dump(seen, file)
    for stream, word in ((sys.stdout, "out"), (sys.stderr, "err")):
        stream.write(f"{word} of {os.environ['RANK']}: loss, then\\n{word} plain\\n")
"""

# (flags and program, variables). PORT stands for a free port.
CASES = [
    variant("worker.py", {}),
    ("--nproc-per-node 2 worker.py -h --nnodes 3 --nproc=2 -- x", {}),
    ("--nproc_per_node=2 --max_restarts=2 --role=trainer --standalone -- worker.py -- a", {}),
    ("--nproc-per 2 --nn 1 --max-r 1 --monitor-interval 0.01 worker.py -- ${local_rank} $local_rank$$ $local_ranks ${x} $", {}),
    variant("--nproc_ cpu --master-addr 127.0.0.1 --master_port PORT --rdzv-id job --node-rank 0 worker.py", {}),
    ("--rdzv-backend c10d --rdzv-endpoint localhost:PORT --rdzv_id=7 --rdzv-conf join_timeout=60 -m worker a", {}),
    ("--rdzv-endpoint 127.0.0.1:PORT --nnodes 1:1 --signals-to-handle SIGTERM,SIGUSR1 --no-python ./wrapper.sh ${local_rank}", {}),
    ("--max-restarts 5 worker", {"PET_NPROC_PER_NODE": 2, "PET_MAX_RESTARTS": 1, "PET_MODULE": 1, "PET_STANDALONE": 0}),
    ("--nproc-per-node 2 worker.py", {"OMP_NUM_THREADS": 3, "TORCH_NCCL_ASYNC_ERROR_HANDLING": 0, "PYTHONPATH": "/a:b", "MASTER_PORT": 1}),
    ("--nproc-per-node 2 --virtual-local-rank worker.py ${local_rank}", {"CUDA_VISIBLE_DEVICES": "4,GPU-8f,6"}),
    variant("--nproc-per-node 1 --nproc-per-node 2 --virtual_local_rank --log-dir logs -r3 worker.py", {}),
    variant("--nproc-per-node 2 --log-dir logs/a/b -t=1 -mr2 --rdzv-id named --master-port PORT worker", {}),
    ("--nproc-per-node 3 --log_dir logs --tee 0:3,2:1 --redirects 1:2 --local-ranks-filter 0,1 worker.py", {}),
    ("--nproc-per-node 2 --log-dir logs -t 3 --log-line-prefix-template <${role_name}:${rank}:$local_rank:$other> "
     "--duplicate-stdout-filters loss,,,nothing --duplicate_stderr_filters plain worker.py", {}),
    variant("--log-dir /dev/null -r 3 worker.py", {}),
    variant("--log-dir logs --tee 3 worker.py", {"TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE": "${hostname}|"}),
]  # fmt: skip

# What differs by design; docs/torchrun.md lists it.
OURS = ("DTRAIN_ATTEMPT", "DTRAIN_ENGINE", "DTRAIN_JOB", "DTRAIN_RUN_FOLDER", "DTRAIN_STATE")
# torchrun's own `import torch` leaves these, and shells set the rest.
INCIDENTAL = re.compile(
    r"_|PWD|OLDPWD|SHLVL|LC_CTYPE|XDG_\w+_HOME|KMP_\w+|TORCHINDUCTOR_CACHE_DIR|PYTEST_\w+"
)


def observe(folder, command, line, variables):
    folder.mkdir()
    box = Sandbox(folder)
    box.write("worker.py", WORKER)
    box.write(
        "wrapper.sh",
        f'#!/bin/sh\nexport PYTHONPATH=$PYTHONPATH:/extra\nexec {sys.executable} -u worker.py "$@"\n',
    )
    port = str(free_port())
    result = box.run(
        *command[1:], *line.replace("PORT", port).split(), program=command[0], env=variables, status=0
    )

    def anonymous(text):
        text = re.sub(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", "UUID", text.replace(f"{folder}/", ""))
        return re.sub(r"(UUID|named)_\w{8}", r"\1_RANDOM", text)

    workers = [json.loads(anonymous(path.read_text())) for path in sorted(folder.glob("seen-*.json"))]
    for worker in workers:
        found = worker["environment"]
        found["MASTER_PORT"] = "as given" if found["MASTER_PORT"] == port else "chosen"
        if "PORT" not in line or "c10d" in line:  # torchrun uses this host's name, and a second port.
            found["MASTER_ADDR"] = found["MASTER_PORT"] = "chosen"
        if "--log" not in line:
            found["TORCHELASTIC_ERROR_FILE"] = found["TORCHELASTIC_ERROR_FILE"].split("/")[-3:]
        for name in [name for name in found if name in OURS or INCIDENTAL.fullmatch(name)]:
            del found[name]
    return {
        "workers": workers,
        "files": {
            anonymous(str(path)): sorted(path.read_text().splitlines()) if path.is_file() else None
            for attempt in folder.glob("logs/**/attempt_*")
            for path in attempt.rglob("*")
        },
        "stdout": sorted(result.stdout.splitlines()),
        "stderr": sorted(line for line in result.stderr.splitlines() if re.search("err (of|plain)", line)),
    }


@pytest.mark.parametrize(("line", "variables"), CASES)
def test_workers_get_the_same(tmp_path, line, variables):
    with ThreadPoolExecutor() as pool:
        theirs = pool.submit(observe, tmp_path / "theirs", [TORCHRUN], line, variables)
        ours = observe(tmp_path / "ours", [DTRAIN, "launch"], line, variables)
    assert ours["workers"]
    assert ours == theirs.result()


REFUSED = [
    "",
    "--nproc 2 worker.py",
    "--nproc-per_node 2 worker.py",
    "--rdzv x worker.py",
    "--standalone=1 worker.py",
    "--no-such-flag worker.py",
    "--use-env worker.py",
    "--role --standalone worker.py",
    "--start-method thread worker.py",
    "--max-restarts many worker.py",
    "--numa-binding near worker.py",
    "-x worker.py",
    "--nnodes",
]


def test_both_refuse_the_same_usage(box):
    box.write("worker.py", WORKER)
    # torchrun's own parser, asked about all lines in one process.
    check = """
        import sys
        from torch.distributed.run import parse_args
        for line in sys.argv[1:]:
            try:
                parse_args(line.split())
            except SystemExit as refusal:
                assert refusal.code == 2
            else:
                sys.exit(f"torchrun accepts {line}")
    """
    box.run(box.write("check.py", check), *REFUSED, program=sys.executable, status=0)
    for line in REFUSED:
        result = box.launch(*line.split(), status=2)
        assert len(result.stderr.splitlines()) == 1, result.stderr
    assert not list(box.folder.glob("seen-*"))


def test_run_path_matches_and_writes_an_error_file(box):
    box.write("fails.py", "import sys\nprint(__name__, sys.argv)\nraise ValueError('boom')\n")
    flags = ("--run-path", "--no-python", "fails.py", "a", "${local_rank}")
    theirs = box.run("--log-dir", "theirs", *flags, program=TORCHRUN, status=1)
    ours = box.launch("--log-dir", "ours", *flags, status=1, env={"TORCHELASTIC_ERROR_FILE": "cause.json"})
    assert ours.stdout == theirs.stdout == "__main__ ['fails.py', 'a', '0']\n"
    for file in [*box.folder.glob("*/*/attempt_0/0/error.json"), box.folder / "cause.json"]:
        message = json.loads(file.read_text())["message"]
        assert message["message"] == "ValueError: boom"
        assert "fails.py" in message["extraInfo"]["py_callstack"]
    assert len(list(box.folder.glob("*/*/attempt_0/0/error.json"))) == 2
    assert message["errorCode"] == 1


def test_every_flag_of_torchrun_is_taken(box):
    """The tests' torch is PyPI's newest."""
    from torch.distributed.run import get_args_parser

    for action in get_args_parser()._actions:
        value = [] if action.nargs == 0 else [next(iter(action.choices or [action.default or 1]))]
        for name in action.option_strings:
            assert box.launch(name, *value, "--help").stdout.count("Usage") == 1
