"""pip's way to build dtrain: scikit-build-core, given a toolchain and the torch that the engine is for.

docs/install.md describes the variables that it reads.
"""

from __future__ import annotations

import os
import sys
import tempfile
from pathlib import Path

import toolchain
import torch_choice
from scikit_build_core import build

Settings = dict[str, list[str] | str] | None

build_sdist = build.build_sdist
prepare_metadata_for_build_wheel = build.prepare_metadata_for_build_wheel


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    return [
        *build.get_requires_for_build_wheel(config_settings),  # It wants CMake even to write the metadata.
        *([] if toolchain.is_own() else toolchain.REQUIREMENTS),
        *torch_choice.choose().build_requirements,
    ]


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    torch = torch_choice.choose()
    print(f"dtrain: {torch.summary}", flush=True)
    settings: dict[str, list[str] | str] = {"cmake.define.DTRAIN_ENGINE": "ON" if torch.version else "OFF"}
    if torch.version:
        settings["cmake.define.Torch_DIR"] = str(torch.folder() / "share/cmake/Torch")
        # pip puts the headers that a build asks for in a folder of their own.
        headers = (str(folder) for path in sys.path for folder in Path(path).glob("nvidia/*/include"))
        settings["cmake.define.DTRAIN_CUDA_HEADERS"] = ";".join(headers)
    os.environ.setdefault("CMAKE_BUILD_PARALLEL_LEVEL", str(toolchain.compilers_at_once()))
    with tempfile.TemporaryDirectory(prefix="dtrain-toolchain-") as folder:
        if not toolchain.is_own():
            toolchain.activate(toolchain.install(Path(folder)))
        return build.build_wheel(wheel_directory, settings | (config_settings or {}), metadata_directory)
