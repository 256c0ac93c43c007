"""32 short trials on two slots, beside Ray Tune's ASHA on the same rates. Ray gets a network namespace, and so needs root."""

import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measure import DTRAIN, ROOT, Sandbox, compare

DATA = ROOT / "configs/data/fashion-mnist"
SCRIPT = Path(__file__).parent / "scripts/tuned.py"
PEER_PYTHON = ROOT / "scripts/peer-python"
RATES = "loguniform(1e-5,1e-1)"
JOB = (
    ROOT / "configs/fashion-mnist.yaml",
    "model.layers=[{type: Flatten}, {type: Linear, in_features: 784, out_features: 128}, {type: ReLU}, {type: Linear, in_features: 128, out_features: 10}]",
    "scheduler=null",
    "train.epochs=10",
    f"optimizer.lr={RATES}",
)


def timed(box, *command):
    env = {"PYTHON_EXEC": sys.executable, "RAY_USAGE_STATS_ENABLED": 0}
    start = time.perf_counter()
    output = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, check=True, **box.options(env)
    ).stdout
    return time.perf_counter() - start, output


def main(box):
    ours = {}
    for name, program in (("a job file", JOB), ("a script", (SCRIPT, DATA, RATES))):
        seconds, output = timed(box, DTRAIN, "sweep", "--trials", 32, "--slots", 2, "--json", *program)
        result = json.loads(output)
        ours[name] = seconds, result["best"]["metric"]
        print(f"{name}: {seconds:.1f} s", flush=True)
    rates = [rate for trial in result["trials"] for rate in trial["settings"].values()]
    timed(box, PEER_PYTHON, "-c", "")
    alone = (
        "unshare",
        "--net",
        "--uts",
        "sh",
        "-c",
        'ip link set lo up && hostname localhost && exec "$@"',
        "-",
    )
    for peer, reuses in (("Ray Tune", False), ("Ray Tune, reusing actors", True)):
        theirs, output = timed(box, *alone, PEER_PYTHON, SCRIPT, DATA, "--ray", reuses, *rates)
        best = float(re.search(r"(?m)^best (\S+)", output)[1])
        for name, (seconds, loss) in ours.items():
            compare(
                f"32 trials of {name} (best loss {loss:.4f} against {best:.4f})", seconds, theirs, "s", peer
            )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Sandbox(Path(folder)))
