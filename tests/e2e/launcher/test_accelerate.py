"""The command lines of `accelerate launch`. check_accelerate.py has more, and DeepSpeed's."""

import os

from accelerate.commands.launch import launch_command_parser
from launcher.accelerating import DUMP, FSDP, compare, dumped, save


def test_fsdp_from_a_file_and_flags_gives_accelerate_s_variables(box):
    keys = {"distributed_type": "FSDP", "mixed_precision": "bf16", "fsdp_config": FSDP}
    variables = compare(box, keys, ["--fsdp_offload_params", "true", "--dynamo-backend=inductor", "--debug"])
    assert (variables["FSDP_OFFLOAD_PARAMS"], variables["ACCELERATE_DYNAMO_BACKEND"]) == ("true", "INDUCTOR")


def test_a_kept_answer_lasts_only_as_long_as_its_file(box):
    """One process gets no LOCAL_RANK, or Accelerate would wrap its model in DDP."""
    saved, env = "hf/accelerate/default_config.yaml", {"HF_HOME": box.folder / "hf"}
    asks = box.write("python", '#!/bin/sh\n[ $1 = -c ] && echo >> asked\nexec python3 "$@"')
    words = ("--config_file", "default", box.write("dump.py", DUMP), "ours")
    for precision, times in (("fp16", 1), (None, 1), ("bf16", 2)):
        if precision:
            save(box, saved, distributed_type="NO", num_processes=1, mixed_precision=precision)
        box.launch(*words, env=env | {"PYTHON_EXEC": asks})
        (variables,) = dumped(box, "ours")
        assert (
            variables["ACCELERATE_MIXED_PRECISION"] == (precision or "fp16") and "LOCAL_RANK" not in variables
        )
        assert len((box.folder / "asked").read_text()) == times


def test_every_flag_of_accelerate_is_split_as_it_splits_it(box):
    """A stand-in interpreter shows which words reach Accelerate."""
    shared = set(box.launch("--print-completion", "tcsh").stdout.replace("(", " ").replace(")", " ").split())
    shared -= {"--config-file", "--num-processes", "--num-machines", "--mixed-precision"}
    words = []
    for action in launch_command_parser()._actions:
        names = [name for name in action.option_strings if name.startswith("--")]
        if names and names[0].replace("_", "-") not in shared:
            words += [word for name in names for word in ([name] if action.nargs == 0 else [name, "value"])]
    assert len(words) > 300
    python = box.write("python", "#!/bin/sh\nshift 2\nprintf '%s\\n' \"$@\" > words")
    box.launch(*words, "train.py", env={"PYTHON_EXEC": python}, status=1)
    assert (box.folder / "words").read_text().split() == words


def test_a_tpu_is_refused_by_name(box):
    script = box.write("dump.py", DUMP)
    assert "TPU" in box.launch("--config_file", save(box, distributed_type="XLA"), script, status=2).stderr


def test_a_saved_configuration_that_is_not_used_is_pointed_out_once(box):
    os.makedirs(box.folder / "accelerate")
    box.write("accelerate/__init__.py", "from . import accelerator")
    box.write("accelerate/accelerator.py", "")
    importing, looking = (
        box.write("a.py", "import accelerate"),
        box.write("b.py", "import importlib.util as u; u.find_spec('accelerate')"),
    )
    env = {"HF_HOME": box.folder / "hf"}
    assert box.launch(importing, env=env).stderr == ""
    save(box, "hf/accelerate/default_config.yaml")
    assert box.launch("--nproc-per-node", 2, importing, env=env).stderr.count("--config_file default") == 1
    assert box.launch(looking, env=env).stderr == ""
    assert box.launch(importing, env=env | {"ACCELERATE_MIXED_PRECISION": "no"}).stderr == ""
