"""The compiler and the libraries that scripts/environment.yml pins, for a build by pip."""

from __future__ import annotations

import asyncio
import os
import re
from pathlib import Path

ENVIRONMENT = (Path(__file__).parents[1] / "environment.yml").read_text()
REQUIREMENTS = ["py-rattler>=0.30,<0.31"]
BYTES_FOR_A_COMPILER = 2 << 30

# What a shell may have set for another compiler.
FOREIGN_VARIABLES = (
    *("CMAKE_ARGS", "CMAKE_GENERATOR", "CMAKE_TOOLCHAIN_FILE", "CPPFLAGS", "CXXFLAGS", "LDFLAGS"),
    *("CPATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH", "LD_LIBRARY_PATH"),
)


def is_own() -> bool:
    choice = os.environ.get("DTRAIN_TOOLCHAIN", "")
    if choice not in ("", "own"):
        raise SystemExit(f"dtrain: DTRAIN_TOOLCHAIN={choice}: give own, or leave it unset to download one")
    return choice == "own"


def compilers_at_once() -> int:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return max(1, min(len(os.sched_getaffinity(0)), memory // BYTES_FOR_A_COMPILER))


def install(folder: Path) -> Path:
    """Returns the prefix. Nothing is written outside `folder`."""
    import rattler  # pip installs it only once it has asked this backend what it needs.

    packages = re.findall(r"(?m)^  - (\S+=\S+)", ENVIRONMENT[: ENVIRONMENT.index("# Tests")])
    channel = os.environ.get("DTRAIN_CONDA_CHANNEL") or "conda-forge"
    print(f"dtrain: downloading the compiler and the libraries from {channel}", flush=True)

    async def solve_and_install() -> None:
        records = await rattler.solve(
            [channel],
            packages,
            gateway=rattler.Gateway(cache_dir=folder / "index"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(records, folder / "prefix", cache_dir=folder / "packages", show_progress=False)

    try:
        asyncio.run(solve_and_install())
    except Exception as error:
        raise SystemExit(
            f"dtrain: cannot get the toolchain from {channel}: {error}\n"
            "Set DTRAIN_CONDA_CHANNEL to a mirror of conda-forge, or DTRAIN_TOOLCHAIN=own to use yours."
        ) from None
    return folder / "prefix"


def activate(prefix: Path) -> None:
    for name in FOREIGN_VARIABLES:
        os.environ.pop(name, None)
    os.environ |= {
        "PATH": f"{prefix}/bin:{os.environ.get('PATH', os.defpath)}",
        "CXX": f"{prefix}/bin/g++",
        "CMAKE_EXECUTABLE": f"{prefix}/bin/cmake",
        "CMAKE_PREFIX_PATH": str(prefix),
    }
