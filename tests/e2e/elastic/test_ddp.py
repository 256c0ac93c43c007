"""A real DDP script on three nodes, through every kind of loss."""

import os
import signal

import pytest
from nodes import DDP, Network


def live_through_losses(box, start, cut, heal):
    def train(attempt, restarts, *nodes):
        workers = [node.worker(attempt) for node in nodes]
        assert [worker[:3] for worker in workers] == [
            (restarts, rank, len(nodes)) for rank in range(len(nodes))
        ]
        return [worker[3] for worker in workers]

    a, b, c = start(0), start(1), start(2)
    os.kill(train(0, 0, a, b, c)[1], signal.SIGKILL)
    train(1, 1, a, b, c)
    c.signal(signal.SIGKILL)
    train(2, 2, a, b)
    c = start(2)
    train(3, 2, a, b, c)
    cut(c)
    train(4, 3, a, b)
    heal(c)
    train(5, 3, a, b, c)
    box.write("enough", "")
    assert [node.wait() for node in (a, b, c)] == [0, 0, 0]
    expected = [("signal", [1]), ("node-lost", [2]), None, ("node-lost", [2]), None, None]
    assert [node.causes() for node in (a, b, c)] == [expected] * 3


def flags(host):
    return "--max-restarts", 3, "--node-rank", host, "--rdzv-conf", f"is_host={host == 0}"


@pytest.mark.variant
def test_on_loopback(cluster, box):
    script = box.write("ddp.py", DDP)

    def signal_all(node, number):
        for pid in (node.job.pid, node.worker(3)[3]):
            os.kill(pid, number)

    live_through_losses(
        box,
        start=lambda host: cluster.dynamic("2:3", *flags(host), program=[script]),
        cut=lambda node: signal_all(node, signal.SIGSTOP),
        heal=lambda node: signal_all(node, signal.SIGCONT),
    )


def test_on_three_hosts(cluster, box):
    script = box.write("ddp.py", DDP)
    with Network(3) as network:
        live_through_losses(
            box,
            start=lambda host: cluster.dynamic(
                "2:3", *flags(host)[:4], host=network.address(0), prefix=network.on(host), program=[script]
            ),
            cut=lambda _: network.cut(2),
            heal=lambda _: network.heal(2),
        )
    assert [node["host"] for node in cluster.nodes[0].box.report()["attempts"][-1]["nodes"]] == [
        "host-0",
        "host-1",
        "host-2",
    ]


@pytest.mark.parametrize("version", [4, 6])
def test_the_coordinator_moves_to_another_host_when_its_node_leaves(cluster, box, version):
    script = box.write("ddp.py", DDP)
    with Network(3, version) as network:
        endpoint = network.address(0) if version == 4 else f"[{network.address(0)}]"
        program = [script] if version == 6 else ["--no-python", "./idle.sh"]
        a, b, c = (
            cluster.dynamic(
                "2:3", "--node-rank", host, host=endpoint, prefix=network.on(host), program=program
            )
            for host in range(3)
        )
        assert [node.worker(0)[1] for node in (a, b, c)] == [0, 1, 2]
        a.signal(signal.SIGTERM)
        assert [node.worker(1)[:3] for node in (b, c)] == [(0, 0, 2), (0, 1, 2)]
        assert a.wait() == 143


@pytest.mark.parametrize("backend", ["static", "c10d"])
def test_the_first_node_may_know_itself_only_as_localhost(cluster, backend):
    show = ("--no-python", "sh", "-c", "echo uses $GLOO_SOCKET_IFNAME")
    with Network(2) as network:
        nodes = [
            cluster.launch(
                "--nnodes",
                2,
                "--node-rank",
                host,
                "--rdzv-backend",
                backend,
                "--rdzv-endpoint",
                f"{name}:29500",
                prefix=network.on(host),
                program=show,
            )
            for host, name in enumerate(["localhost", network.address(0)])
        ]
        assert [(node.wait(), node.expect("uses (.*)")) for node in nodes] == [(0, ["fabric"])] * 2
