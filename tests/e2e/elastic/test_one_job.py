"""One job, one rank 0, one end: through relaunches, handovers, stale nodes and broken ones."""

import os
import signal

import pytest
from harness import alive, process_state
from nodes import DDP, QUICK_SILENCE, Network, finish

RESTARTS = ("--max-restarts", 3)


def idle(*arguments):
    return {"program": ["--no-python", "./idle.sh", *arguments]}


@pytest.fixture
def hosts(cluster, box):
    """Starts a node on one of three hosts, the first of which has the endpoint. Its workers save into `box`."""
    with Network(3) as network:

        def start(host, nodes, *flags, arguments=(), **options):
            where = {"host": network.address(0), "prefix": network.on(host)}
            program = ["--no-python", "./save.sh", box.folder, *arguments]
            return cluster.dynamic(nodes, *flags, **({"program": program} | where | options))

        def all_three(nodes, *flags, ranks=(0, 1, 2), **options):
            started = [
                start(host, nodes, "--node-rank", rank, *flags, **options) for host, rank in enumerate(ranks)
            ]
            assert tuple(node.worker(0)[1] for node in started) == ranks
            return started

        start.network, start.all_three = network, all_three
        yield start
        cluster.close()


def test_a_launcher_that_is_left_over_does_not_join_a_launch_with_other_arguments(cluster):
    old = [cluster.static(2, rank, *RESTARTS, **idle("--lr", "0.1")) for rank in range(2)]
    assert [node.worker(0)[1] for node in old] == [0, 1]
    old[0].signal(signal.SIGKILL)
    old[1].expect("lost the coordinator")
    first = cluster.static(2, 0, *RESTARTS, **idle("--lr", "0.2"))
    old[1].expect("starting attempt 2|job failed")
    assert old[1].says("later launch") and old[1].says("differs in --lr") and old[1].wait() == 137
    second = cluster.static(2, 1, *RESTARTS, **idle("--lr", "0.2"))
    assert [node.worker(0)[:3] for node in (first, second)] == [(0, 0, 2), (0, 1, 2)]


def test_nodes_may_differ_at_the_start_and_a_replacement_must_be_what_it_replaces(cluster):
    def start(rank, shard):
        return cluster.static(2, rank, *RESTARTS, **idle("--lr", "0.1", "--shard", shard))

    nodes = [start(0, "east"), start(1, "west")]
    for node in nodes:
        node.worker(0)
        assert len(node.expect(r"node 1 \(.*\) differs from node 0 \(.*\) in --shard$")) == 1
    for attempt, dead in ((1, 1), (2, 0)):
        nodes[dead].signal(signal.SIGKILL)
        nodes[1 - dead].expect("its launcher died" if dead == 1 else "lost the coordinator")
        if dead == 1:
            stranger = start(1, "north")
            assert stranger.wait() == 2 and stranger.says("differs in --shard") and not stranger.says("west")
        nodes[dead] = start(dead, ["east", "west"][dead])
        assert [node.worker(attempt)[1] for node in nodes] == [0, 1]
    finish(*nodes)


@pytest.mark.parametrize(("number", "restarts"), [(signal.SIGTERM, 0), (signal.SIGKILL, 1)])
def test_the_coordinators_node_finds_the_job_again_and_leads_others_to_it(hosts, number, restarts):
    flags = (*RESTARTS, "--rdzv-conf", "last_call_timeout=5")
    a, b, c = hosts.all_three("1:3", *flags)
    a.signal(number)
    assert [node.worker(1)[:3] for node in (b, c)] == [(restarts, 0, 2), (restarts, 1, 2)]
    a = hosts(0, "1:3", "--node-rank", 0, *flags)
    assert a.expect(r"^attempt (\d) restarts \d rank 0 of (\d)") == [("2", "3")]
    c.signal(signal.SIGTERM)
    assert [node.worker(3)[1] for node in (a, b)] == [0, 1]
    c = hosts(2, "1:3", "--node-rank", 2, *flags)
    assert [node.worker(4)[:3] for node in (a, b, c)] == [(restarts, rank, 3) for rank in range(3)]
    finish(a, b, c)


def test_a_new_launch_at_the_endpoint_is_refused_while_the_job_goes_on_elsewhere(hosts):
    a, b, c = hosts.all_three("1:3")
    a.signal(signal.SIGTERM)
    assert a.wait() == 143 and b.worker(1)
    other = hosts(0, "1:3", arguments=["--changed"])
    other.expect("job failed|^attempt")
    assert other.wait() == 2 and other.says("another command line")
    c.worker(1)
    finish(b, c)


def test_the_job_goes_on_when_the_coordinators_node_is_killed_while_it_saves(hosts, box):
    a, b, c = hosts.all_three("1:3")
    slow = box.write("slow", "")
    a.signal(signal.SIGTERM)
    for node in (a, b, c):
        node.expect("^saving")
    a.signal(signal.SIGKILL)
    a.wait()
    slow.unlink()
    assert [node.worker(1)[:3] for node in (b, c)] == [(0, 0, 2), (0, 1, 2)]
    finish(b, c)
    assert b.causes() == c.causes() == [("preempted", [0]), None]


def test_an_evicted_rank_0_is_suspended_at_once_and_killed_on_contact(hosts, box):
    a, b, c = hosts.all_three("1:3", *RESTARTS, ranks=(1, 2, 0))
    stale = c.worker(0)[3]
    hosts.network.cut(2)
    assert [node.worker(1)[:3] for node in (a, b)] == [(1, 0, 2), (1, 1, 2)]
    c.expect("is not answering")
    state = process_state(stale)
    hosts.network.heal(2)
    assert [node.worker(2)[1] for node in (c, a, b)] == [0, 1, 2]
    assert not alive(stale) and not (box.folder / "0-0").exists()
    assert state == "T"


def test_a_node_that_missed_the_end_finds_it_in_the_home_that_the_nodes_share(hosts, box):
    a, b, c = hosts.all_three("1:3", *RESTARTS, *QUICK_SILENCE, env={"XDG_STATE_HOME": box.folder})
    hosts.network.cut(1)
    assert [node.worker(1)[2] for node in (a, c)] == [2, 2]
    finish(a, c)
    hosts.network.heal(1)
    assert b.wait() == 0 and not b.says("attempt 2") and not (box.folder / "0-1").exists()


@pytest.mark.parametrize("nodes", ["2:3", "2"])
def test_a_node_without_the_script_is_turned_away_and_the_job_is_not_disturbed(cluster, nodes):
    flags = (*RESTARTS, "--rdzv-conf", "last_call_timeout=0")
    members = [cluster.dynamic(nodes, *flags) for _ in range(2)]
    assert sorted(node.worker(0)[1] for node in members) == [0, 1]
    elsewhere = ["sh", "-c", 'rm idle.sh && exec "$0" "$@"']
    broken = cluster.dynamic(nodes, *flags, prefix=elsewhere)
    assert broken.wait() == 127 and broken.says("cannot run ./idle.sh")
    finish(*members)
    assert members[0].causes() == [None]


def test_a_node_whose_fault_shows_only_when_it_starts_is_turned_away_too(cluster):
    flags = ("--rdzv-conf", "last_call_timeout=0")
    members = [cluster.dynamic("2:3", *flags) for _ in range(2)]
    assert sorted(node.worker(0)[1] for node in members) == [0, 1]
    broken = cluster.dynamic("2:3", *flags, prefix=["sh", "-c", 'chmod -x idle.sh && exec "$0" "$@"'])
    assert broken.wait() == 127 and broken.says("chmod +x")
    assert [node.worker(2)[0] for node in members] == [0, 0]
    finish(*members)


@pytest.mark.parametrize("restarts", [1, 3])
def test_a_node_whose_imports_fail_costs_no_restart(cluster, box, restarts):
    script = box.write("train.py", "import os\nimport installed\nos.execl('idle.sh', 'idle.sh')")
    library = {"PYTHONPATH": box.write("library/installed.py", "").parent}
    flags = ("--max-restarts", restarts, "--rdzv-conf", "last_call_timeout=0")
    members = [cluster.dynamic("2:3", *flags, program=[script], env=library) for _ in range(2)]
    assert sorted(node.worker(0)[1] for node in members) == [0, 1]
    broken = cluster.dynamic("2:3", *flags, program=[script])
    assert broken.wait() == 1 and broken.says("No module named 'installed'")
    assert [node.worker(3)[::2] for node in members] == [(0, 2)] * 2
    finish(*members)


def test_a_node_whose_port_is_taken_is_not_the_successor(hosts, cluster):
    other_job = hosts(1, "2", "--rdzv-id", "other", "--rdzv-conf", "is_host=true")
    other_job.expect("1 of 2 nodes joined")
    a = hosts(0, "1:3", "--node-rank", 0)
    b = hosts(1, "1:3", "--node-rank", 1)
    b.expect("2 of 1:3 nodes joined")
    c = hosts(2, "1:3", "--node-rank", 2)
    assert [node.worker(0)[1] for node in (a, b, c)] == [0, 1, 2]
    a.signal(signal.SIGTERM)
    assert [node.worker(1)[:3] for node in (b, c)] == [(0, 0, 2), (0, 1, 2)]


def test_a_node_that_misses_a_handover_finds_the_job(hosts):
    a, b, c = hosts.all_three("1:3", *RESTARTS, *QUICK_SILENCE)
    hosts.network.cut(1)
    a.worker(1), c.worker(1)
    a.signal(signal.SIGTERM)
    assert c.worker(2)[2] == 1
    b.expect("is not answering")
    assert b.box.status()["state"] == b.box.status()["workers"][0]["state"] == "suspended"
    hosts.network.heal(1)
    assert [node.worker(3)[:3] for node in (b, c)] == [(1, 0, 2), (1, 1, 2)]


def test_stopping_all_nodes_from_one_that_is_cut_off_says_that_it_failed(hosts):
    _, b, _ = hosts.all_three("1:3", *RESTARTS, *QUICK_SILENCE)
    hosts.network.cut(1)
    b.expect("is not answering")
    assert "only this node has stopped" in b.box.run("stop", "--all-nodes", status=1).stderr


def test_a_coordinator_of_its_own_takes_a_quick_relaunch_for_a_new_launch(cluster, box):
    box.start("store", "--host", "127.0.0.1", "--port", cluster.port).expect("listening")
    for rate in ("0.1", "0.2", "0.2"):
        nodes = [cluster.dynamic(2, *RESTARTS, **idle("--lr", rate)) for _ in range(2)]
        assert [node.expect(r"^attempt (\d) restarts (\d)") for node in nodes] == [[("0", "0")]] * 2
        for node in nodes:
            node.signal(signal.SIGKILL)
        for node in nodes:
            node.wait()


def test_a_host_that_keeps_dying_costs_two_restarts(hosts):
    a, b, c = hosts.all_three("2:3", *RESTARTS)
    for attempt in (1, 3):
        a.worker(attempt - 1), b.worker(attempt - 1)
        c.signal(signal.SIGKILL)
        assert a.worker(attempt)[2] == b.worker(attempt)[2] == 2
        c = hosts(2, "2:3", "--node-rank", 2, *RESTARTS)
        c.expect("host-2 is set aside: it caused 2 failures|^attempt")
    assert not c.says("starting attempt")
    c.signal(signal.SIGKILL)
    finish(a, b)
    assert a.causes() == [("node-lost", [2]), None, ("node-lost", [2]), None]


@pytest.mark.parametrize("dead", [0, 2])
def test_the_first_cause_stands_when_a_launcher_dies_during_the_stop(cluster, box, dead):
    box.write("slow", "")
    nodes = [cluster.static(3, rank, program=["--no-python", "./save.sh", box.folder]) for rank in range(3)]
    os.kill([node.worker(0)[3] for node in nodes][1], signal.SIGUSR2)
    for node in nodes[::2]:
        node.expect("^saving")
    nodes.pop(dead).signal(signal.SIGKILL)
    cluster.nodes[dead].wait()
    (box.folder / "slow").unlink()
    assert [node.wait() for node in nodes] == [3, 3]
    assert [node.causes() for node in nodes] == [[("exit-code", [1])]] * 2


def test_a_node_that_reaches_only_the_coordinators_port_is_named_and_left_out(hosts, cluster, box):
    script = box.write("ddp.py", DDP)
    a, b, c = hosts.all_three("2:3", *RESTARTS, "--hang-timeout", 20, program=[script])
    hosts.network.drop(1, f"tcp sport != {cluster.port}")
    a.expect("starting attempt 2")
    assert a.says("with 2 workers on 2 nodes")
    assert [node.worker(1)[:3] for node in (a, c)] == [(1, 0, 2), (1, 1, 2)]
    box.write("enough", "")
    assert [node.wait() for node in (a, b, c)] == [0, 0, 0]
    cause = b.box.report()["attempts"][0]["root_cause"]
    assert (cause["kind"], cause["ranks"]) == ("node-lost", [1])
    assert "(host-1) was lost: it is cut off from host-0, host-2" in cause["message"]
