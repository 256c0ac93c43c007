"""An ordinary script for each framework, which knows nothing of dtrain.

usage: frameworks.py trainer|lightning|accelerate
"""

import os
import sys
import time

os.environ["TOKENIZERS_PARALLELISM"] = "false"

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, GPT2Config


def after_step(seen=[]):  # noqa: B006
    if not seen and os.environ["RANK"] == "1":
        print(f"stepped {os.getpid()} {time.monotonic()}\n", end="", flush=True)
    seen.append(1)
    time.sleep(0.05)


def with_trainer():
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Steps(TrainerCallback):
        def on_step_end(self, *_, **__):
            after_step()

    arguments = TrainingArguments(
        "out",
        use_cpu=True,
        ddp_backend="gloo",
        max_steps=10**6,
        per_device_train_batch_size=2,
        disable_tqdm=True,
    )
    Trainer(model, arguments, train_dataset=data, callbacks=[Steps()]).train()


def with_lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return self.model(**batch).loss

        def on_train_batch_end(self, *_):
            after_step()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=-1, enable_progress_bar=False
    )
    trainer.fit(Module(), DataLoader(data, 2))


def with_accelerate():
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    ddp, optimizer, loader = accelerator.prepare(
        model, torch.optim.AdamW(model.parameters()), DataLoader(data, 2)
    )
    while True:
        for batch in loader:
            accelerator.backward(ddp(**batch).loss)
            optimizer.step()
            optimizer.zero_grad()
            after_step()


model = AutoModelForCausalLM.from_config(GPT2Config(n_layer=2, n_embd=64, n_head=2, vocab_size=1000))
data = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(1000, (4096, 32))]
globals()[f"with_{sys.argv[1]}"]()
