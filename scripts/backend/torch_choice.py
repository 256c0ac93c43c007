"""Which torch the engine is built for, and the wheel's metadata that says so."""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

from packaging.version import Version
from toolchain import ENVIRONMENT

OLDEST = (2, 11)
NEWEST = re.findall(r"torch==(\S+)", ENVIRONMENT)[0]

LIST_INSTALLED = """
import json
from importlib.metadata import distributions
found = (each for name in ("torch", "cuda-toolkit") for each in reversed(list(distributions(name=name))))
print(json.dumps({each.name: [each.version, str(each.locate_file(""))] for each in found}))
"""


@dataclass
class Choice:
    summary: str
    version: str = ""
    """Empty for a dtrain without the engine."""
    packages: str = ""
    """The folder that has it, unless it is among the build's requirements."""
    build_requirements: list[str] = field(default_factory=list)
    requirements: list[str] = field(default_factory=list)

    def folder(self) -> Path:
        return Path(self.packages or str(metadata.distribution("torch").locate_file("")), "torch")


def installed() -> dict[str, list[str]]:
    """Versions and folders. pip hides the environment from a build through variables, which -E ignores."""
    found: dict[str, list[str]] = json.loads(
        subprocess.check_output([sys.executable, "-E", "-c", LIST_INSTALLED])
    )
    return found


def cuda_headers(version: str) -> str:
    """torch's headers include some of CUDA's that torch does not install."""
    extras = "cccl,nvcc" if version.startswith("12.") else "cccl,crt"
    return f"cuda-toolkit[{extras}]" + (f"=={version}" if version else "")


def wanted() -> str:
    text = os.environ.get("DTRAIN_TORCH", "")
    is_release = re.fullmatch(r"\d+\.\d+\.\d+", text) and Version(text).release >= OLDEST
    if text not in ("", "none") and not is_release:
        raise SystemExit(
            f"dtrain: DTRAIN_TORCH={text}: give none, or a release from 2.11.0 on, such as {NEWEST}"
        )
    return text


def choose() -> Choice:
    if wanted() == "none":
        return Choice("building without the engine")
    found = installed()
    own = Version(found["torch"][0]) if "torch" in found else None
    if own and wanted() in ("", own.public):
        if own.release < OLDEST:
            return Choice(f"building without the engine, for which this environment's torch {own} is too old")
        headers = [cuda_headers(found["cuda-toolkit"][0])] if "cuda-toolkit" in found else []
        return Choice(f"building for this environment's torch {own}", own.public, found["torch"][1], headers)
    version = wanted() or NEWEST
    return Choice(
        f"building for torch {version}",
        version,
        build_requirements=[f"torch=={version}", cuda_headers("")],
        # An environment without torch gets this one. Not ==, which would replace one that was hidden from us.
        requirements=[] if wanted() else [f"torch<={version}"],
    )


def dynamic_metadata(settings: Mapping[str, Any], project: Mapping[str, Any]) -> dict[str, Any]:
    """For scikit-build-core. Only the extra pins torch, since the launcher works with any."""
    choice = choose()
    version = re.findall(r"project\(dtrain VERSION (\S+)", Path("CMakeLists.txt").read_text())[0]
    return {
        # With this label, wheels for several releases can lie side by side, for pip to choose from.
        "version": f"{version}+torch{choice.version}" if choice.version and wanted() else version,
        "dependencies": choice.requirements,
        "optional-dependencies": {"engine": [f"torch=={choice.version}"]} if choice.version else {},
    }


def dynamic_wheel(settings: Mapping[str, Any]) -> dict[str, bool]:
    return {"dependencies": True, "optional-dependencies": True}
