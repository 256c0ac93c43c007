"""A mistake in a job or its data is refused by name, once, before any training."""

import gzip
import re

import numpy as np
import pytest
from harness import ROOT
from jobs import MLP, TEST_WORKER, Job, arrays, layer, linear, pictures, sequential
from PIL import Image

DEMO = ROOT / "configs" / "fashion-mnist.yaml"
IMAGES = ROOT / "configs" / "data" / "fashion-mnist" / "train-images-idx3-ubyte.gz"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("train.epocs=1", "train.epocs: unknown key; did you mean epochs?"),
        ("train.precision=fp8", "choose from fp32, bf16, fp16"),
        ("train.global_batch_size=0", "expected a whole number from 1"),
        ("train.epochs=1e12", "expected a whole number from 1"),
        ("train.scaler.init_scale=2", "only precision: fp16 scales its loss"),
        ("train.clip_grad_norm=1 train.clip_grad_value=1", "not both"),
        ("train.device=cuda", "there is no GPU"),
        ("train.cuda_graph=true", "it needs a GPU"),
        ("parallel.process_group.backend=nccl", "nccl needs GPUs"),
        ("parallel.process_group.bucket_cap_mb=1", "it belongs in parallel.ddp"),
        ("parallel.ddp.timeout_seconds=1", "it belongs in parallel.process_group"),
        ("parallel.ddp.growth_factor=1.5", "it belongs in train.scaler"),
        ("parallel.ddp.static_graph=true", "parallel.ddp.static_graph: unknown key"),
        ("data.train.multiprocessing_context=fork", "multiprocessing_context: unknown key"),
        ("data.train.shuffle=None", 'expected true or false, not "None"'),
        ("data.train.drop_last=true train.global_batch_size=51", "no full batch would be left"),
        ("data.train.inputs=gone.npy", "cannot read gone.npy: No such file"),
        ("data.train.inputs=job.json", "job.json is not a plain .npy array"),
        ("data.train.targets=eval-targets.npy", "one holds 50 samples and the other 23"),
        ("data.train.transforms=[{type:~RandomCrop,~size:~9}]", "cannot crop 9 x 9 from an image of 8 x 8"),
        ("data.eval=null checkpoint.best=loss", "the job needs data.eval"),
        ("model.layers.2.type=Tahn", "did you mean Tanh?"),
        ("model.layers.1.in_features=100", "model.layers.1: cannot take Float[2, 192]"),
        ("model.layers.1.in_features=1e9 model.layers.1.out_features=1e9", "is too large"),
        ("model.layers.3.out_features=2", "a label does not fit the model's 2 classes"),
        ("model.frozen=[*]", "not valid YAML"),
        ("model.frozen=['*']", "no parameter to train"),
        ("model.frozen=[backbone]", '"backbone" matches no parameter'),
        ("model.weights=job.json", "it is not a safetensors file"),
        ("model.frozen=['1'] optimizer.groups=[{params:~['1']}]", "matches only frozen weights"),
        ("optimizer.groups=[{params:~[]}]", "cannot be empty"),
        ("optimizer.groups=[{params:~['1']},{params:~['*.bias']}]", "1.bias is also in optimizer.groups.0"),
        ("optimizer.betas=[0.9,0.99]", "optimizer.betas: unknown key"),
        ("scheduler={type:~OneCycleLR,~max_lr:~1,~total_steps:~13}", "it is 13, but the plan has 12"),
        ("loss.input=model.7", 'there is no module "model.7"'),
        ("loss={type:~KDLoss,~temperature:~2}", "the job has no teacher"),
        ("loss.type=MSELoss", "cannot compare Float[2, 4] with Long[2]"),
        ("stages=[{epochs:~1}]", "each stage gives its own epochs"),
    ],
)
def test_a_mistake_is_named(box, overrides, message):
    arguments = [override.replace("~", " ") for override in overrides.split()]
    assert message in Job(box).check(*arguments, status=2, env={"CUDA_VISIBLE_DEVICES": ""})


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_group_that_would_train_nothing_is_refused_with_every_reason_once(box, precision):
    Job(box)
    box.write(
        "job.yaml",
        f"""
        data:
          train: {{type: numpy, inputs: train-inputs.npy, targets: train-targets.npy}}
        model: {{type: ResNet, depth: 8, num_classes: 4}}
        loss: {{type: CrossEntropyLoss}}
        train: {{epochs: 1, global_batch_size: 4, precision: {precision}}}
        optimizer:
          type: AdamW
          amsgrad: None
          groups:
            - params: [cls_token]
              is_teacher: None
              module: None
        """,
    )
    result = box.launch("--nproc-per-node", 3, "--max-restarts", 2, "job.yaml", status=2)
    (attempt,) = box.report()["attempts"]
    assert (result.stdout + result.stderr).count("job.yaml:8") == 1
    for mistake in [
        "job.yaml:8: optimizer.amsgrad: expected true or false",
        'job.yaml:10: optimizer.groups.0.params: "cls_token" matches no parameter',
        "job.yaml:11: optimizer.groups.0.is_teacher: unknown key",
        "job.yaml:12: optimizer.groups.0.module: unknown key",
    ]:
        assert attempt["root_cause"]["message"].count(mistake) == result.stderr.count(mistake) == 1
    assert not (box.folder / "runs").exists()


def test_a_teacher_needs_weights_that_fit_and_a_loss_that_uses_it(box):
    job = Job(box)
    job.run()
    job.spec["teacher"] = MLP
    assert "teacher.weights: this key is required" in job.check(status=2)
    assert "no loss uses it" in job.check("teacher.weights=out/model.safetensors", status=2)
    text = job.check("teacher.weights=out/model.safetensors", "teacher.layers.3.out_features=5", status=2)
    assert "3.bias is Float[4], not Float[5]" in text


def test_an_update_with_no_gradient_names_the_groups(box):
    job = Job(box, worker=TEST_WORKER, model=sequential(*MLP["layers"], layer("Fault")))
    assert (
        "no parameter of the optimizer's groups (all)" in job.run(env={"FAULT": "detach 0 1"}, status=2).text
    )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda packed: packed[:50000], "it is truncated"),
        (lambda packed: packed[:50000] + b"x" + packed[50001:], "it is damaged"),
        (lambda packed: gzip.decompress(packed)[:-1], "is truncated: its header promises"),
        (lambda packed: b"", "is not an IDX file"),
        (lambda packed: b"\0\0\x08\x03" + b"\xff" * 12, "is truncated: its header promises"),
    ],
)
def test_a_bad_idx_file(box, damage, message):
    (box.folder / "bad").write_bytes(damage(IMAGES.read_bytes()))
    result = box.launch("--nproc-per-node", 2, DEMO, "data.train.images=bad", status=2)
    assert (result.stdout + result.stderr).count(message) == 1


@pytest.mark.parametrize("name", ["9.png", "9.jpg"])
def test_a_corrupt_image_is_reported_with_its_file(box, name):
    for index, image in enumerate(pictures(10, 0)[0].transpose(0, 2, 3, 1)):
        path = box.write(f"photos/cat/{index}{name[1:]}", "")
        Image.fromarray(image).save(path)
    path.write_bytes(path.read_bytes()[:-30])
    job = Job(box, data={"train": layer("image_folder", root="photos"), "eval": None})
    assert f"cannot decode photos/cat/{name}" in job.run(ranks=2, status=2).text

    Image.new("RGB", (9, 9)).save(path)
    assert re.search(f"photos/cat/{name}: .*cannot take", job.check(status=2))
    path.rename(path.with_stem("5"))
    assert re.search(
        r"different sizes.*photos/cat/5\S+ gives 9 x 9", job.run(status=2).text.replace("\n", " ")
    )


def test_a_jpeg_without_a_picture_does_not_pass_for_the_one_before(box):
    Image.new("RGB", (8, 8)).save(box.write("photos/cat/1.jpg", ""))
    box.write("photos/cat/2.jpg", "").write_bytes(b"\xff\xd8\xff\xd9")
    job = Job(box, data={"train": layer("image_folder", root="photos"), "eval": None})
    assert "cannot decode photos/cat/2.jpg: it holds no picture" in job.check(status=2)


@pytest.mark.parametrize(
    ("inputs", "labels", "message"),
    [
        (np.float32, np.array([0, 1, 2, 3, 4]), "sample 4: .*does not fit the model's 4 classes"),
        (np.float32, np.array([0, 1, 2, -1, 3]), "sample 3: .*which count from 0"),
        (np.float32, np.zeros(5, np.float32), "class labels must be whole numbers"),
        (np.int64, np.zeros(5, np.int64), "save features as float32"),
        (np.float32, np.array(list("abcde")), "save it as numbers"),
    ],
)
def test_a_table_that_does_not_fit_is_refused_before_training(box, inputs, labels, message):
    table = arrays(box, "table", np.ones((5, 192), inputs), labels)
    assert re.search(message, Job(box, data={"train": table, "eval": None}).check(status=2))


def test_the_plan_says_what_an_image_folder_holds_and_leaves_out(box):
    for name in ("cat/1.png", "dog/2.JPG", "dog/3.webp"):
        Image.new("RGB", (8, 8)).save(box.write(f"photos/{name}", ""))
    photos = layer("image_folder", root="photos", transforms=[layer("ToTensor")])
    plan = Job(box, data={"train": photos, "eval": None}).check()
    for part in [
        "2 samples",
        "Float[1, 3, 8, 8]",
        '0 "cat", 1 "dog"',
        "PNG: photos/dog/3.webp",
        "nothing to do",
    ]:
        assert part in plan


def test_targets_that_could_not_follow_a_flip_are_refused(box):
    masks = arrays(box, "masks", pictures(5, 0)[0], np.zeros((5, 8, 8), np.int64))
    job = Job(box, data={"train": masks | {"transforms": [layer("RandomHorizontalFlip", p=1)]}})
    assert "could not follow" in job.check(status=2)


def test_the_plan(box):
    job = Job(
        box,
        model=sequential(layer("Flatten"), linear(192, 16), linear(16, 4), frozen=["1.weight"]),
        optimizer=layer("SGD", lr=0.1, momentum=0.9, groups=[{"params": ["*.bias"], "weight_decay": 0.5}]),
        scheduler=layer("OneCycleLR", max_lr=0.25),
        train={"micro_batch_size": 3},
    )
    plan = " ".join(job.check().split())
    for part in [
        "Steps 12: 3 epochs of 4",
        "16 samples, as 6 rounds on 1 worker, each of at most 3; an epoch's last has 2",
        "weight_decay 0.5 1.bias, 2.bias",
        "the rest: 64 parameters",
        "Frozen 1.weight",
        "step 1 0.01 ",
        "step 12 1e-06",
        "optimizer.lr is taken over by OneCycleLR",
        "optimizer.momentum is taken over by OneCycleLR",
    ]:
        assert part in plan
    assert not (box.folder / "runs").exists()
