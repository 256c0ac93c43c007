"""Steps real models in one of several ways, and prints the median step of each.

usage: python_models.py engine|engine-fsdp|ddp|tuned-ddp|fsdp2|trainer MODEL:BATCH...
BATCH is each rank's. $STEPS is how many are timed, after three that are not.
"""

import itertools
import json
import os
import resource
import statistics
import sys
import time

import timm
import torch
import torch.distributed as dist
import transformers

WARM_UP = 3
STEPS = WARM_UP + int(os.environ.get("STEPS", 5))
RANKS = int(os.environ["WORLD_SIZE"])
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def gpt2(layers, width, vocabulary):
    sizes = {"n_layer": layers, "n_embd": width, "n_head": width // 64, "vocab_size": vocabulary}
    config = transformers.GPT2Config(
        **sizes, n_positions=128, use_cache=False, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config)


def tokens(vocabulary):
    ids = torch.randint(vocabulary, (128,))
    return {"input_ids": ids, "labels": ids}


def image():
    return torch.randn(3, 224, 224), 1


MODELS = {
    "gpt2-5M": (lambda: gpt2(4, 256, 8192), lambda: tokens(8192)),
    "gpt2-81M": (lambda: gpt2(6, 768, 50257), lambda: tokens(50257)),
    "gpt2-300M": (lambda: gpt2(20, 1024, 50257), lambda: tokens(50257)),
    "bert-base": (
        lambda: transformers.BertForSequenceClassification(transformers.BertConfig()),
        lambda: {"input_ids": torch.randint(30000, (128,)), "labels": 1},
    ),
    "resnet18": (lambda: timm.create_model("resnet18"), image),
    "vit-small": (lambda: timm.create_model("vit_small_patch16_224"), image),
}


def in_engine(way, build, samples, batch):
    import dtrain

    result = dtrain.fit(
        model=build,
        data={"train": samples},
        loss=None if isinstance(samples[0], dict) else {"type": "CrossEntropyLoss"},
        optimizer={"type": "AdamW", "lr": 1e-4},
        train={"steps": STEPS, "global_batch_size": batch * RANKS, "log_every": 1},
        parallel={"shard": "parameters" if way == "engine-fsdp" else "none"},
    )
    return [json.loads(row)["time"] for row in (result.output / "metrics.jsonl").read_text().splitlines()]


def in_trainer(_way, build, samples, batch):
    times = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            times.append(time.perf_counter())

    class Classifier(torch.nn.Sequential):
        def forward(self, images, labels):
            return {"loss": torch.nn.functional.cross_entropy(super().forward(images), labels)}

    is_text = isinstance(samples[0], dict)
    arguments = transformers.TrainingArguments(
        "out",
        use_cpu=DEVICE == "cpu",
        ddp_backend="gloo" if DEVICE == "cpu" else "nccl",
        per_device_train_batch_size=batch,
        max_steps=STEPS,
        save_strategy="no",
        disable_tqdm=True,
    )
    data = samples if is_text else [{"images": each, "labels": label} for each, label in samples]
    model = build() if is_text else Classifier(build())
    transformers.Trainer(model, arguments, train_dataset=data, callbacks=[Clock()]).train()
    return times


def shard(build):
    """As its manual has it: built without memory, and sharded block by block."""
    from torch.distributed.fsdp import fully_shard

    with torch.device("meta"):
        model = build()
    for name, module in list(model.named_modules()):
        if name.rpartition(".")[2].isdigit() and sum(map(str.isdigit, name.split("."))) == 1:
            fully_shard(module)
    fully_shard(model).to_empty(device=DEVICE)
    for tensor in model.parameters():
        tensor.detach().to_local().normal_(0, 0.02)
    for tensor in model.buffers():
        tensor.zero_()
    return model


def in_pytorch(way, build, samples, batch):
    if not dist.is_initialized():
        dist.init_process_group("gloo" if DEVICE == "cpu" else "nccl")
    tuned = way == "tuned-ddp"
    layout = torch.channels_last if tuned else torch.contiguous_format
    if way == "fsdp2":
        model = shard(build)
    else:
        model = build().to(DEVICE, memory_format=layout)
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=tuned)
    optimizer, times = torch.optim.AdamW(model.parameters(), 1e-4, fused=tuned or None), []
    for data in itertools.islice(torch.utils.data.DataLoader(samples, batch), STEPS):
        if isinstance(data, dict):
            loss = model(**{key: each.to(DEVICE) for key, each in data.items()}).loss
        else:
            scores = model(data[0].to(DEVICE, memory_format=layout))
            loss = torch.nn.functional.cross_entropy(scores, data[1].to(DEVICE))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        times.append(time.perf_counter())
    return times


way, *cases = sys.argv[1:]
for case in cases:
    name, batch = case.split(":")
    build, sample = MODELS[name]
    torch.manual_seed(0)
    samples = [sample() for _ in range(int(batch))] * (STEPS * RANKS)
    train = in_engine if way.startswith("engine") else in_trainer if way == "trainer" else in_pytorch
    times = train(way, build, samples, int(batch))[WARM_UP - 1 :]
    seconds = statistics.median(later - earlier for earlier, later in itertools.pairwise(times))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"measured {case} {seconds} {peak}\n", end="", flush=True)
os._exit(0)  # Gloo sometimes aborts as Python ends.
