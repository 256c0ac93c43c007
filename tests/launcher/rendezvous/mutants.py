"""Builds the simulation with one safeguard taken out at a time, and runs it. The sources are left as they are."""

import json
import re
import shlex
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
BUILD = ROOT / "build"

# What is taken out, the rule that it keeps, the file, and each piece of code with what replaces it.
MUTANTS = [
    (
        "comparing command lines",
        3,
        "command_digest.cpp",
        {"ours.digest.empty() || ours.digest == theirs.digest": "true"},
    ),
    (
        "announcing a successor at the endpoint",
        1,
        "coordinator_link_search.cpp",
        {'rival_address_ = "";': "{}"},
    ),
    (
        "reading etcd's record before standing",
        2,
        "coordinator_link_search.cpp",
        {"endings_ = view.ended;": "", "ours.attempts > 0) {": "false) {"},
    ),
    (
        "killing superseded workers",
        1,
        "node_decisions.cpp",
        {"attempt.superseded || killed_at_": "killed_at_"},
    ),
    (
        "stepping down without etcd",
        5,
        "coordinator_host.cpp",
        {"contested || out_.reached(proposed_at_ + lease)": "contested"},
    ),
    (
        "a node's lease",
        1,
        "node_decisions.cpp",
        {"attempt_->vouched_for || !out_.reached(lease_until_)": "true"},
    ),
    ("waiting out the leases", 1, "coordinator_attempts.cpp", {"node_wait_.since + rules_.silence": "0"}),
    (
        "taking over only within the lease",
        2,
        "coordinator_link.cpp",
        {
            "if (in_lease && named) inherits_until_ = known_.lease_until;": "if (named) inherits_until_ = kNever;"
        },
    ),
    ("naming a successor", 4, "coordinator_link.cpp", {"if (in_lease && named)": "if (false)"}),
    (
        "keeping the first cause",
        6,
        "live_attempt.cpp",
        {"after_stop || noticed > explained_at_ + kSameMomentSeconds": "false"},
    ),
]


def build(folder, name, changes):
    source = ROOT / "lib/launcher/rendezvous" / name
    text = source.read_text()
    for before, after in changes.items():
        assert text.count(before) == 1, f"{name} no longer has `{before}` exactly once: update this table"
        text = text.replace(before, after)
    (folder / name).write_text(text)
    commands = json.loads((BUILD / "compile_commands.json").read_text())
    unit = next(each for each in commands if f'"{source}"' in Path(each["file"]).read_text())
    (folder / "unit.cpp").write_text(Path(unit["file"]).read_text().replace(str(source), str(folder / name)))
    compiler = shlex.split(unit["command"])
    compiler = compiler[: compiler.index("-o")]
    compiler += ["-w", f"-I{source.parent}", "-o", folder / "mutant.o", "-c", folder / "unit.cpp"]
    subprocess.run(compiler, cwd=BUILD, check=True)

    # An object that comes first keeps the linker from taking the library's.
    steps = subprocess.check_output(
        [ROOT / ".deps/bin/ninja", "-C", BUILD, "-t", "commands", "simulate"], text=True
    )
    link = steps.splitlines()[-1].replace("-o tests/simulate", f"{folder}/mutant.o -o {folder}/simulate")
    subprocess.run(link, shell=True, cwd=BUILD, check=True)
    return folder / "simulate"


def main(schedules="10000"):
    missed = 0
    for safeguard, rule, name, changes in MUTANTS:
        with tempfile.TemporaryDirectory() as folder:
            program = build(Path(folder), name, changes)
            output = subprocess.run([program, schedules], capture_output=True, text=True, check=False).stdout
        broken = Counter(map(int, re.findall(r"(?m)^seed \d+: rule (\d)", output)))
        missed += not broken[rule]
        print(
            f"without {safeguard}: rule {rule} breaks in {broken[rule]} of {schedules} schedules", flush=True
        )
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
