"""What a build by pip decides, before it compiles anything. check_pip.py runs whole installs."""

import json
import sys
import sysconfig
import venv

import pytest
from harness import ROOT

ASK = """
import importlib.metadata, json, sys
import build_backend
folder = build_backend.prepare_metadata_for_build_wheel(sys.argv[1])
wheel = importlib.metadata.Distribution.at(f"{sys.argv[1]}/{folder}")
label = wheel.version.partition("+")[2]
needs = [each for each in build_backend.get_requires_for_build_wheel() if each.startswith(("torch", "cuda"))]
print(json.dumps([label, wheel.requires or [], needs]))
"""


def ask(box, installed, status=0, **variables):
    """As pip does, it gives the backend its tools through PYTHONPATH. Those hold a torch, which must not count."""
    venv.create(box.folder / "env", symlinks=True)
    packages = "env/lib/python{}.{}/site-packages".format(*sys.version_info)
    for name, version in installed.items():
        box.write(
            f"{packages}/{name.replace('-', '_')}-{version}.dist-info/METADATA",
            f"Name: {name}\nVersion: {version}\n",
        )
    env = {"PYTHONPATH": f"{ROOT}/scripts/backend:{sysconfig.get_path('purelib')}", **variables}
    return box.run(
        "-B", "-c", ASK, box.folder, program=box.folder / "env/bin/python", cwd=ROOT, env=env, status=status
    )


def extra(version):
    return f'torch=={version}; extra == "engine"'


@pytest.mark.parametrize(
    ("installed", "wanted", "expected"),
    [
        ({}, "", ["", ["torch<=2.16.0", extra("2.16.0")], ["torch==2.16.0", "cuda-toolkit[cccl,crt]"]]),
        ({"torch": "2.12.1+cpu"}, "", ["", [extra("2.12.1")], []]),
        ({"torch": "2.11.0", "cuda-toolkit": "13.0.2"}, "", ["", [extra("2.11.0")], ["cuda-toolkit[cccl,crt]==13.0.2"]]),
        ({"torch": "2.9.1"}, "", ["", [], []]),
        ({"torch": "2.11.0"}, "none", ["", [], []]),
        ({"torch": "2.11.0"}, "2.11.0", ["torch2.11.0", [extra("2.11.0")], []]),
        ({"torch": "2.11.0"}, "2.13.0", ["torch2.13.0", [extra("2.13.0")], ["torch==2.13.0", "cuda-toolkit[cccl,crt]"]]),
    ],
)  # fmt: skip
def test_the_torch_that_it_builds_for_and_requires(box, installed, wanted, expected):
    assert json.loads(ask(box, installed, DTRAIN_TORCH=wanted).stdout.splitlines()[-1]) == expected


@pytest.mark.parametrize(
    ("name", "value"), [("DTRAIN_TORCH", "2.11"), ("DTRAIN_TORCH", "2.9.1"), ("DTRAIN_TOOLCHAIN", "gcc")]
)
def test_a_wrong_setting_is_named(box, name, value):
    assert f"{name}={value}: give" in ask(box, {}, status=1, **{name: value}).stderr
