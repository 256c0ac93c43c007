"""Several launchers on loopback."""

import json
import os
import signal
import socket
import threading

import pytest
from harness import alive, eventually
from nodes import QUICK_SILENCE, Relay, finish


def in_order(cluster, count, nodes, *flags):
    """Starts dynamic nodes so that the first hosts the coordinator and each has the rank of its place."""
    started = []
    for rank in range(count):
        started.append(cluster.dynamic(nodes, "--node-rank", rank, *flags))
        eventually(lambda: socket.socket().connect_ex(("127.0.0.1", cluster.port)) == 0)
    return started


def test_nodes_of_different_sizes_and_roles_get_their_ranks(cluster):
    names = "GROUP_RANK GROUP_WORLD_SIZE RANK WORLD_SIZE LOCAL_WORLD_SIZE ROLE_RANK ROLE_WORLD_SIZE GLOO_SOCKET_IFNAME"
    show = ("--no-python", "sh", "-c", "echo is " + " ".join(f"${name}" for name in names.split()))
    last = cluster.static(3, 2, "--role", "trainer", program=show, env={"GLOO_SOCKET_IFNAME": "mine"})
    last.expect(f"waiting up to 15m00s for the coordinator at 127.0.0.1:{cluster.port}: Connection refused")
    first = cluster.static(3, 0, "--nproc-per-node", 2, "--role", "trainer", program=show)
    last.expect("2 of 3 nodes joined .*; missing node rank 1")
    middle = cluster.static(3, 1, "--role", "reader", program=show)
    assert [node.wait() for node in (first, middle, last)] == [0, 0, 0]
    assert [sorted(node.expect("^is (.*)")) for node in (first, middle, last)] == [
        ["0 3 0 4 2 0 3 lo", "0 3 1 4 2 1 3 lo"],
        ["1 3 2 4 1 0 1 lo"],
        ["2 3 3 4 1 2 3 mine"],
    ]


def test_one_budget_one_root_cause_and_one_exit_code(cluster):
    nodes = [cluster.static(3, rank, "--max-restarts", 1) for rank in range(3)]
    for attempt, culprit in ((0, 2), (1, 1)):
        assert [node.worker(attempt)[:3] for node in nodes] == [(attempt, rank, 3) for rank in range(3)]
        workers = nodes[2].box.status()["workers"]
        assert [each["rank"] for each in workers] == [0, 1, 2]
        nodes[culprit].signal(signal.SIGUSR2)
    assert [node.wait() for node in nodes] == [3, 3, 3]
    assert len({node.summary() for node in nodes}) == 1
    assert [node.causes() for node in nodes] == [[("exit-code", [2]), ("exit-code", [1])]] * 3


def test_stacks_of_all_nodes_from_any(cluster, box):
    script = box.write(
        "deep.py",
        "import signal\ndef train_forever():\n    print('in')\n    signal.pause()\nwhile True:\n    train_forever()",
    )
    nodes = [cluster.static(2, rank, program=[script]) for rank in range(2)]
    for node in nodes:
        node.expect("^in")
    assert ["train_forever" in each["stack"] for each in nodes[1].box.status("--stacks")["workers"]] == [
        True,
        True,
    ]
    assert "ranks 0-1" in nodes[1].box.run("status", "--stacks").stdout


def test_the_store_outlives_node_zeros_workers(cluster, box):
    script = """
        import os, signal, socket, struct
        if os.environ["RANK"] == "1":
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
            print("waiting")
            signal.sigwait([signal.SIGUSR1])
            store = socket.create_connection((os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]))
            store.sendall(struct.pack("<BIBI", 0, 0x3C85F7CE, 13, 7))
            assert store.recv(4)[0] == 7
    """
    nodes = [cluster.static(2, rank, program=[box.write(f"late{rank}.py", script)]) for rank in range(2)]
    nodes[1].expect("^waiting$")
    eventually(lambda: nodes[1].box.status()["workers"][0]["state"] == "succeeded")
    nodes[1].signal(signal.SIGUSR1)
    assert [node.wait() for node in nodes] == [0, 0]


def test_strangers_are_refused_at_once_and_the_token_is_never_sent(cluster):
    token = {"DTRAIN_TOKEN": "correct horse"}
    members = [cluster.static(3, rank, env=token) for rank in range(2)]
    members[1].expect("2 of 3 nodes joined")
    for stranger, phrase in (
        (cluster.static(3, 1, env=token), "duplicate node rank"),
        (cluster.static(3, 0, env=token), "node rank 0 is a duplicate"),
        (cluster.static(4, 2, env=token), "the job has --nnodes 3"),
        (cluster.static(3, 2, "--rdzv-id", "other", env=token), "another job"),
        (cluster.static(3, 2), "DTRAIN_TOKEN"),
        (cluster.static(3, 2, env={"DTRAIN_TOKEN": "wrong"}), "DTRAIN_TOKEN"),
    ):
        assert stranger.wait() == 2
        assert stranger.says(phrase)
    relay = Relay(cluster.port)
    members.append(cluster.static(3, 2, port=relay.port, env=token))
    assert [node.worker(0)[1] for node in members] == [0, 1, 2]
    finish(*members)
    assert b'"proof"' in relay.seen and b"horse" not in relay.seen


def test_another_version_is_refused_by_name(cluster):
    def answer(listener):
        connection, _ = listener.accept()
        connection.sendall(
            json.dumps({"type": "greeting", "protocol": 99, "version": "9.9", "nonce": "n"}).encode() + b"\n"
        )
        while connection.recv(1024):
            pass

    with socket.create_server(("127.0.0.1", cluster.port)) as listener:
        threading.Thread(target=answer, args=[listener], daemon=True).start()
        node = cluster.static(2, 1)
        assert node.wait() == 2
    node.expect("dtrain 9.9")


def test_a_job_that_never_fills_says_who_is_missing(cluster):
    node = cluster.static(3, 0, "--rdzv-conf", "timeout=0.2")
    assert node.wait() == 1
    assert "missing node ranks 1-2" in node.box.report()["reason"]


@pytest.mark.parametrize("dead", [0, 1])
def test_a_dead_launcher_ends_a_job_that_cannot_restart(cluster, dead):
    nodes = [cluster.static(3, rank) for rank in range(3)]
    pids = [node.worker(0)[3] for node in nodes]
    nodes.pop(dead).signal(signal.SIGKILL)
    assert [node.wait() for node in nodes] == [137, 137]
    assert [node.causes() for node in nodes] == [[("node-lost", [dead])]] * 2
    assert not any(map(alive, pids))


@pytest.mark.parametrize("dead", [0, 1])
def test_a_static_job_regroups_when_the_node_returns(cluster, dead):
    nodes = [cluster.static(2, rank, "--max-restarts", 1) for rank in range(2)]
    pids = [node.worker(0)[3] for node in nodes]
    nodes[dead].signal(signal.SIGKILL)
    nodes[1 - dead].expect("lost the coordinator" if dead == 0 else "missing node rank 1")
    eventually(lambda: not any(map(alive, pids)))
    nodes[dead] = cluster.static(2, dead, "--max-restarts", 1)
    assert [node.worker(1)[:3] for node in nodes] == [(1, 0, 2), (1, 1, 2)]
    finish(*nodes)
    assert [node.causes() for node in nodes] == [[("node-lost", [dead]), None]] * 2


def test_an_elastic_job_shrinks_grows_and_uses_its_spare(cluster):
    flags = ("--max-restarts", 2)
    a, b, c = in_order(cluster, 3, "2:3", *flags)
    assert [node.worker(0)[1] for node in (a, b, c)] == [0, 1, 2]
    b.signal(signal.SIGKILL)
    assert [node.worker(1)[:3] for node in (a, c)] == [(1, 0, 2), (1, 1, 2)]
    d = cluster.dynamic("2:3", "--node-rank", 3, *flags)
    assert [node.worker(2)[:3] for node in (a, c, d)] == [(1, 0, 3), (1, 1, 3), (1, 2, 3)]
    spare = cluster.dynamic("2:3", "--node-rank", 4, *flags)
    spare.expect("waits as a spare")
    c.signal(signal.SIGTERM)
    assert c.wait() == 143
    assert [node.worker(3)[:3] for node in (a, d, spare)] == [(1, 0, 3), (1, 1, 3), (1, 2, 3)]
    finish(a, d, spare)
    assert spare.causes() == a.causes() == [("node-lost", [1]), None, ("preempted", [1]), None]


def test_the_coordinators_own_node_may_leave(cluster):
    a, b, c = in_order(cluster, 3, "1:3")
    assert [node.worker(0)[1] for node in (a, b, c)] == [0, 1, 2]
    a.box.run("stop", status=0)
    assert a.wait() == 143
    assert [node.worker(1)[:3] for node in (b, c)] == [(0, 0, 2), (0, 1, 2)]
    c.box.run("stop", "--all-nodes", status=0)
    assert (b.wait(), c.wait()) == (143, 143)


def test_a_silent_node_is_evicted_and_stops_its_workers_when_it_learns_so(cluster):
    a, b = in_order(cluster, 2, "1:2", "--max-restarts", 1, *QUICK_SILENCE)
    a.worker(0)
    orphan = b.worker(0)[3]
    b.signal(signal.SIGSTOP)
    assert a.worker(1)[:3] == (1, 0, 1)
    assert alive(orphan)
    b.signal(signal.SIGCONT)
    assert [node.worker(2)[:3] for node in (a, b)] == [(1, 0, 2), (1, 1, 2)]
    assert not alive(orphan)
    finish(a, b)
    assert a.causes() == b.causes() == [("node-lost", [1]), None, None]


def test_a_static_job_outlasts_an_outage_of_the_control_connection(cluster):
    relay = Relay(cluster.port)
    nodes = [cluster.static(2, 0, *QUICK_SILENCE), cluster.static(2, 1, *QUICK_SILENCE, port=relay.port)]
    pids = [node.worker(0)[3] for node in nodes]
    relay.cut()
    for node in nodes:
        node.expect("is not answering. The workers keep running")
    assert [each["state"] for each in nodes[0].box.status()["workers"]] == ["running", "unreachable"]
    nodes[1].signal(signal.SIGUSR1)
    eventually(lambda: not alive(pids[1]))
    relay.heal()
    nodes[1].expect("in touch with the coordinator")
    finish(nodes[0])
    assert nodes[1].wait() == 0 and nodes[1].causes() == [None]


def test_a_failure_during_an_outage_ends_the_job_on_both_sides(cluster):
    relay = Relay(cluster.port)
    nodes = [cluster.static(2, 0, *QUICK_SILENCE), cluster.static(2, 1, *QUICK_SILENCE, port=relay.port)]
    pids = [node.worker(0)[3] for node in nodes]
    relay.cut()
    for node in nodes:
        node.signal(signal.SIGUSR2)
    assert all(node.wait() != 0 for node in nodes) and not any(map(alive, pids))


def test_a_job_that_is_suspended_as_a_whole_carries_on(cluster):
    flags = ("1:2", "--max-restarts", 1, *QUICK_SILENCE)
    nodes = in_order(cluster, 2, *flags)
    pids = [node.job.pid for node in nodes] + [node.worker(0)[3] for node in nodes]
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    # Another job's timeout measures out several times the silence limit.
    assert cluster.static(2, 0, "--rdzv-conf", "timeout=3", port=cluster.port + 1).wait() != 0
    for pid in pids:
        os.kill(pid, signal.SIGCONT)
    finish(*nodes)
    assert nodes[0].causes() == [None]


def test_a_failed_health_check_sets_a_node_aside_before_each_attempt(cluster):
    flags = ("--max-restarts", 1, "--health-check", "if test -e broken; then echo GPU 3 is gone; exit 7; fi")
    a, b = in_order(cluster, 2, "1:2", *flags)
    a.worker(0), b.worker(0)
    b.box.write("broken", "")
    b.signal(signal.SIGUSR2)
    assert a.worker(1)[:3] == (1, 0, 1)
    a.expect("set aside: its health check exited with 7: GPU 3 is gone")
    finish(a)
    assert b.wait() == 0
    assert "GPU 3 is gone" in b.box.launch(*flags, "--no-python", "true", status=1).stderr


def test_a_coordinator_of_its_own_serves_job_after_job_and_may_be_restarted(cluster, box):
    def start_store():
        store = box.start("store", "--host", "127.0.0.1", "--port", cluster.port)
        store.expect("listening")
        return store

    store = start_store()
    for _ in range(2):
        nodes = [cluster.dynamic(2, program=("--no-python", "true")) for _ in range(2)]
        assert [node.wait() for node in nodes] == [0, 0]
    nodes = [cluster.dynamic(2, "--max-restarts", 1) for _ in range(2)]
    before = [node.worker(0)[1] for node in nodes]
    store.signal(signal.SIGKILL)
    for node in nodes:
        node.expect("lost the coordinator")
    start_store()
    assert [node.worker(1)[:2] for node in nodes] == [(1, rank) for rank in before]
    finish(*nodes)
