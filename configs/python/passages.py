"""A text file as a data set for a causal language model."""

from pathlib import Path

import torch
import transformers


class Passages(torch.utils.data.Dataset[dict[str, torch.Tensor]]):
    def __init__(self, file: str, tokenizer: str, length: int) -> None:
        text = Path(file).read_text(encoding="utf-8-sig")
        tokens = transformers.AutoTokenizer.from_pretrained(tokenizer)(text, verbose=False)["input_ids"]
        self.passages = torch.tensor(tokens).unfold(0, length, length)

    def __len__(self) -> int:
        return len(self.passages)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        return {"input_ids": self.passages[index], "labels": self.passages[index]}
