"""Several launchers as one job: on loopback, or on hosts made of network namespaces."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import threading
from contextlib import suppress

import pytest
from harness import DTRAIN, ROOT, SEARCH_PATH, Sandbox, eventually, free_port, require_engine

# It runs until SIGUSR1, and then exits 0. On SIGUSR2 it fails with 3.
IDLER = """\
#!/bin/sh
trap 'kill $!; exit 0' USR1
trap 'kill $!; exit 3' USR2
sleep 1000 &
echo "attempt $DTRAIN_ATTEMPT restarts $TORCHELASTIC_RESTART_COUNT rank $RANK of $WORLD_SIZE pid $$"
wait
"""

# An unmodified DDP script, which trains until a file "enough" appears beside it.
DDP = """
    import os, pathlib, time
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    enough, first = torch.zeros(1), True
    while not enough:
        model(torch.ones(4)).backward()
        enough.fill_(pathlib.Path(__file__).with_name("enough").exists())
        dist.all_reduce(enough)
        if first:
            env, first = os.environ, False
            print(f"attempt {env['DTRAIN_ATTEMPT']} restarts {env['TORCHELASTIC_RESTART_COUNT']} "
                  f"rank {dist.get_rank()} of {dist.get_world_size()} pid {os.getpid()}")
        time.sleep(0.05)
    dist.destroy_process_group()
"""


# IDLER, but SIGTERM makes it write $1/ATTEMPT-RANK, as a handler would a checkpoint. It then goes on saving
# for as long as $1/slow exists.
SAVER = IDLER.replace(
    "sleep 1000",
    'trap \'echo saving; touch "$1/$DTRAIN_ATTEMPT-$RANK"; while test -e "$1/slow"; do sleep 0.05; done; exit 0\' TERM\nsleep 1000',
)

QUICK_SILENCE = ("--rdzv-conf", "keep_alive_interval=1,keep_alive_max_attempt=2")


def spares_of(box, job):
    """The processes of the job's train.py that are not its workers."""
    found = box.run("-f", str(box.folder / "train.py"), program="pgrep").stdout.split()
    return set(map(int, found)) - {job.pid} - {each["pid"] for each in box.status()["workers"]}


def finish(*nodes):
    """Lets the idle workers of these nodes succeed."""
    for node in nodes:
        node.signal(signal.SIGUSR1)
    assert [node.wait() for node in nodes] == [0] * len(nodes)


class Node:
    """One launcher, with a home of its own. `prefix` is a command that runs it somewhere else."""

    def __init__(self, folder, flags, prefix=(), env=None):
        folder.mkdir()
        self.box = Sandbox(folder)
        self.box.write("idle.sh", IDLER)
        self.box.write("save.sh", SAVER)
        program, *arguments = *prefix, DTRAIN, "launch", *flags
        self.job = self.box.start(*arguments, program=program, env=env)
        self.expect, self.signal, self.wait = self.job.expect, self.job.signal, self.job.wait

    def worker(self, attempt):
        """Waits for its first worker of that attempt, and returns (restarts, rank, world size, pid)."""
        return tuple(
            map(int, self.expect(rf"^attempt {attempt} restarts (\d+) rank (\d+) of (\d+) pid (\d+)")[0])
        )

    def causes(self):
        causes = (attempt["root_cause"] for attempt in self.box.report()["attempts"])
        return [cause and (cause["kind"], cause["ranks"]) for cause in causes]

    def says(self, phrase):
        """Whether it has, however the summary has wrapped it."""
        return phrase in " ".join(self.job.output.split())

    def summary(self):
        return re.search(r"(?s)  Root cause.*(?=  More)", self.job.output)[0]


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self.port = free_port()
        self.nodes = []

    def launch(self, *flags, program=("--no-python", "./idle.sh"), **options):
        self.nodes.append(Node(self.folder / f"node-{len(self.nodes)}", [*flags, *program], **options))
        return self.nodes[-1]

    def static(self, nodes, rank, *flags, port=None, **options):
        return self.launch(
            "--nnodes", nodes, "--node-rank", rank, "--master-port", port or self.port, *flags, **options
        )

    def dynamic(self, nodes, *flags, host="127.0.0.1", port=None, **options):
        meeting = (
            "--rdzv-backend",
            "c10d",
            "--rdzv-endpoint",
            f"{host}:{port or self.port}",
            "--rdzv-id",
            "job",
        )
        return self.launch("--nnodes", nodes, *meeting, *flags, **options)

    def close(self):
        for node in self.nodes:
            node.box.close()


class Relay:
    """Forwards a loopback port. While it is cut, bytes wait, as they do in a partition."""

    def __init__(self, target):
        self._target = target
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.seen = b""
        self._open = threading.Event()
        self._open.set()
        self.cut, self.heal = self._open.clear, self._open.set
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        while True:
            near, _ = self._listener.accept()
            try:
                far = socket.create_connection(("127.0.0.1", self._target))
            except OSError:
                near.close()
                continue
            for ends in ((near, far), (far, near)):
                threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink):
        with suppress(OSError):
            while data := source.recv(65536):
                self._open.wait()
                self.seen += data
                sink.sendall(data)
        self._open.wait()
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)


class Network:
    """Hosts 0, 1, … as namespaces on a private bridge, each with an unused first interface and no DNS."""

    def __init__(self, hosts, version=4):
        if os.geteuid() != 0 or not shutil.which("ip"):
            pytest.skip("network namespaces need root and iproute2")
        self._names = [f"dtrain-{os.getpid()}-{name}" for name in ["switch", *range(hosts)]]
        self._version = version
        if subprocess.run(["ip", "netns", "add", self._names[0]], check=False).returncode != 0:
            pytest.skip("this machine allows no network namespaces")
        self._ip(-1, "link add switch up type bridge")
        for host in range(hosts):
            subprocess.run(["ip", "netns", "add", self._names[host + 1]], check=True)
            self._ip(host, "link set lo up")
            self._ip(host, "link add decoy up type bridge")
            self._ip(host, f"address add 192.168.77.{host + 1}/32 dev decoy")
            self._ip(host, f"link add fabric up type veth peer name port{host} netns {self._names[0]}")
            self._ip(
                host, f"address add {self.address(host)}/{'24' if version == 4 else '64 nodad'} dev fabric"
            )
            self._ip(-1, f"link set port{host} up")
            self.heal(host)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for name in self._names:
            subprocess.run(["ip", "netns", "delete", name], check=False)

    def address(self, host):
        return f"10.77.0.{host + 1}" if self._version == 4 else f"fd77::{host + 1}"

    def on(self, host):
        """A command prefix. The host is named host-N, which nothing resolves."""
        rename = f'hostname host-{host} && exec "$0" "$@"'
        return [
            "nsenter",
            f"--net=/run/netns/{self._names[host + 1]}",
            "unshare",
            "--uts",
            "sh",
            "-c",
            rename,
        ]

    def cut(self, host):
        self._ip(-1, f"link set port{host} nomaster")

    def heal(self, host):
        self._ip(-1, f"link set port{host} master switch")

    def drop(self, host, *rules):
        """Drops the packets to the host that match any of these nftables expressions, and no others."""
        if not shutil.which("nft", path=SEARCH_PATH):
            pytest.skip("not installed: nft")
        body = "".join(f"iifname fabric {rule} drop\n" for rule in rules)
        script = f"flush ruleset\ntable inet test {{\nchain in {{\ntype filter hook input priority 0\n{body}}}\n}}\n"
        command = [*self.on(host), "nft", "-f", "-"]
        subprocess.run(command, input=script, text=True, env={"PATH": SEARCH_PATH}, check=True)

    def _ip(self, host, command):
        subprocess.run(["ip", "-n", self._names[host + 1], *command.split()], check=True)


def needs_programs(*programs):
    """A mark that skips a test, visibly, where these are not installed."""
    missing = [name for name in programs if not shutil.which(name, path=SEARCH_PATH)]
    return pytest.mark.skipif(bool(missing), reason=f"not installed: {', '.join(missing)}")


class EngineJob:
    """The demo's job, made to go on for as long as it is let, and to log every step."""

    def __init__(self, box):
        require_engine()
        self._output = box.folder / "trained"
        keys = (
            "train.epochs=10000",
            "train.log_every=1",
            "checkpoint.every_steps=1000000",
            f"output={self._output}",
        )
        self.arguments = [ROOT / "configs/fashion-mnist.yaml", *keys]

    def steps(self):
        file = self._output / "metrics.jsonl"
        rows = map(json.loads, file.read_text().split("\n")[:-1]) if file.exists() else ()
        return [row["step"] for row in rows if "eval" not in row]

    def wait_for_steps(self, count=10):
        target = len(self.steps()) + count
        eventually(lambda: len(self.steps()) >= target, "more steps")

    def checkpoints(self):
        return list(self._output.glob("checkpoints/*"))

    def check_each_step_once(self):
        steps = self.steps()
        assert steps == list(range(1, len(steps) + 1))
