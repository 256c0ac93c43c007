"""The commands and job files that the docs show do run, and their links lead somewhere."""

import re

import pytest
from harness import DTRAIN, ENGINE, ROOT, free_port, needs_engine, require_engine

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

# The real ones have tests of their own. These run the command here.
FAKE_SRUN = '#!/bin/sh\nexec "$@"\n'
FAKE_SSH = (
    '#!/bin/sh\n[ "$1" = -G ] && echo hostname 127.0.0.1 && exit\nfor last; do :; done\nexec sh -c "$last"\n'
)


def blocks(language):
    for page in PAGES:
        for number, text in enumerate(re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())):
            yield pytest.param(text, id=f"{page.name}-{number}")


@pytest.mark.parametrize(
    "block", [each for each in blocks("sh") if re.search(r"(?m)^(srun |uv run )?dtrain ", each.values[0])]
)
def test_commands(box, block):
    if ".yaml" in block:
        require_engine()
    box.write("train.py", "import os\nprint('rank', os.environ['RANK'])")
    box.write("hosts", "near slots=1\nfar slots=2\n")
    box.write("tools/srun", FAKE_SRUN)
    box.write("tools/ssh", FAKE_SSH)
    box.write("job.yaml", (ROOT / "configs/fashion-mnist.yaml").read_text().replace("epochs: 6", "epochs: 1"))
    for name, target in (("configs", "configs"), ("data", "configs/data")):
        (box.folder / name).symlink_to(ROOT / target)
    (box.folder / "my-worker").symlink_to(ENGINE)
    env = {"PATH": f"{box.folder}/tools:{DTRAIN.parent}:{box.env['PATH']}", "WANDB_API_KEY": "key"}

    for line in block.splitlines():
        port = str(free_port())
        line = re.sub(r"\b(29400|29500|2379)\b", port, re.sub(r"\b(gpu|etcd)-\d+", "127.0.0.1", line))
        nodes = re.search(r"--nnodes (?:\d+:)?(\d+)", line)
        jobs = [
            box.start("-c", f"exec {line}", program="sh", env=env | {"NODE_RANK": rank})
            for rank in range(int(nodes[1]) if nodes else 1)
        ]
        for job in jobs:
            if "etcd" in line:
                job.expect(f"etcd at 127.0.0.1:{port}: Connection refused")
            else:
                assert job.wait() == 0, f"{line}\n{job.output}"


@needs_engine
@pytest.mark.parametrize(
    "block",
    [
        each
        for each in blocks("yaml")
        if re.search(r"(?m)^model:", each.values[0]) and "data:" in each.values[0]
    ],
)
def test_job_files(box, block):
    (box.folder / "data").symlink_to(ROOT / "configs/data")
    box.run("check", box.write("job.yaml", block), status=0)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ], anchor
