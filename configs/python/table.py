"""A table with numbers and one column of categories. The rows of parcels.csv are made up."""

import pandas
import torch
from torch import nn


class Table(torch.utils.data.Dataset[dict[str, torch.Tensor]]):
    """The keys of a sample are the names of the model's arguments."""

    def __init__(self, file: str, label: str, category: str) -> None:
        frame = pandas.read_csv(file)
        labels, categories = pandas.Categorical(frame.pop(label)), pandas.Categorical(frame.pop(category))
        self.classes = list(labels.categories)
        self.columns = {
            "numbers": torch.tensor(((frame - frame.mean()) / frame.std()).to_numpy(), dtype=torch.float32),
            "category": torch.tensor(categories.codes, dtype=torch.int64),
            "label": torch.tensor(labels.codes, dtype=torch.int64),
        }

    def __len__(self) -> int:
        return len(self.columns["label"])

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        return {name: column[index] for name, column in self.columns.items()}


class Network(nn.Module):
    def __init__(self, numbers: int, categories: int, classes: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(categories, 4)
        self.layers = nn.Sequential(nn.Linear(numbers + 4, 16), nn.Tanh(), nn.Linear(16, classes))

    def forward(self, numbers: torch.Tensor, category: torch.Tensor) -> torch.Tensor:
        scores: torch.Tensor = self.layers(torch.cat([numbers, self.embedding(category)], 1))
        return scores
