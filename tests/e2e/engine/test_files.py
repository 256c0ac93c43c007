"""Is it the file's content? What the model gets is what Pillow and NumPy read."""

import io
import json
import pickle
import re
import struct
import tarfile
import zlib

import numpy as np
import pytest
import torch
from harness import ENGINE
from jobs import MLP, Job, arrays, conv, layer, linear, sequential
from PIL import Image
from safetensors.numpy import save_file

NUMBERS = np.random.default_rng(0)
COLOURS = NUMBERS.integers(256, size=(17, 21, 4), dtype=np.uint8)


def decoded(box, source, samples):
    """Whether each value is as expected, from an L1 loss against a model that passes its input on."""
    job = Job(box, model=sequential(layer("PReLU", init=1)), loss=layer("L1Loss"), optimizer={"lr": 0})
    job.spec["data"] = {"train": source}
    job.arguments()
    save_file({"0.weight": np.ones(1, np.float32)}, box.folder / "one.safetensors")
    box.run("predict", "job.json", "--weights", "one.safetensors", "-o", "seen.npy", *samples, status=0)
    return np.load(box.folder / "seen.npy")


def encoded(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def chunk(name, body):
    return struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))


def deep_png(values):
    """Pillow writes 16 bits only for grey."""
    height, width, channels = values.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")


def photo(mode="RGB"):
    return Image.fromarray(COLOURS).convert(mode)


def with_segment(jpeg, marker, body):
    return jpeg[:2] + marker + struct.pack(">H", len(body) + 2) + body + jpeg[2:]


JPEG = encoded(photo(), "JPEG")
ICC = b"ICC_PROFILE\0\1\1" + bytes(140)
STRAY_BYTES = JPEG.replace(b"\xff\xdb", b"stray\xff\xdb", 1)

IMAGES = {
    **{f"{mode}.png": encoded(photo(mode), "PNG") for mode in ("1", "L", "LA", "P", "RGB", "RGBA")},
    **{f"P{bits}.png": encoded(photo().quantize(2**bits), "PNG", bits=bits) for bits in (1, 2, 4)},
    "keyed.png": encoded(photo("P"), "PNG", transparency=3),
    "keyed-grey.png": encoded(photo("L"), "PNG", transparency=3),
    "animated.png": encoded(photo(), "PNG", save_all=True, append_images=[photo().rotate(90)]),
    **{f"{mode}.jpg": encoded(photo(mode), "JPEG") for mode in ("L", "RGB", "CMYK", "YCbCr")},
    **{f"sub{n}.jpg": encoded(photo(), "JPEG", subsampling=n, quality=95) for n in (0, 1, 2)},
    "progressive.jpg": encoded(photo(), "JPEG", progressive=True, optimize=True),
    "restarts.jpg": encoded(photo(), "JPEG", restart_marker_blocks=1),
    "kept-rgb.jpg": encoded(photo(), "JPEG", keep_rgb=True),
    "long-profile.jpg": encoded(photo(), "JPEG", icc_profile=bytes(100_000)),
    "two-profiles.jpg": with_segment(with_segment(JPEG, b"\xff\xe2", ICC), b"\xff\xe2", ICC),
    "stray-bytes.jpg": STRAY_BYTES,
    "trailer.jpg": JPEG + b"more",
    "several.jpg": encoded(photo(), "MPO", save_all=True, append_images=[photo().rotate(90)]),
    "png.jpg": encoded(photo(), "PNG"),
    "jpeg.png": JPEG,
}


def write(box, name, contents):
    box.write(name, "").write_bytes(contents)
    return box.folder / name


@pytest.mark.filterwarnings("ignore:Palette images")
def test_every_image_that_pillow_writes(box):
    paths = [write(box, f"photos/a/{name}", contents) for name, contents in IMAGES.items()]
    seen = decoded(box, layer("image_folder", root="photos"), paths)
    for path, ours in zip(paths, seen, strict=True):
        theirs = np.array(Image.open(path).convert("RGB")).transpose(2, 0, 1) / 255
        np.testing.assert_allclose(ours, theirs, atol=1e-6, err_msg=path.name)


def trains_on(box, contents):
    """Among good files, and not at either end, where `check` would try it."""
    for name, file in {"1.jpg": JPEG, "2.jpg": JPEG, "3.jpg": contents, "4.jpg": JPEG}.items():
        write(box, f"photos/a/{name}", file)
    model = sequential(layer("AdaptiveAvgPool2d", output_size=1), layer("Flatten"), linear(3, 2))
    job = Job(box, data={"train": layer("image_folder", root="photos"), "eval": None}, model=model)
    job.arguments()
    return box.run("job.json", "train.epochs=1", program=ENGINE)


def pillow_takes(contents):
    try:
        return bool(Image.open(io.BytesIO(contents)).load())
    except OSError:
        return False


@pytest.mark.parametrize("name", ["RGB.jpg", "stray-bytes.jpg", "two-profiles.jpg", "progressive.jpg"])
def test_a_cut_jpeg_is_judged_as_pillow_judges_it(box, name):
    whole = IMAGES[name]
    for contents in [whole[: len(whole) - lost] for lost in (0, 1, 2, 3, 40, 300)] + [
        whole[:-40] + b"\xff\xd9"
    ]:
        result = trains_on(box, contents)
        assert (result.returncode == 0) == pillow_takes(contents), (len(whole) - len(contents), result.stderr)
        assert result.returncode == 0 or "photos/a/3.jpg" in result.stderr


@pytest.mark.parametrize(
    ("kind", "named"), [("WEBP", "a WebP image"), ("BMP", "a BMP image"), (None, "empty")]
)
def test_another_format_under_a_jpeg_s_name_is_named_before_training(box, kind, named):
    result = trains_on(box, encoded(photo(), kind) if kind else b"")
    assert result.returncode == 2 and f"photos/a/3.jpg is {named}" in result.stderr
    assert not (box.folder / "runs").exists()


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_sixteen_bits_are_kept(box, channels):
    values = NUMBERS.integers(65536, size=(3, 5, channels))
    values[0, 0] = 100
    path = write(box, "deep/a/1.png", deep_png(values))
    colour = values[:, :, :3] if channels > 2 else values[:, :, :1].repeat(3, 2)
    (seen,) = decoded(box, layer("image_folder", root="deep"), [path])
    np.testing.assert_allclose(seen, colour.transpose(2, 0, 1) / 65535, rtol=1e-6)


def test_sixteen_bits_reach_the_loss(box):
    Image.fromarray(np.full((4, 4), 100, np.uint16)).save(box.write("deep/1.png", ""))
    Image.fromarray(np.zeros((4, 4), np.uint16)).save(box.write("dark/1.png", ""))
    source = layer("paired_folders", inputs="deep", targets="dark", channels=1)
    job = Job(
        box, data={"train": source, "eval": None}, model=sequential(layer("PReLU")), loss=layer("L1Loss")
    )
    assert job.run().steps()[0]["loss"] == pytest.approx(100 / 65535)


@pytest.mark.parametrize("mode", ["L", "P", "I;16"])
def test_png_masks_are_asked_about_and_keep_their_labels(box, mode):
    Image.new("RGB", (4, 4)).save(box.write("images/1.png", ""))
    mask = Image.new(mode, (4, 4), 2)
    if mode == "P":
        mask.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0])
    mask.save(box.write("masks/1.png", ""))
    source = layer("paired_folders", inputs="images", targets="masks")
    model = sequential(conv(3, 1, 1, bias=False))
    job = Job(box, data={"train": source, "eval": None}, model=model, loss=layer("L1Loss"))
    assert "if they are masks" in job.check(status=2)
    assert job.run("data.train.scale_targets=false").steps()[0]["loss"] == 2


TYPES = [
    "?",
    "i1",
    "u1",
    *(order + kind for order in "<>" for kind in ("i2", "i4", "i8", "u2", "u4", "u8", "f2", "f4", "f8")),
]


@pytest.mark.parametrize("dtype", TYPES)
def test_every_array_that_numpy_writes(box, dtype):
    """The model gives 0, so an L1 loss over one sample at a time spells out the targets."""
    chance = np.random.default_rng(TYPES.index(dtype))
    values = chance.integers(2 if dtype == "?" else 100, size=(6, 2, 3)).astype(dtype)
    data = arrays(box, "odd", np.zeros((6, 2, 3), np.float32), values, shuffle=False)
    with open(box.folder / "odd-targets.npy", "wb") as file:
        stored = np.asfortranarray(values) if chance.random() < 0.5 else values
        np.lib.format.write_array(file, stored, version=(int(chance.integers(1, 4)), 0))
    if dtype == "u1":  # As other libraries write it.
        write(box, "odd-targets.npy", (box.folder / "odd-targets.npy").read_bytes().replace(b"|u1", b"<u1"))
    job = Job(box, data={"train": data, "eval": None}, model=sequential(layer("PReLU")), loss=layer("L1Loss"))
    losses = [row["loss"] for row in job.run("train.global_batch_size=1", "train.epochs=1").steps()]
    assert losses == pytest.approx(values.astype(float).mean((1, 2)))


def own_memory(box, job):
    """In MiB, once a step is done."""
    running = job.start("train.epochs=null", "train.steps=1000000000", output=None)
    running.expect("step 2/")
    with open(f"/proc/{box.status()['workers'][0]['pid']}/status") as status:
        size = int(re.search(r"RssAnon:\s*(\d+)", status.read())[1]) / 1024
    running.signal(15)
    running.wait()
    return size


def test_a_large_array_stays_in_its_file(box):
    model = sequential(
        layer("Embedding", num_embeddings=9, embedding_dim=1), layer("Flatten"), linear(1000, 4)
    )

    def memory(samples):
        data = arrays(box, "wide", np.ones((samples, 1000), np.uint16), np.zeros(samples, np.int64))
        return own_memory(box, Job(box, data={"train": data, "eval": None}, model=model))

    assert memory(40_000) - memory(100) < 20


def test_a_token_file_takes_no_memory_however_long(box):
    source = layer("tokens", file="text.bin", dtype="uint16", sequence_length=4)
    model = sequential(layer("Embedding", num_embeddings=9, embedding_dim=9))

    def memory(size):
        with open(box.folder / "text.bin", "wb") as file:
            file.truncate(size)
        job = Job(box, data={"train": source}, model=model, train={"eval_every": 10**9})
        job.spec["data"]["eval"] = {"split": 0.1}
        return own_memory(box, job)

    assert memory(200_000_000) - memory(10_000) < 10


@pytest.mark.parametrize(
    ("contents", "changes", "message"),
    [
        (bytes(101), {}, "101 bytes, which are not tokens of uint16"),
        (bytes(8), {}, "holds 4 tokens, and one sample with its target takes 5"),
        (bytes(100), {"dtype": None}, "give the dtype"),
        (b"\x1f\x8b\x08" + bytes(97), {}, "is gzipped"),
        (b"\xff" * 100, {}, "check their dtype"),
    ],
)
def test_a_token_file_that_does_not_fit(box, contents, changes, message):
    write(box, "text.bin", contents)
    source = layer("tokens", file="text.bin", dtype="uint16", sequence_length=4) | changes
    model = sequential(layer("Embedding", num_embeddings=9, embedding_dim=9))
    assert message in Job(box, data={"train": source, "eval": None}, model=model).check(status=2)


def test_json_with_an_escaped_emoji(box):
    job = Job(box, data={"classes": ["\N{CAT FACE}", "b", "c", "d"]})
    assert "\N{CAT FACE}" in job.check()
    assert "\\ud83d" in (box.folder / "job.json").read_text()


def test_a_tensor_that_only_the_file_has_can_be_skipped(box):
    job = Job(box)
    save_file(job.run().weights() | {"head.weight": np.ones(3)}, box.folder / "more.safetensors")
    assert "head.weight is not in the model" in job.check("model.weights=more.safetensors", status=2)
    job.check("model.weights=more.safetensors", "model.skip_weights=[head]")
    assert "matches no" in job.check("model.weights=more.safetensors", "model.skip_weights=[tail]", status=2)


def test_files_of_python_s_are_called_what_they_are(box):
    job = Job(box, model=MLP)
    write(box, "data_batch_1", pickle.dumps({"data": np.zeros((3, 3072), np.uint8)}, protocol=2))
    with tarfile.open(box.folder / "cifar.tar.gz", "w:gz") as archive:
        archive.add(box.folder / "data_batch_1", "data_batch_1")
    torch.save(torch.nn.Linear(2, 2), box.folder / "module.pth")
    write(box, "cut.pth", (box.folder / "module.pth").read_bytes()[:-30])
    np.savez(box.folder / "both.npz", inputs=np.zeros(3))
    box.write("pointer.safetensors", "version https://git-lfs.github.com/spec/v1\n")
    for override, words in {
        "data.train=" + json.dumps(layer("cifar", files="data_batch_1")): "it lacks `data` or `labels`",
        "data.train=" + json.dumps(layer("cifar", files="cifar.tar.gz")): "a tar archive; unpack it",
        "data.train.inputs=both.npz": "numpy.savez.*with numpy.save",
        "model.weights=module.pth": "holds no state dict",
        "model.weights=cut.pth": "damaged, or not from torch.save",
        "model.weights=pointer.safetensors": "git lfs pull",
    }.items():
        assert re.search(words, job.check(override, status=2))
