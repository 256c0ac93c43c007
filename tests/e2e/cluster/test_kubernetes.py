"""What a pod offers and expects: PID 1, variables, a late name, probes and the termination log."""

import os
import re
import signal
import subprocess
import urllib.request
from pathlib import Path

import pytest
import yaml
from harness import DTRAIN, ROOT, eventually, free_port
from nodes import IDLER, EngineJob, Network


def fetch(port, path):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        f"http://127.0.0.1:{port}{path}"
    ) as reply:
        return reply.read().decode()


def children_of(pid):
    return [
        int(child)
        for path in Path(f"/proc/{pid}/task").glob("*/children")
        for child in path.read_text().split()
    ]


def test_as_pid_1_it_reaps_orphans_and_passes_signals_on(box):
    unshare = [
        "unshare",
        *([] if os.geteuid() == 0 else ["--map-root-user"]),
        "--pid",
        "--fork",
        "--kill-child",
        "--mount-proc",
    ]
    if subprocess.run([*unshare, "true"], check=False).returncode != 0:
        pytest.skip("this machine allows no PID namespaces")
    os.mkfifo(box.folder / "gate")
    box.write("worker.sh", "#!/bin/sh\ntrap 'echo saving; exit 0' TERM\necho ready\nsleep 1000 & wait\n")
    # The `cat` is PID 1's child without being a worker, as what `kubectl exec` leaves behind is.
    job = box.start(
        *unshare[1:],
        "sh",
        "-c",
        f"cat gate & exec {DTRAIN} launch --no-python ./worker.sh",
        program="unshare",
    )
    job.expect("ready")
    (launcher,) = children_of(job.pid)
    assert Path(f"/proc/{launcher}/status").read_text().split("NSpid:")[1].split()[1] == "1"
    assert len(children_of(launcher)) == 2
    (box.folder / "gate").write_text("")
    eventually(lambda: len(children_of(launcher)) == 1)
    os.kill(launcher, signal.SIGTERM)
    assert job.wait() == 143
    job.expect("saving")


def test_the_root_cause_goes_to_the_termination_log_if_there_is_one(box):
    script = box.write("fails.py", "raise ValueError('corrupt shard 17 ' + 'x' * 9000)")
    box.launch(script, env={"DTRAIN_TERMINATION_LOG": "log"}, status=1)
    assert not (box.folder / "log").exists()
    box.write("log", "")
    box.launch(script, env={"DTRAIN_TERMINATION_LOG": "log"}, status=1)
    text = (box.folder / "log").read_bytes()
    assert b"ValueError: corrupt shard 17" in text and len(text) <= 4096


def test_health_and_metrics_are_served(box):
    health, metrics = free_port(), free_port()
    flags = ("--max-restarts", 1, "--metrics-port", metrics, "--no-python", box.write("idle.sh", IDLER))
    job = box.start("launch", *flags, env={"TORCHELASTIC_HEALTH_CHECK_PORT": health})
    job.expect("attempt 0")
    assert fetch(health, "/") == "ok\n"
    job.signal(signal.SIGUSR2)
    eventually(lambda: "dtrain_attempts_total 2" in fetch(metrics, "/metrics"))
    values = dict(
        line.split() for line in fetch(metrics, "/metrics").splitlines() if not line.startswith("#")
    )
    assert values['dtrain_restarts_total{cause="exit-code"}'] == values["dtrain_world_size"] == "1"
    assert float(values["dtrain_lost_seconds_total"]) > 0
    assert f"(pid {job.pid})" in box.launch(*flags, status=2).stderr


def test_kubeflows_variables_are_enough(cluster):
    env = {
        "PET_NNODES": 2,
        "PET_NPROC_PER_NODE": 2,
        "PET_MASTER_ADDR": "127.0.0.1",
        "PET_MASTER_PORT": cluster.port,
    }
    pods = [cluster.launch(env=env | {"PET_NODE_RANK": rank}) for rank in range(2)]
    assert [sorted(pod.expect(r"rank (\d) of 4", 2)) for pod in pods] == [["0", "1"], ["2", "3"]]


def test_the_manifests_command_waits_for_its_service_name(cluster, box):
    _, job = yaml.safe_load_all((ROOT / "configs/cluster/kubernetes.yaml").read_text())
    flags = job["spec"]["template"]["spec"]["containers"][0]["command"][2:-1]
    hosts = box.write("hosts", "127.0.0.1 localhost\n")
    own_hosts_file = ["unshare", "--mount", "sh", "-c", f'mount --bind {hosts} /etc/hosts && exec "$0" "$@"']
    with Network(2) as network:
        env = {"KUBERNETES_SERVICE_HOST": "10.77.0.254"}
        pods = [
            cluster.launch(
                *flags,
                prefix=[*network.on(index), *own_hosts_file],
                env=env | {"JOB_COMPLETION_INDEX": index},
            )
            for index in range(2)
        ]
        pods[1].expect("dtrain-0.dtrain:29500: the name does not resolve")
        with hosts.open("a") as file:
            file.write(f"{network.address(0)} dtrain-0.dtrain\n")
        assert pods[0].worker(0)[2] == pods[1].worker(0)[2] > 1


def test_a_node_that_has_lost_rank_0_drops_its_loss(cluster, box):
    training, port = EngineJob(box), free_port()
    flags = ("--rdzv-conf", "last_call_timeout=0")
    first = cluster.dynamic(
        "1:2", "--node-rank", 1, "--metrics-port", port, *flags, program=training.arguments
    )
    training.wait_for_steps()
    eventually(lambda: "dtrain_loss" in fetch(port, "/metrics"))
    cluster.dynamic("1:2", "--node-rank", 0, *flags, program=training.arguments)
    first.expect("starting attempt 2")
    reached = len(training.steps()) + 200
    eventually(
        lambda: int(re.search(r"(?m)^dtrain_step (\d+)|\Z", fetch(port, "/metrics"))[1] or 0) > reached
    )
    assert "dtrain_loss" not in fetch(port, "/metrics")


def test_pods_that_replace_those_of_a_failed_job_run_nothing(cluster, box):
    def pods(uid):
        flags = ("--rdzv-id", uid, "--rdzv-conf", "once=true")
        return [cluster.static(2, rank, *flags, env={"XDG_STATE_HOME": box.folder}) for rank in range(2)]

    for number, status in ((signal.SIGTERM, 143), (signal.SIGUSR2, 3)):  # A job that was stopped resumes.
        running = pods("first")
        assert [pod.worker(0)[1] for pod in running] == [0, 1]
        running[1].signal(number)
        assert [pod.wait() for pod in running] == [status] * 2
    assert [(pod.wait(), pod.says("attempt")) for pod in pods("first")] == [(3, False)] * 2
    assert [pod.worker(0)[1] for pod in pods("second")] == [0, 1]
