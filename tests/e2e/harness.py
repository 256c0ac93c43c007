"""Runs the built programs for end-to-end tests. Tests wait for output or for a state, never for a time."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("DTRAIN_BUILD_DIR", ROOT / "build"))
DTRAIN = BUILD / "bin" / "dtrain"
ENGINE = BUILD / "libexec/dtrain/dtrain-worker"
FAKE_DRIVER = BUILD / "tests/fake-cuda"
SANITIZED = b"san_init" in DTRAIN.read_bytes()
TORCHRUN = Path(sys.executable).parent / "torchrun"
SEARCH_PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin:/sbin"

# Only a test that is already failing waits this long.
DEADLINE_SECONDS = int(os.environ.get("DTRAIN_TEST_DEADLINE", 180))

# A shell's `&` and nohup leave signals ignored, which dtrain would rightly inherit from the tests.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)

needs_engine = pytest.mark.skipif(not ENGINE.exists(), reason="built without the engine")


def variant(*values):
    """A slow case of a test that has others. `scripts/test --all` runs it."""
    return pytest.param(*values, marks=pytest.mark.variant)


def require_engine():
    if not ENGINE.exists():
        pytest.skip(needs_engine.kwargs["reason"])


def eventually(condition, what="the condition"):
    """Returns condition()'s first true value."""
    deadline = time.monotonic() + DEADLINE_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.01)
    return value


def process_state(pid):
    """The letter that /proc gives, or None once the process is gone."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except OSError:
        return None


def alive(pid):
    return process_state(pid) not in (None, "Z", "X")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Running:
    """A program in the background, with its stdout and stderr gathered in `output`."""

    def __init__(self, command, **options):
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options)
        self.pid = self.process.pid
        self.output = ""
        self._ended = False
        self._changed = threading.Condition()
        threading.Thread(target=self._gather, daemon=True).start()

    def _gather(self):
        with self.process.stdout as lines:
            for line in lines:
                with self._changed:
                    self.output += line.decode(errors="replace")
                    self._changed.notify_all()
        with self._changed:
            self._ended = True
            self._changed.notify_all()

    def expect(self, pattern, count=1):
        """Waits until the pattern has appeared `count` times, and returns what re.findall does."""
        find = re.compile(pattern, re.MULTILINE).findall
        with self._changed:
            self._changed.wait_for(lambda: self._ended or len(find(self.output)) >= count, DEADLINE_SECONDS)
            found = find(self.output)
        assert len(found) >= count, f"wanted {count} of {pattern!r} in:\n{self.output}"
        return found

    def signal(self, number):
        self.process.send_signal(number)

    def wait(self):
        """Returns the exit status, once all output is in."""
        with self._changed:
            assert self._changed.wait_for(lambda: self._ended, DEADLINE_SECONDS), f"no end:\n{self.output}"
        return self.process.wait(DEADLINE_SECONDS)


class Sandbox:
    """A working folder with its own record of runs. Arguments may be any objects."""

    variables = {}

    def __init__(self, folder):
        self.folder = folder
        self._started = []
        foreign = ("PET_", "SLURM_", "TORCHELASTIC_", "DTRAIN_", "OMP_", "PYTHON", "VIRTUAL_ENV", "CONDA_")
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
        self.env |= self.variables
        self.env["PATH"] = SEARCH_PATH
        self.env["XDG_STATE_HOME"] = str(folder / "state")
        self.env["XDG_CACHE_HOME"] = str(folder / "cache")

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"))
        if path.read_text().startswith("#!"):
            path.chmod(0o755)
        return path

    def options(self, env=None, **options):
        """Arguments for subprocess. A variable that `env` sets to None is removed."""
        env = {name: str(value) for name, value in (self.env | (env or {})).items() if value is not None}
        return {"cwd": self.folder, "env": env, "stdin": subprocess.DEVNULL} | options

    def run(self, *args, program=DTRAIN, status=None, **options):
        """Runs dtrain to its end, and checks the exit status if one is given."""
        result = subprocess.run(
            [program, *map(str, args)],
            capture_output=True,
            text=True,
            errors="replace",
            timeout=DEADLINE_SECONDS,
            **self.options(**options),
        )
        assert status in (None, result.returncode), (
            f"exit {result.returncode}\n{result.stdout}{result.stderr}"
        )
        return result

    def launch(self, *args, status=0, **options):
        return self.run("launch", *args, status=status, **options)

    def start(self, *args, program=DTRAIN, **options):
        self._started.append(Running([program, *map(str, args)], **self.options(**options)))
        return self._started[-1]

    def report(self, *run):
        return json.loads(self.run("inspect", *run, "--json", status=0).stdout)

    def status(self, *args):
        return json.loads(self.run("status", *args, "--json", status=0).stdout)

    def close(self):
        for running in self._started:
            running.process.kill()
            running.process.wait()
