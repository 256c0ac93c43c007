"""More of Accelerate's configurations, and real DeepSpeed jobs through a kill.

scripts/peer-python -m pytest tests/e2e/launcher/check_accelerate.py
"""

import re
import sys

import pytest
from harness import free_port
from launcher.accelerating import ACCELERATE, DUMP, FSDP, compare, dumped, save

ZERO = {"zero_stage": 2, "gradient_accumulation_steps": 2, "gradient_clipping": 1.0, "zero3_init_flag": False}
DYNAMO = {"dynamo_backend": "INDUCTOR", "dynamo_mode": "max-autotune", "dynamo_use_fullgraph": True}
FSDP1 = {
    "fsdp_sharding_strategy": "SHARD_GRAD_OP",
    "fsdp_min_num_params": 2000,
    "fsdp_use_orig_params": False,
}
MESH = {"parallelism_config_dp_shard_size": 1, "parallelism_config_tp_size": 2}
CASES = {
    "one process": ({"distributed_type": "NO", "num_processes": 1, "mixed_precision": "bf16"}, "", 1),
    "cpu": ({"distributed_type": "MULTI_CPU", "use_cpu": True}, "", 2),
    "cpu by flags": ({}, "--cpu --num_processes 1 --num_cpu_threads_per_process 3", 1),
    "gpus": ({"distributed_type": "MULTI_GPU", "gpu_ids": "0,1", "mixed_precision": "fp16"}, "", 2),
    "gpus by flags": ({}, "--multi_gpu --num_processes 3 --enable_cpu_affinity --role x", 3),
    "dynamo": ({"distributed_type": "MULTI_GPU", "dynamo_config": DYNAMO, "debug": True}, "", 2),
    "fsdp1": ({"distributed_type": "FSDP", "fsdp_config": FSDP1}, "--mixed_precision bf16", 2),
    "fsdp2 on a mesh": ({"distributed_type": "FSDP", "fsdp_config": FSDP, "parallelism_config": MESH}, "", 2),
    "deepspeed": (
        {"distributed_type": "DEEPSPEED", "deepspeed_config": ZERO, "mixed_precision": "bf16"},
        "",
        2,
    ),
    "deepspeed by flags": ({}, "--use_deepspeed --num_processes 2 --deepspeed_config_file zero.json", 2),
}

TRAIN = """
    import os, signal, torch, transformers
    from accelerate import Accelerator, InitProcessGroupKwargs

    accelerator = Accelerator(kwargs_handlers=[InitProcessGroupKwargs(backend="gloo")])
    torch.manual_seed(0)
    sizes = {"n_layer": 2, "n_embd": 16, "n_head": 2, "vocab_size": 32, "n_positions": 8}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0))
    loader = torch.utils.data.DataLoader(torch.randint(32, (8, 8)), batch_size=2)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=0.01), loader)
    first = 0
    if os.path.exists("saved"):
        accelerator.load_state("state")
        first = 2
    for epoch in range(first, 4):
        if epoch == 2 and not first and os.environ.get("KILL"):
            accelerator.save_state("state")
            accelerator.wait_for_everyone()
            if accelerator.process_index == 1:
                open("saved", "w").close()
                os.kill(os.getpid(), signal.SIGKILL)
        for tokens in loader:
            with accelerator.accumulate(model):
                loss = model(tokens, labels=tokens).loss
                accelerator.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
    accelerator.print("result", accelerator.distributed_type.value, accelerator.num_processes, loss.item())
    accelerator.end_training()
"""


@pytest.mark.parametrize("name", CASES)
def test_workers_get_accelerate_s_variables(box, name):
    keys, flags, processes = CASES[name]
    compare(box, keys, flags.split(), processes)


def test_sagemaker_is_refused_by_name(box):
    keys = "compute_environment: AMAZON_SAGEMAKER\ndistributed_type: 'NO'\nec2_instance_type: a\niam_role_name: b"
    assert "SageMaker" in box.launch("--config_file", box.write("c.yaml", keys), "a.py", status=2).stderr


def test_two_machines(box):
    keys = {
        "distributed_type": "MULTI_GPU",
        "num_machines": 2,
        "num_processes": 4,
        "main_process_ip": "127.0.0.1",
    }
    words = (
        "--config_file",
        save(box, **keys, main_process_port=free_port()),
        box.write("dump.py", DUMP),
        "ours",
    )
    nodes = [box.start("launch", "--machine_rank", rank, *words) for rank in range(2)]
    assert [node.wait() for node in nodes] == [0, 0]
    assert [(each["GROUP_RANK"], each["LOCAL_RANK"]) for each in dumped(box, "ours")] == [
        *zip("0011", "0101", strict=True)
    ]


@pytest.mark.parametrize("stage", [2, 3])
def test_a_killed_job_ends_as_one_under_accelerate_does(box, stage):
    """Accelerate applies FSDP only on an accelerator."""
    keys = {
        "distributed_type": "DEEPSPEED",
        "deepspeed_config": ZERO | {"zero_stage": stage},
        "main_process_port": 0,
    }
    words, env = (
        ("--config_file", save(box, **keys), box.write("train.py", TRAIN)),
        {"PYTHON_EXEC": sys.executable},
    )
    theirs = box.run(*ACCELERATE[1:], *words, program=ACCELERATE[0], env=env, status=0).stdout
    ours = box.launch("--max_restarts", 1, *words, env=env | {"KILL": 1}).stdout
    print(re.findall("result .*", ours))
    assert re.findall("result .*", ours) == re.findall("result .*", theirs) != []
    assert [
        attempt["root_cause"] and attempt["root_cause"]["ranks"] for attempt in box.report()["attempts"]
    ] == [[1], None]
