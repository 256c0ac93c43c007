"""One trial of bench_sweep.py: a small classifier on the sample data, which reports after each epoch.

usage: tuned.py DATA LR     or, for a whole sweep under Ray Tune, tuned.py DATA --ray REUSE_ACTORS LR...
"""

import gzip
import sys

import numpy as np
import torch

EPOCHS = 10


def load(folder, part):
    def read(name, header):
        with gzip.open(f"{folder}/{part}-{name}-ubyte.gz") as file:
            return torch.tensor(np.frombuffer(file.read(), np.uint8, offset=header))

    return read("images-idx3", 16).view(-1, 784) / 255, read("labels-idx1", 8).long()


def train(folder, lr, report):
    torch.manual_seed(0)
    (images, labels), (test_images, test_labels) = load(folder, "train"), load(folder, "t10k")
    model = torch.nn.Sequential(torch.nn.Linear(784, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10))
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr)
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(labels)).split(64):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
        with torch.no_grad():
            report({"val_loss": torch.nn.functional.cross_entropy(model(test_images), test_labels).item()})


def sweep_with_ray(folder, reuse_actors, rates):
    import os

    import ray
    from ray import tune

    ray.init(num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1")
    asha = tune.schedulers.ASHAScheduler(max_t=EPOCHS, grace_period=1, reduction_factor=4)
    results = tune.Tuner(
        lambda config: train(folder, config["lr"], tune.report),
        param_space={"lr": tune.grid_search(rates)},
        tune_config=tune.TuneConfig(metric="val_loss", mode="min", scheduler=asha, reuse_actors=reuse_actors),
        run_config=tune.RunConfig(storage_path=os.path.abspath("ray"), verbose=0),
    ).fit()
    print("best", results.get_best_result().metrics["val_loss"])


if __name__ == "__main__" and sys.argv[2] == "--ray":
    sweep_with_ray(sys.argv[1], sys.argv[3] == "True", list(map(float, sys.argv[4:])))
elif __name__ == "__main__":
    import dtrain

    train(sys.argv[1], float(sys.argv[2]), dtrain.log)
