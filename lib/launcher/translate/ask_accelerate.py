"""Runs `accelerate launch` with these flags up to the point where it would start something, and prints what
that was as JSON, after a record separator. So the variables are always those of the installed Accelerate."""

from __future__ import annotations

import io
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any, NoReturn

SCRIPT = "the script of dtrain"


class Launched(BaseException):
    """With the workers' variables, and whether torchrun would have started them."""


def refuse(reason: str) -> NoReturn:
    raise ValueError(reason)


def intercept_launchers() -> None:
    import torch.distributed.run
    from accelerate.commands import launch as command
    from accelerate.utils import launch

    def run(_: object) -> None:
        raise Launched(dict(os.environ), True)

    def popen(words: Any, *arguments: Any, **options: Any) -> Any:
        if SCRIPT in words:
            raise Launched(options["env"], False)
        return real_popen(words, *arguments, **options)

    real_popen = subprocess.Popen
    vars(subprocess).update(Popen=popen)
    vars(torch.distributed.run).update(run=run)
    # Ports and MPI are dtrain's business.
    vars(launch).update(is_port_in_use=lambda _: False, get_free_port=lambda: 0)
    vars(launch).update(_get_mpirun_args=lambda: [""] * 5)
    # It would write all variables into .deepspeed_env.
    vars(command).update(open=lambda *_: io.StringIO())


def flags_for(args: Any, is_distributed: bool) -> dict[str, Any]:
    # Outside torchrun Accelerate starts one process, and leaves more on the CPU to mpirun.
    processes = args.num_processes if is_distributed or args.cpu or args.use_cpu or args.use_deepspeed else 1
    machines = args.num_machines if processes > 1 else 1
    if processes % machines:
        refuse(f"num_processes is {processes}, which {machines} machines cannot share equally")
    flags = {"nproc-per-node": processes // machines, "hostfile": args.mpirun_hostfile}
    if machines == 1:
        # Where its default port is taken, Accelerate too finds a free one.
        port = args.main_process_port if args.main_process_port not in (0, 29500) else None
        return {
            **flags,
            "master-port": port,
            "plain-process": "" if processes == 1 and not is_distributed else None,
        }
    flags.update(
        {"nnodes": machines, "master-addr": args.main_process_ip, "master-port": args.main_process_port}
    )
    if args.use_deepspeed and not is_distributed and args.deepspeed_multinode_launcher != "nossh":
        filters = {"include": args.deepspeed_inclusion_filter, "exclude": args.deepspeed_exclusion_filter}
        if any(filters.values()):
            flags.update({"nproc-per-node": None, "nnodes": None, **filters})
        else:
            flags.update({"num-nodes": machines})
        return {**flags, "hostfile": args.deepspeed_hostfile, "no-local-rank": ""}
    return {**flags, "node-rank": None if args.mpirun_hostfile else args.machine_rank}


def ask(words: list[str]) -> dict[str, Any]:
    before = dict(os.environ)
    try:
        from accelerate.commands import launch
    except ModuleNotFoundError as error:
        refuse(f"{sys.executable} cannot import it ({error}). Install accelerate, or set PYTHON_EXEC")

    parser = launch.launch_command_parser()
    parser.error = refuse
    args = parser.parse_args([*words, SCRIPT])
    if args.training_script != SCRIPT:
        refuse(f"it does not take {args.training_script!r}. Put the script after all flags")
    if args.config_file == "default" and not os.path.exists("default"):
        args.config_file = launch.default_config_file
        if not os.path.isfile(args.config_file):
            refuse(f"there is no saved configuration at {args.config_file}. Run `accelerate config`")
    files = [launch.__file__, launch.default_config_file, args.config_file or ""]
    path = args.config_file or ("" if args.cpu else launch.default_config_file)
    if os.path.isfile(path) and re.search(
        rb"compute_environment\W+AMAZON_SAGEMAKER", Path(path).read_bytes()
    ):
        refuse(f"{path} is for SageMaker, where dtrain cannot launch. Use `accelerate launch`")
    for name in ("tpu_launcher", "tpu_pod_launcher"):
        setattr(
            launch, name, lambda _: refuse("dtrain cannot launch on a TPU (XLA). Use `accelerate launch`")
        )
    intercept_launchers()
    try:
        launch.launch_command(args)
        refuse("this release of it launches in a way that dtrain does not know. Upgrade dtrain")
    except Launched as launched:
        after, is_distributed = launched.args

    # Accelerate repeats each variable in capitals.
    known = {**{name.upper(): value for name, value in before.items()}, **before}
    variables = {
        name: value
        for name, value in after.items()
        if name.startswith(("ACCELERATE_", "FSDP_"))
        or (known.get(name) != value and not name.startswith("MASTER_"))
    }
    flags = {name: str(value) for name, value in flags_for(args, is_distributed).items() if value is not None}
    is_ignored = args.gradient_accumulation_steps is not None and not args.use_deepspeed
    note = "Accelerate passes gradient_accumulation_steps on only with DeepSpeed" if is_ignored else ""
    if "plain-process" in flags and args.num_processes > 1:
        note = "Accelerate starts one process here. For several, add --cpu or --multi_gpu"
    return {"variables": variables, "flags": flags, "files": files, "note": note}


if __name__ == "__main__":
    sys.path[:] = filter(None, sys.path)  # As for `accelerate`, the current folder is not on it.
    try:
        answer = ask(sys.argv[1:])
    except Exception as error:
        answer = {"error": str(error) or repr(error)}
    print("\n\x1e" + json.dumps(answer), flush=True)
    os._exit(0)
