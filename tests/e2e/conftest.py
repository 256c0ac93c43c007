import os
import sysconfig
from pathlib import Path

import pytest
from harness import Sandbox, eventually
from nodes import Cluster


def pytest_collection_modifyitems(config, items):
    if not os.environ.get("DTRAIN_TEST_ALL"):
        variants = [item for item in items if item.get_closest_marker("variant")]
        items[:] = [item for item in items if item not in variants]
        config.hook.pytest_deselected(items=variants)


@pytest.fixture(scope="session", autouse=True)
def quicker_python(tmp_path_factory):
    """Searching torch's objects for garbage takes a fifth of a short script's time, and tests start hundreds."""
    base = tmp_path_factory.mktemp("user-base")
    folder = Path(sysconfig.get_path("purelib", "posix_user", {"userbase": str(base)}))
    folder.mkdir(parents=True)
    lines = "import atexit, gc; gc.set_threshold(200_000); atexit.register(gc.freeze)\n"
    if not Path("/dev/nvidiactl").exists():  # Triton takes another tenth, and is only for GPUs.
        lines += "import sys; sys.modules['triton'] = None\n"
    (folder / "quick.pth").write_text(lines)
    # OpenMP's idle threads would spin on the cores that other tests' workers wait for.
    Sandbox.variables = {"PYTHONUSERBASE": str(base), "GOMP_SPINCOUNT": "1000"}


@pytest.fixture
def box(tmp_path):
    sandbox = Sandbox(tmp_path)
    yield sandbox
    sandbox.close()


@pytest.fixture
def cluster(tmp_path):
    nodes = Cluster(tmp_path)
    yield nodes
    nodes.close()


@pytest.fixture
def memory_limit(box):
    """Makes a cgroup of so many MiB below this one, and returns the options that start a program in it."""
    groups = (line.split(":") for line in Path("/proc/self/cgroup").read_text().splitlines())
    own = next((path for _, controller, path in groups if controller == "memory"), None)
    folder = Path(f"/sys/fs/cgroup/memory{own}/dtrain-test-{os.getpid()}")
    try:
        folder.mkdir()
    except OSError:
        pytest.skip("needs root and cgroup v1")

    def limit(megabytes):
        (folder / "memory.limit_in_bytes").write_text(str(megabytes << 20))
        return {"preexec_fn": lambda: (folder / "cgroup.procs").write_text("0")}

    yield limit
    box.close()
    eventually(lambda: not (folder / "cgroup.procs").read_text())
    folder.rmdir()
