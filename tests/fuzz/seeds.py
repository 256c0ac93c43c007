"""Writes small valid inputs into FOLDER/NAME/ for the fuzzers, which would seldom find them by chance."""

import gzip
import io
import pickle
import sys
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch
from PIL import Image

ROOT = Path(__file__).resolve().parents[2]
PIXELS = np.arange(2 * 4 * 6 * 3, dtype=np.uint8).reshape(2, 4, 6, 3)


def written(save):
    save(file := io.BytesIO())
    return file.getvalue()


def data():
    idx = b"\0\0\x08\x03" + np.array([2, 4, 18], ">u4").tobytes() + PIXELS.tobytes()
    yield from (idx, gzip.compress(idx), bytes(3073))
    for array in (PIXELS, PIXELS[..., 0], PIXELS.T.astype("f4"), np.arange(3)):
        yield written(lambda file, array=array: np.save(file, array))
    picture = Image.fromarray(PIXELS[0])
    for kind, modes in (("PNG", "1 L LA P RGB RGBA I;16"), ("JPEG", "L RGB CMYK")):
        for mode in modes.split():
            yield written(
                lambda file, kind=kind, mode=mode: picture.convert("L").convert(mode).save(file, kind)
            )
    yield written(lambda file: picture.save(file, "JPEG", progressive=True))


def checkpoint():
    tensors = {"a": PIXELS[0, 0], "b": np.ones((2, 1), "f4"), "none": np.ones((0, 3), "i8")}
    yield safetensors.numpy.save(tensors, {"checksum": "0" * 16})
    for protocol in (2, 4, 5):
        yield pickle.dumps({"data": PIXELS}, protocol)
    for zipped in (False, True):
        state = {"model": torch.nn.BatchNorm1d(2).state_dict()}
        yield written(
            lambda file, state=state, zipped=zipped: torch.save(
                state, file, _use_new_zipfile_serialization=zipped
            )
        )


def job():
    for path in (ROOT / "configs").glob("*.yaml"):
        yield b"model.layers.0={type: ReLU}\n" + path.read_bytes()
    forms = ROOT / "tests/e2e/engine/torchdistill"
    for path in forms.glob("*-*.yaml"):
        yield b"\n" + (forms / f"{path.name[:3]}.yaml").read_bytes() + path.read_bytes()


def log():
    for path in (ROOT / "tests/e2e/formats").glob("*/run/report.json"):
        yield path.read_bytes()
    for path in sorted((ROOT / "tests/e2e/diagnosis/logs").glob("*.log")):
        yield path.read_bytes()[-4096:]


for seeds in (data, checkpoint, job, log):
    folder = Path(sys.argv[1], seeds.__name__)
    folder.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds()):
        (folder / f"seed-{number}").write_bytes(seed)
