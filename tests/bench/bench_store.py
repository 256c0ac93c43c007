"""dtrain's store beside PyTorch's libuv server, under the same load on loopback.

Load and server each get a core, as if they were on different hosts.
"""

import resource
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from measure import BUILD, ROOT, Sandbox, compare, on_core

LOAD = BUILD / "tests/launcher/store/store_load"
# Each line of input starts a fresh server, which saves importing torch for every round. On its default
# socket it would look up each client's name, and the resolver would be measured.
PYTORCH_SERVER = """
import socket, sys, torch.distributed as dist
for _ in sys.stdin:
    listener = socket.create_server(("127.0.0.1", 0))
    store = dist.TCPStore(*listener.getsockname(), is_master=True, master_listen_fd=listener.detach())
    print(store.port, flush=True)
"""


def cpu_seconds(pid):
    tasks = Path(f"/proc/{pid}/task").iterdir()
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9


def apply_load(pid, port, work, count):
    before = cpu_seconds(pid)
    command = [LOAD, str(port), work, str(count)]
    output = subprocess.run(
        command, check=True, stdout=subprocess.PIPE, text=True, preexec_fn=on_core(1)
    ).stdout
    rows = {
        name: float(seconds) for seconds, _, name in (line.partition(" ") for line in output.splitlines())
    }
    return rows | {"cpu": cpu_seconds(pid) - before}


def measure(box, pytorch, work, count, rounds):
    """Returns the medians of dtrain and of PyTorch for each row that the load prints."""
    results = defaultdict(lambda: ([], []))
    for _ in range(rounds):
        ours = box.start("store", "--host", "127.0.0.1", "--port", 0, preexec_fn=on_core(0))
        for name, value in apply_load(
            ours.pid, ours.expect(r"listening on .*:(\d+)")[0], work, count
        ).items():
            results[name][0].append(value)
        box.close()
        print(file=pytorch.stdin, flush=True)
        for name, value in apply_load(pytorch.pid, pytorch.stdout.readline().strip(), work, count).items():
            results[name][1].append(value)
    return {name: [statistics.median(values) for values in pair] for name, pair in results.items()}


def main():
    subprocess.run([ROOT / "scripts/build", "store_load"], check=True, stdout=subprocess.DEVNULL)
    descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors, descriptors))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen([sys.executable, "-c", PYTORCH_SERVER], preexec_fn=on_core(0), **pipes) as pytorch,
    ):
        box = Sandbox(Path(folder))
        rows = measure(box, pytorch, "start", 4096, rounds=7)
        compare("4,096 clients connect, exchange keys and pass a barrier", *rows["start"], "s", "libuv")
        compare("  the server's processor time for that", *rows["cpu"], "s", "libuv")
        if descriptors > 16_600:
            rows = measure(box, pytorch, "barrier", 16384, rounds=3)
            compare("Barrier of 16,384 connected clients", *rows["barrier"], "s", "libuv")
        else:
            print("The barrier of 16,384 clients needs a higher ulimit -Hn.")
        for name, (ours, peer) in measure(box, pytorch, "operations", 400, rounds=9).items():
            if name != "cpu":
                compare(f"One client: {name}", ours * 1e6, peer * 1e6, "us", "libuv")


main()
