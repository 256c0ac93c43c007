"""Using a trained model: `dtrain eval` and `dtrain predict`."""

import json
import shutil

import numpy as np
import pytest
import torch
from jobs import MLP, NOISY, TEST_WORKER, Job, arrays, conv, faulty, layer, linear, pictures, sequential
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file
from torch.nn import functional
from torch_models import build_model

NAMES = ["ant", 'b"ee', "cat", "döe"]


def snapshot(folder):
    return {
        path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")
    }


def score(box, *arguments):
    return json.loads(box.run("eval", "--json", "job.json", *arguments, status=0).stdout)


def predict(box, *arguments):
    return [
        json.loads(line) for line in box.run("predict", "job.json", *arguments, status=0).stdout.splitlines()
    ]


def trained(job, output):
    model = build_model(job.spec["model"]).eval()
    model.load_state_dict(load_file(output.folder / "model.safetensors"))
    return model.requires_grad_(False)


def write_photos(box, folder, count, seed, classes=range(4)):
    """Returns the images and labels in the order of their paths."""
    kept = {}
    for index, (image, label) in enumerate(zip(*pictures(count, seed), strict=True)):
        if label in classes:
            path = box.write(f"{folder}/{NAMES[label]}/{index:02}.png", "")
            Image.fromarray(image.transpose(1, 2, 0)).save(path)
            kept[str(path.relative_to(box.folder))] = image, label
    images, labels = zip(*(kept[path] for path in sorted(kept)), strict=True)
    return sorted(kept), torch.tensor(np.array(images)) / 255, torch.tensor(labels)


@pytest.mark.parametrize("workers", [1, 3])
def test_eval_gives_the_last_evaluation_and_changes_nothing(box, workers):
    job = Job(box, NOISY)
    job.run(output=None)
    (folder,) = (box.folder / "runs").iterdir()
    last = job.output(folder).evaluations()[-1]
    before = snapshot(box.folder / "runs")
    scored = score(box, "--nproc-per-node", workers)
    assert {key: scored[key] for key in last} == pytest.approx(last, rel=1e-5)
    assert (scored["data"], box.folder / scored["weights"]) == ("eval", folder / "model.safetensors")
    assert snapshot(box.folder / "runs") == before


def test_eval_takes_a_checkpoint_a_held_out_share_and_the_last_stage_s_loss(box):
    stages = [{"epochs": 1}, {"epochs": 1, "loss": layer("CrossEntropyLoss", label_smoothing=0.5)}]
    job = Job(box, train={"epochs": None}, stages=stages)
    job.spec["data"]["eval"] = {"split": 0.3}
    output = job.run()
    scored = score(box, "--weights", output.checkpoints()[-1])
    assert scored["loss"] == pytest.approx(output.evaluations()[-1]["loss"])
    assert scored["samples"] == 15


def test_eval_never_scores_another_split_or_another_model_unawares(box):
    job = Job(box, output="out", checkpoint={"best": "loss"})
    job.spec["data"]["eval"] = {"split": 0.3}
    job.run("seed=7")
    assert "seed was 7 and is now unset" in box.run("eval", "job.json", status=2).stderr
    other = ["eval", "job.json", "seed=7", "model.layers.2.type=ReLU"]
    assert "was Tanh and is now ReLU" in box.run(*other, status=2).stderr
    assert "Note: model is not the one" in box.run(*other, "--weights", "best.safetensors", status=0).stderr
    np.save(box.folder / "train-targets.npy", pictures(50, 3)[1])
    assert "data.train.targets was" in box.run("eval", "job.json", "seed=7", status=2).stderr


def test_eval_says_that_training_has_gone_on(box):
    job = faulty(box, output="out")
    job.run()
    job.run("train.epochs=9", env={"FAULT": "15 0 3"}, status=143)
    result = box.run("--eval", "job.json", program=TEST_WORKER, status=0)
    assert "--weights out/checkpoints/step-000000015.safetensors" in result.stderr


def test_class_names_travel_with_the_weights(box):
    write_photos(box, "train", 40, 0)
    paths, images, labels = write_photos(box, "test", 30, 1, classes=[1, 3])
    data = {
        "train": layer("image_folder", root="train"),
        "eval": None,
        "test": layer("image_folder", root="test"),
    }
    job = Job(box, data=data, output="out")
    output = job.run()
    with safe_open(output.folder / "model.safetensors", "pt") as file:
        assert json.loads(file.metadata()["classes"]) == NAMES
    logits = trained(job, output)(images)
    shutil.rmtree(box.folder / "train")

    scored = score(box, "--workers", 2)
    assert scored["data"] == "test"
    assert scored["loss"] == pytest.approx(functional.cross_entropy(logits, labels).item(), rel=1e-5)
    assert scored["accuracy"] == (logits.argmax(1) == labels).double().mean().item()

    (box.folder / "test").rename(box.folder / "new")
    rows = predict(box, "new")
    assert [row["input"] for row in rows] == [path.replace("test", "new") for path in paths]
    assert [row["class"] for row in rows] == [NAMES[label] for label in logits.argmax(1)]
    top = [[entry["probability"] for entry in row["top"]] for row in rows]
    np.testing.assert_allclose(top, logits.softmax(1).sort(descending=True).values, atol=1e-6)


def test_predictions_use_the_transforms_and_nothing_random(box):
    moves = [
        layer("RandomCrop", size=8, padding=2),
        layer("RandomHorizontalFlip"),
        layer("Normalize", mean=0.4, std=0.2),
    ]
    job = Job(box, data={"train": {"transforms": moves}, "eval": None, "classes": NAMES}, output="out")
    model = trained(job, job.run())
    images = pictures(37, 5)[0]
    np.save(box.folder / "new.npy", images)
    Image.fromarray(images[0].transpose(1, 2, 0)).save(box.folder / "a=b.png")
    logits = model((torch.tensor(images) / 255 - 0.4) / 0.2)

    rows = predict(box, "new.npy", "a=b.png", "train.micro_batch_size=5")
    assert [row.get("index") for row in rows] == [*range(37), None]
    assert [row["class"] for row in rows] == [NAMES[label] for label in logits.argmax(1)[[*range(37), 0]]]
    predict(box, "new.npy", "--output", "logits.npy")
    np.testing.assert_allclose(np.load(box.folder / "logits.npy"), logits, atol=1e-5)


def test_images_of_any_size_come_out_as_images(box):
    images = pictures(10, 0)[0]
    model = sequential(conv(3, 12, padding=1), layer("PixelShuffle", upscale_factor=2))
    data = arrays(box, "twice", images, images.repeat(2, 2).repeat(2, 3))
    job = Job(box, data={"train": data, "eval": None}, model=model, loss=layer("MSELoss"), output="out")
    model = trained(job, job.run())
    for name, image in {"small.png": images[0], "more/wide.png": np.hstack(images[:2])}.items():
        Image.fromarray(image.transpose(1, 2, 0)).save(box.write(f"new/{name}", ""))
    predict(box, "new", "-o", "large")
    expected = model(torch.tensor(np.hstack(images[:2]))[None] / 255)[0].clamp(0, 1).permute(1, 2, 0) * 255
    np.testing.assert_allclose(Image.open(box.folder / "large/more/wide.png"), expected, atol=0.51)
    assert "would overwrite an input" in box.run("predict", "job.json", "new", "-o", "new", status=2).stderr
    assert (
        "does not fit in one array" in box.run("predict", "job.json", "new", "-o", "all.npy", status=2).stderr
    )
    assert not list(box.folder.glob("all.npy*"))


@pytest.mark.parametrize("loss", ["BCEWithLogitsLoss", "MSELoss"])
def test_binary_and_real_outputs(box, loss):
    rows = np.random.default_rng(0).normal(size=(20, 3)).astype(np.float32)
    data = arrays(box, "table", rows, np.float32(rows[:, 0] > 0))
    job = Job(
        box,
        data={"train": data, "eval": None},
        model=sequential(linear(3, 1)),
        loss=layer(loss),
        output="out",
    )
    outputs = trained(job, job.run())(torch.tensor(rows))
    predicted = predict(box, "table-inputs.npy")
    if loss == "MSELoss":
        np.testing.assert_allclose([row["output"] for row in predicted], outputs, atol=1e-6)
    else:
        assert [row["label"] for row in predicted] == (outputs[:, 0] > 0).tolist()
        np.testing.assert_allclose(
            [row["probability"] for row in predicted], outputs[:, 0].sigmoid(), atol=1e-6
        )


def test_tokens_get_a_label_for_each_position(box):
    (np.arange(400, dtype=np.uint16) % 6).tofile(box.folder / "text.bin")
    source = layer("tokens", file="text.bin", dtype="uint16", sequence_length=6)
    model = sequential(layer("Embedding", num_embeddings=6, embedding_dim=6), linear(6, 6))
    job = Job(box, data={"train": source, "eval": source}, model=model, optimizer={"lr": 3}, output="out")
    job.run("checkpoint.best=perplexity")
    np.save(box.folder / "prompts.npy", np.uint8([0, 1, 2, 5, 5, 3]))
    assert predict(box, "prompts.npy", "--weights", "out/best.safetensors")[0]["labels"] == [1, 2, 3, 0, 0, 4]
    assert score(box)["perplexity"] < 1.2


def test_mistakes_in_using_a_model(box):
    job = Job(box, model=MLP)
    job.arguments()

    def refusal(*arguments):
        return box.run(*arguments, status=2).stderr

    assert "has not been trained here" in refusal("eval", "job.json")
    job.run()
    np.save(box.folder / "narrow.npy", np.zeros((2, 5), np.float32))
    for arguments, words in {
        ("eval", "data.eval=null"): "add data.test or data.eval",
        ("eval", "trian.precision=bf16"): "did you mean train?",
        ("eval", "model.layers.3.out_features=5"): "out/model.safetensors: the weights do not fit",
        ("predict",): "nothing to predict from",
        ("predict", "gone.png"): "cannot read the input gone.png",
        ("predict", "narrow.npy"): "cannot predict from narrow.npy",
        ("predict", "eval-inputs.npy", "-o", "eval-inputs.npy"): "is one of the inputs",
        ("predict", "eval-inputs.npy", "-o", "out/metrics.jsonl"): "the job's own",
        ("predict", "job.json"): "is not a JPEG or PNG image",
        ("predict", "eval-inputs.npy", "-o", "labels.csv"): "end it in .jsonl or .npy",
    }.items():
        assert words in refusal(arguments[0], "job.json", "output=out", *arguments[1:])
