"""A real etcd: on loopback, and on a host of its own that the others can be cut off from."""

import json
import os
import re
import signal

import pytest
from etcd import Etcd
from harness import ROOT, alive, eventually, free_port
from nodes import EngineJob, Network, Relay, finish, needs_programs

pytestmark = needs_programs("etcd")


@pytest.fixture
def etcd(box):
    return Etcd(box)


def start_three(cluster, etcd, first_port=None, **options):
    """The first is the coordinator. Each also lists an endpoint that is down."""

    def start(rank, port):
        meeting = (
            "--rdzv-backend",
            "etcd-v2",
            "--rdzv-endpoint",
            f"127.0.0.1:{free_port()},127.0.0.1:{port}",
            "--rdzv-id",
            "job",
        )
        return cluster.launch(
            "--nnodes",
            "2:3",
            "--node-rank",
            rank,
            "--max-restarts",
            2,
            "--rdzv-conf",
            "lease_ttl=2",
            *meeting,
            **options,
        )

    first = start(0, first_port or etcd.port)
    eventually(lambda: etcd.get("coordinator"))
    return first, start(1, etcd.port), start(2, etcd.port)


def test_the_engine_loses_no_step_with_the_coordinators_node(cluster, box, etcd):
    training = EngineJob(box)
    a, b, c = start_three(cluster, etcd, program=training.arguments)
    training.wait_for_steps()
    a.signal(signal.SIGKILL)
    reached = len(training.steps())
    b.expect(r"starting attempt 2 \(restart 1 of 2\) with 2 workers")
    training.wait_for_steps()
    assert json.loads(etcd.get("ledger"))["restarts"] == 1
    c.box.run("stop", "--all-nodes", status=0)
    assert b.wait() == 143
    assert b.causes() == c.causes() == [("node-lost", [0]), None]
    training.check_each_step_once()
    assert len(training.steps()) > reached and "from the memory of rank" in b.job.output


def test_restarting_etcd_costs_no_attempt(cluster, etcd):
    nodes = start_three(cluster, etcd)
    assert [node.worker(0)[1] for node in nodes] == [0, 1, 2]
    etcd.process.signal(signal.SIGKILL)
    nodes[0].expect("The workers keep running")
    etcd.start()
    nodes[0].expect("etcd is back")
    for node in nodes:
        node.signal(signal.SIGUSR1)
    assert [node.wait() for node in nodes] == [0, 0, 0]
    assert nodes[1].causes() == [None]
    assert (etcd.get("coordinator"), etcd.get("ledger")) == (None, None)


def test_a_deposed_coordinator_starts_no_attempt_and_rejoins_as_a_node_without_etcd(cluster, etcd):
    relay = Relay(etcd.port)
    a, b, c = start_three(cluster, etcd, first_port=relay.port)
    assert [node.worker(0)[1] for node in (a, b, c)] == [0, 1, 2]
    relay.cut()
    a.signal(signal.SIGSTOP)
    assert [node.worker(1)[:3] for node in (b, c)] == [(1, 0, 2), (1, 1, 2)]
    a.signal(signal.SIGCONT)
    assert [node.worker(2)[:3] for node in (a, b, c)] == [(1, rank, 3) for rank in range(3)]
    assert "attempt 1 restarts" not in a.job.output


@pytest.fixture
def hosts(cluster, box):
    """Starts a node on one of hosts 0 to 2, in a job whose etcd is on host 3. The first is the coordinator."""
    with Network(4) as network:
        server = Etcd(box, network.address(3), network.on(3))

        def start(host, nodes="1:3", **options):
            meeting = ("--rdzv-backend", "etcd", "--rdzv-endpoint", server.address, "--rdzv-id", "job")
            flags = (
                "--nnodes",
                nodes,
                "--node-rank",
                host,
                "--max-restarts",
                3,
                "--rdzv-conf",
                "lease_ttl=2",
            )
            node = cluster.launch(*meeting, *flags, prefix=network.on(host), **options)
            eventually(lambda: server.get("coordinator"))
            return node

        start.network, start.etcd = network, server
        yield start
        cluster.close()


@pytest.mark.parametrize("cut", [0, 2])
def test_a_node_that_missed_the_end_learns_the_verdict_and_runs_nothing(hosts, cut):
    nodes = [hosts(host) for host in range(3)]
    stale = [node.worker(0)[3] for node in nodes][cut]
    hosts.network.cut(cut)
    late = nodes.pop(cut)
    assert [node.worker(1)[:3] for node in nodes] == [(1, 0, 2), (1, 1, 2)]
    finish(*nodes)
    hosts.network.heal(cut)
    late.expect("starting attempt [2-9]|the job has already ended")
    assert "starting attempt 2" not in late.job.output and "starting attempt 3" not in late.job.output
    assert late.wait() == 0 and not alive(stale)


def test_a_coordinator_that_wakes_after_the_end_gives_rank_0_no_chance_to_write(hosts, box):
    a, b, c = (hosts(host, program=["--no-python", "./save.sh", box.folder]) for host in range(3))
    stale = [node.worker(0)[3] for node in (a, b, c)][0]
    a.signal(signal.SIGSTOP)
    assert [node.worker(1)[:3] for node in (b, c)] == [(1, 0, 2), (1, 1, 2)]
    finish(b, c)
    a.signal(signal.SIGCONT)
    eventually(lambda: not alive(stale))
    assert not (box.folder / "0-0").exists()
    assert a.wait() == 0


def test_a_coordinator_that_alone_has_lost_etcd_hands_the_job_on(hosts):
    nodes = [hosts(host, "2:3") for host in range(3)]
    pids = [node.worker(0)[3] for node in nodes]
    hosts.network.drop(3, f"ip saddr {hosts.network.address(0)}")
    nodes[0].expect("The workers keep running")
    os.kill(pids[1], signal.SIGUSR2)
    assert nodes[1].worker(1)[0] == nodes[2].worker(1)[0] == 1
    assert nodes[1].causes()[0] == ("exit-code", [1])
    nodes[0].expect("in touch with the coordinator")
    nodes[0].signal(signal.SIGTERM)
    assert nodes[0].wait() == 143


def test_a_coordinator_that_reaches_etcd_and_too_few_nodes_leaves_the_lock_to_them(hosts):
    a, b, c = (hosts(host, "2:3") for host in range(3))
    assert [node.worker(0)[1] for node in (a, b, c)] == [0, 1, 2]
    hosts.network.drop(0, f"ip saddr != {hosts.network.address(3)}")
    assert [node.worker(1)[:3] for node in (b, c)] == [(1, 0, 2), (1, 1, 2)]
    hosts.network.drop(0)
    assert [node.worker(2)[:3] for node in (a, b, c)] == [(1, rank, 3) for rank in range(3)]


@pytest.mark.parametrize(("flag", "status"), [("join_timeout=600", 143), ("join_timeout=3", 137)])
def test_a_signal_and_the_join_timeout_work_while_nobody_reaches_etcd(cluster, etcd, flag, status):
    meeting = (
        "--rdzv-backend",
        "etcd",
        "--rdzv-endpoint",
        etcd.address,
        "--rdzv-conf",
        f"lease_ttl=2,{flag}",
    )
    nodes = [cluster.launch("--nnodes", 2, "--max-restarts", 3, *meeting) for _ in range(2)]
    pids = [node.worker(0)[3] for node in nodes]
    etcd.process.signal(signal.SIGKILL)
    os.kill(pids[0], signal.SIGUSR2)
    eventually(lambda: not any(map(alive, pids)))
    for node in nodes if status == 143 else ():
        node.signal(signal.SIGTERM)
    assert [node.wait() for node in nodes] == [status] * 2


def test_a_new_launch_has_a_budget_of_its_own(cluster, etcd):
    old = start_three(cluster, etcd)
    os.kill([node.worker(0)[3] for node in old][1], signal.SIGUSR2)
    assert [node.worker(1)[0] for node in old] == [1, 1, 1]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for node in old:
            node.signal(number)
    new = start_three(cluster, etcd)
    assert [node.expect(r"^attempt (\d) restarts (\d)")[0] for node in new] == [("0", "0")] * 3


@needs_programs("socat", "openssl")
def test_the_advice_for_tls_works(cluster, box):
    subject = ("-subj", "/CN=localhost", "-addext", "subjectAltName=DNS:localhost,IP:127.0.0.1")
    files = ("-newkey", "rsa:2048", "-nodes", "-keyout", "client.key", "-out", "client.pem")
    box.run("req", "-x509", *files, *subject, program="openssl", status=0)
    (box.folder / "ca.pem").symlink_to("client.pem")
    server, port = Etcd(box, certificate="client"), free_port()
    meeting = ("--rdzv-backend", "etcd", "--rdzv-endpoint", f"127.0.0.1:{port}")
    refusal = box.launch(*meeting, "--rdzv-conf", "protocol=https", "x.py", status=2).stderr
    assert "socat" in refusal

    advice = re.search(r"(?m)^socat .*", (ROOT / "docs/clusters.md").read_text())[0]
    command = advice.replace("etcd-1:2379", f"localhost:{server.port}").replace(":2379", f":{port}")
    box.start(*command.split()[1:], program="socat")
    nodes = [cluster.launch("--nnodes", 2, *meeting) for _ in range(2)]
    assert sorted(node.worker(0)[1] for node in nodes) == [0, 1]
    finish(*nodes)
