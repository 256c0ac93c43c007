"""Runs one command line under `accelerate launch` and under dtrain, to compare what their workers get."""

import json
import sys
from pathlib import Path

import yaml

ACCELERATE = [sys.executable, "-m", "accelerate.commands.accelerate_cli", "launch"]
DUMP = """
    import json, os, sys
    with open(f"{sys.argv[1]}-{os.environ.get('RANK', 0)}.json", "w") as file:
        json.dump({**os.environ, "arguments": sys.argv[2:]}, file)
"""
# What differs from run to run, or between torchrun and dtrain.
OWN = ("DTRAIN_", "TORCHELASTIC_", "MASTER_PORT", "PYTHONUNBUFFERED")
RANKS = ("RANK", "WORLD_SIZE", "GROUP_", "ROLE_", "LOCAL_", "MASTER_", "TORCH_NCCL_ASYNC")

FSDP = {
    "fsdp_version": 2,
    "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
    "fsdp_transformer_layer_cls_to_wrap": "GPT2Block",
    "fsdp_reshard_after_forward": True,
    "fsdp_state_dict_type": "SHARDED_STATE_DICT",
}


def save(box, name="config.yaml", **keys):
    whole = {"compute_environment": "LOCAL_MACHINE", "num_machines": 1, "num_processes": 2, "use_cpu": False}
    return box.write(name, yaml.safe_dump(whole | keys))


def dumped(box, name):
    return [json.loads(Path(path).read_text()) for path in sorted(box.folder.glob(f"{name}-*.json"))]


def compare(box, keys, flags=(), processes=2):
    """Returns the variables of rank 0."""
    words = [*(["--config_file", save(box, **keys)] if keys else []), *flags, box.write("dump.py", DUMP)]
    env = {"HF_HOME": box.folder / "hf", "PYTHON_EXEC": sys.executable}
    box.run(*ACCELERATE[1:], *words, "theirs", "--cpu", program=ACCELERATE[0], env=env, status=0)
    box.launch(*words, "ours", "--cpu", env=env)
    ours, theirs = dumped(box, "ours"), dumped(box, "theirs")
    assert len(ours) == processes
    # Outside torchrun, Accelerate starts one process and gives it no rank.
    left_out = OWN if "RANK" in theirs[0] else OWN + RANKS
    repeated = {name.upper() for name in box.env if not name.isupper()}
    for one, other in zip(ours, theirs, strict=False):
        one, other = (
            {
                name: value
                for name, value in each.items()
                if not name.startswith(left_out) and name not in repeated
            }
            for each in (one, other)
        )
        assert one == other
    return ours[0]
