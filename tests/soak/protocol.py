"""Random faults on elastic jobs of three hosts, under c10d and etcd, with the six rules of docs/protocol.md
checked against what the workers themselves write."""

import json
import os
import random
import signal
import sys
import tempfile
from collections import Counter
from pathlib import Path

from etcd import Etcd
from harness import Sandbox, alive, eventually, process_state
from nodes import Cluster, Network

# Each line of the journal is: what, launch, attempt, rank, world size, edition, host, pid. One write adds a line.
WORKER = """\
#!/bin/bash
note() { echo "$1 $DTRAIN_JOB $DTRAIN_ATTEMPT $RANK $WORLD_SIZE $edition ${HOSTNAME#host-} $$" >>"$folder/journal"; }
pause() { read -rt 0.05 <>"$folder/never"; }
folder=$1 edition=$2
trap 'note saves; while test -e "$folder/slow"; do pause; done; exit 0' TERM
trap 'exit 0' USR1
trap 'exit 3' USR2
note starts
while :; do pause; done
"""

HOSTS = range(3)
CONF = "keep_alive_interval=1,keep_alive_max_attempt=2,lease_ttl=2,last_call_timeout=30"


class Line:
    def __init__(self, text):
        self.what, self.launch, *numbers = text.split()
        self.attempt, self.rank, self.size, self.edition, self.host, self.pid = map(int, numbers)


class Soak:
    def __init__(self, folder, backend, dice, network):
        self.backend, self.dice, self.network = backend, dice, network
        self.box, self.cluster = Sandbox(folder), Cluster(folder)
        self.etcd = Etcd(self.box, network.address(3), network.on(3)) if backend == "etcd" else None
        self.script, self.journal = self.box.write("worker.sh", WORKER), self.box.write("journal", "")
        os.mkfifo(folder / "never")
        self.lines, self.read = [], 0
        self.edition, self.launches, self.ended, self.hidden = 0, [], set(), set()
        self.launch_all()

    def start(self, host, edition=None, script=None):
        endpoint = self.etcd.address if self.etcd else f"{self.network.address(0)}:29400"
        meeting = (
            "--rdzv-backend",
            self.backend,
            "--rdzv-endpoint",
            endpoint,
            "--rdzv-id",
            "job",
            "--rdzv-conf",
            CONF,
        )
        flags = ("--nnodes", "2:3", "--max-restarts", 1000, "--restart-backoff", 0)
        program = ["--no-python", script or self.script, self.box.folder, edition or self.edition]
        home = {"XDG_STATE_HOME": self.box.folder / "home"}
        node = self.cluster.launch(*meeting, *flags, program=program, prefix=self.network.on(host), env=home)
        node.host = host
        return node

    def launch_all(self):
        self.nodes = [self.start(host) for host in HOSTS]
        self.strikes, self.attempt = Counter(), -1
        self.launches.append(
            eventually(lambda: next((x.launch for x in self.check() if x.launch not in self.launches), None))
        )
        self.settle(3)
        assert self.attempt == 0

    def check(self):
        """Reads the journal's new lines, and holds rules 1 to 3 for each. Returns the latest lines."""
        with self.journal.open() as file:
            file.seek(self.read)
            text = file.read().rpartition("\n")[0]
        self.read += len(text) + bool(text)
        for line in map(Line, text.splitlines()):
            own = [other for other in self.lines if other.launch == line.launch]
            assert line.launch not in self.ended, f"rule 2: {vars(line)} after the end"
            assert all(other.attempt <= line.attempt for other in own), f"rule 1: {vars(line)} is superseded"
            assert all(other.edition == line.edition for other in own), (
                f"rule 3: {vars(line)} is of another launch"
            )
            if line.what == "starts":
                assert (line.attempt, line.rank) not in {(x.attempt, x.rank) for x in own}, (
                    f"rule 1: a second {vars(line)}"
                )
                beside = [x for x in self.lines[-9:] if (x.launch, x.attempt) != (line.launch, line.attempt)]
                running = [
                    vars(x)
                    for x in beside
                    if alive(x.pid) and process_state(x.pid) != "T" and x.host not in self.hidden
                ]
                assert not running, f"rule 1: {vars(line)} beside {running}"
            self.lines = [*self.lines[-200:], line]
        return self.lines

    def settle(self, size):
        """Rule 4: waits until a later attempt than the last is under way on so many hosts."""

        def under_way():
            started = [x for x in self.check() if x.what == "starts" and x.launch == self.launches[-1]]
            latest = [
                x for x in started if x.attempt == started[-1].attempt > self.attempt and x.size == size
            ]
            return len(latest) == size and latest

        self.workers = {line.host: line for line in eventually(under_way, f"an attempt of {size}")}
        self.attempt = next(iter(self.workers.values())).attempt

    def expect_cause(self, attempt, kind, rank, witness):
        """Rule 6."""

        def cause():
            for path in self.box.folder.glob("home/dtrain/runs/*/live"):
                if json.loads(path.with_name("launcher.json").read_text())["pid"] == witness.job.pid:
                    attempts = self.box.report(path.parent)["attempts"]
                    return next((each["root_cause"] for each in attempts if each["attempt"] == attempt), None)

        found = eventually(cause, "the attempt's report")
        assert (found["kind"], found["ranks"]) == (kind, [rank]), f"rule 6: {found}"

    def coordinator(self):
        return max(self.nodes, key=self.accepted)

    def accepted(self, node):
        """How many connections have come to ports that the node's host listens on."""
        tables = (Path(f"/proc/{node.job.pid}/net/{name}").read_text() for name in ("tcp", "tcp6"))
        rows = [line.split() for table in tables for line in table.splitlines()]
        ports = {row[1].split(":")[1] for row in rows if row[3] == "0A"}
        return sum(row[3] == "01" and row[1].split(":")[1] in ports for row in rows)

    def pick(self, may_coordinate=True):
        coordinator = self.coordinator()
        if may_coordinate and self.dice.random() < 0.5:
            return coordinator
        return self.dice.choice([node for node in self.nodes if node is not coordinator])

    def others(self, node):
        return [other for other in self.nodes if other is not node]

    def has_struck_out(self, node, kind):
        """A second fault of a kind would set the host aside, so the job is ended and launched anew before it."""
        self.strikes[node.host, kind] += 1
        if self.strikes[node.host, kind] < 2:
            return False
        self.end_job()
        return True

    def replace(self, node):
        self.settle(2)
        self.nodes[node.host] = self.start(node.host)
        self.settle(3)

    def finish(self, nodes):
        for node in nodes:
            node.signal(signal.SIGUSR1)
        assert [node.wait() for node in nodes] == [0] * len(nodes), "rule 2"
        self.check()
        self.ended.add(self.launches[-1])

    def end_job(self):
        self.finish(self.nodes)
        self.launch_all()

    def fail_worker(self):
        node = self.pick()
        if self.has_struck_out(node, "failure"):
            return
        worker = self.workers[node.host]
        os.kill(worker.pid, signal.SIGUSR2)
        self.settle(3)
        self.expect_cause(worker.attempt, "exit-code", worker.rank, self.dice.choice(self.nodes))

    def kill_launcher(self):
        node = self.pick()
        if self.has_struck_out(node, "failure"):
            return
        worker = self.workers[node.host]
        node.signal(signal.SIGKILL)
        node.wait()
        eventually(lambda: not alive(worker.pid))
        self.replace(node)
        self.expect_cause(worker.attempt, "node-lost", worker.rank, self.others(self.nodes[node.host])[0])

    def stop_launcher(self):
        node = self.pick()
        node.signal(signal.SIGTERM)
        assert node.wait() == 143, "rule 5"
        self.replace(node)

    def while_saving(self, first, then):
        slow = self.box.write("slow", "")
        first()
        eventually(lambda: sum(x.what == "saves" for x in self.check()[-2:]) == 2, "the workers to save")
        then.signal(signal.SIGKILL)
        then.wait()
        eventually(lambda: not alive(self.workers[then.host].pid))
        slow.unlink()
        self.replace(then)

    def stop_and_kill_launcher(self):
        node = self.pick()
        self.while_saving(lambda: node.signal(signal.SIGTERM), node)

    def kill_launcher_during_stop(self):
        node = self.pick()
        culprit, witness = self.dice.sample(self.others(node), 2)
        if self.has_struck_out(node, "failure") or self.has_struck_out(culprit, "failure"):
            return
        worker = self.workers[culprit.host]
        self.while_saving(lambda: os.kill(worker.pid, signal.SIGUSR2), node)
        self.expect_cause(worker.attempt, "exit-code", worker.rank, witness)

    def hide(self, node):
        """Returns what undoes it. Only under etcd does a job outlive the silence of its coordinator's host."""
        self.hidden.add(node.host)
        way = self.dice.choice(["partition", "one-sided partition", "suspension"])
        if way == "partition":
            self.network.cut(node.host)
            return lambda: self.network.heal(node.host)
        if way == "suspension":
            node.signal(signal.SIGSTOP)
            return lambda: node.signal(signal.SIGCONT)
        self.network.drop(node.host, "ip protocol tcp")
        return lambda: self.network.drop(node.host)

    def hide_node(self):
        node = self.pick(may_coordinate=bool(self.etcd))
        if self.has_struck_out(node, "silence"):
            return
        stale, heal = self.workers[node.host], self.hide(node)
        self.settle(2)
        heal()
        eventually(lambda: not alive(stale.pid), "rule 1: the superseded worker's end")
        self.hidden.clear()
        self.settle(3)

    def end_job_behind_nodes_back(self):
        node = self.pick(may_coordinate=bool(self.etcd))
        heal = self.hide(node)
        self.settle(2)
        self.finish(self.others(node))
        heal()
        assert node.wait() == 0, "rule 2"
        self.hidden.clear()
        self.launch_all()

    def cut_coordinator_from_etcd(self):
        node = self.coordinator()
        self.network.drop(3, f"ip saddr {self.network.address(node.host)}")
        other = self.dice.choice(self.others(node))
        other.signal(signal.SIGTERM)
        assert other.wait() == 143, "rule 5"
        self.settle(2)
        self.network.drop(3)
        self.nodes[other.host] = self.start(other.host)
        self.settle(3)

    def relaunch(self):
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for node in self.nodes:
                node.signal(number)
        eventually(lambda: not any(alive(worker.pid) for worker in self.workers.values()))
        self.check()
        self.edition += self.dice.randrange(2)
        self.launch_all()

    def join_with_another_command(self):
        assert self.start(self.dice.choice(HOSTS[1:]), edition=self.edition + 1).wait() == 2, "rule 3"

    def join_without_script(self):
        assert self.start(self.dice.choice(HOSTS), script="./missing.sh").wait() == 127

    def run(self, count):
        faults = [
            *(self.fail_worker, self.kill_launcher, self.stop_launcher, self.stop_and_kill_launcher) * 2,
            *(self.kill_launcher_during_stop, self.hide_node, self.end_job_behind_nodes_back, self.relaunch),
            *(self.join_with_another_command, self.join_without_script),
            *([self.cut_coordinator_from_etcd] if self.etcd else []),
        ]
        self.done = Counter()
        while self.done.total() < count:
            fault, launches = self.dice.choice(faults), len(self.launches)
            fault()
            spared = len(self.launches) > launches and fault not in (
                self.relaunch,
                self.end_job_behind_nodes_back,
            )
            self.done[fault.__name__] += not spared
        self.finish(self.nodes)
        print(f"{self.backend}: {count} faults, {len(self.launches)} launches, {dict(self.done)}", flush=True)


def run(backend, dice, count):
    with Network(4) as network, tempfile.TemporaryDirectory() as folder:
        soak = Soak(Path(folder), backend, dice, network)
        try:
            soak.run(count)
        except AssertionError:
            for node in soak.nodes:
                print(f"--- host {node.host}\n{node.job.output[-2500:]}")
            print(soak.done, [vars(line) for line in soak.lines[-10:]])
            raise
        finally:
            soak.cluster.close()
            soak.box.close()


def main(faults=1000, seed=0, *backends):
    for backend in backends or ("c10d", "etcd"):
        run(backend, random.Random(f"{backend} {seed}"), int(faults) // 2)


if __name__ == "__main__":
    main(*sys.argv[1:])
