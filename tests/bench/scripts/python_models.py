"""Steps real models in one of several ways.

usage: python_models.py engine|engine-fsdp|ddp|tuned-ddp|fsdp2|trainer MODEL:BATCH...
BATCH is each rank's. With $TURNS, it steps when that socket says so. Without, it takes four steps to their
end, and prints its peak memory.
"""

import contextlib
import itertools
import os
import resource
import socket
import sys
import time

import timm
import torch
import torch.distributed as dist
import transformers

STEPS = 200 if "TURNS" in os.environ else 4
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


class CaseEnded(Exception):
    pass


class Turns:
    """Asks for a turn by sending the seconds that a step took in the last. The answer is how many to take."""

    def __init__(self, path):
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.connect(path)
        self.steps = self.left = self.start = 0

    def between_steps(self):
        self.left -= 1
        if self.left > 0:
            return
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        self.socket.sendall(b"%f" % ((time.perf_counter() - self.start) / (self.steps or 1)))
        self.steps = self.left = int(self.socket.recv(100))
        if not self.steps:
            raise CaseEnded
        self.start = time.perf_counter()

    def timed(self, model):
        model.register_forward_pre_hook(lambda module, _: self.between_steps() if module.training else None)
        return model


def in_engine(way, build, samples, batch):
    import dtrain

    dtrain.fit(
        model=build,
        data={"train": samples},
        loss=None if isinstance(samples[0], dict) else {"type": "CrossEntropyLoss"},
        optimizer={"type": "AdamW", "lr": 1e-4},
        train={"steps": STEPS, "global_batch_size": batch * RANKS},
        parallel={"shard": "parameters" if way == "engine-fsdp" else "none"},
    )


def in_trainer(_way, build, samples, batch):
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
    transformers.Trainer(model, arguments, train_dataset=data).train()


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
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=tuned or None)
    for data in itertools.islice(torch.utils.data.DataLoader(samples, batch), STEPS):
        if isinstance(data, dict):
            loss = model(**{key: each.to(DEVICE) for key, each in data.items()}).loss
        else:
            scores = model(data[0].to(DEVICE, memory_format=layout))
            loss = torch.nn.functional.cross_entropy(scores, data[1].to(DEVICE))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


way, *cases = sys.argv[1:]
turns = Turns(os.environ["TURNS"]) if "TURNS" in os.environ else None
train = in_engine if way.startswith("engine") else in_trainer if way == "trainer" else in_pytorch
for case in cases:
    name, batch = case.split(":")
    build, sample = MODELS[name]
    torch.manual_seed(0)
    samples = [sample() for _ in range(int(batch))] * (STEPS * RANKS)
    with contextlib.suppress(CaseEnded):
        train(way, lambda build=build: turns.timed(build()) if turns else build(), samples, int(batch))
print(f"peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024}\n", end="", flush=True)
os._exit(0)  # Gloo sometimes aborts as Python ends.
