"""The flags of the `deepspeed` launcher."""

import pytest
from harness import FAKE_DRIVER

SHOW = "import os, sys; print(*map(os.getenv, ['RANK', 'LOCAL_SIZE', 'CROSS_SIZE', 'CUDA_VISIBLE_DEVICES']), *sys.argv[1:])"
FOUR_GPUS = {"LD_LIBRARY_PATH": FAKE_DRIVER, "FAKE_GPUS": 4}
FAKE_SSH = '#!/bin/sh\n[ "$1" = -G ] && echo hostname 127.0.0.1 && exit\nfor last; do :; done\nexec env -u SAVED sh -c "$last"'


def shown(box, *flags, script=SHOW, **env):
    return sorted(
        box.launch(*flags, box.write("show.py", script), "x", env=FOUR_GPUS | env).stdout.splitlines()
    )


def test_gpus_of_this_host(box):
    assert shown(box, "--num_gpus", 2) == ["0 2 1 None --local_rank=0 x", "1 2 1 None --local_rank=1 x"]
    assert shown(box, "--include", "localhost:3,1", "--no_local_rank") == ["0 2 1 3,1 x", "1 2 1 3,1 x"]
    assert shown(box, "--exclude=localhost:0,1,3") == ["0 1 1 2 --local_rank=0 x"]
    assert shown(box, "-i", "localhost:1", CUDA_VISIBLE_DEVICES="4,6") == ["0 1 1 6 --local_rank=0 x"]
    assert len(shown(box, "--num_nodes", 1)) == 4


def test_hosts_of_a_hostfile(box):
    box.write("hosts", "near slots=2\nfar slots=4\nspare slots=1\n")
    ssh = ("--hostfile", "hosts", "--ssh-command", box.write("ssh", FAKE_SSH), "--no_local_rank")
    assert shown(box, *ssh, "--num_nodes", 2, "--num_gpus", 1) == ["0 1 2 None x", "1 1 2 None x"]
    assert shown(box, *ssh, "--include", "near:1@far:0,3") == ["0 1 2 1 x", "1 2 2 0,3 x", "2 2 2 0,3 x"]
    assert shown(box, *ssh, "--exclude", "near@far:0,1,2") == ["0 1 2 3 x", "1 1 2 None x"]
    box.write(".deepspeed_env", "# Ours\r\nSAVED=a=b\r\n")
    assert shown(box, *ssh, "--include", "spare", script="import os; print(os.environ['SAVED'])") == ["a=b"]


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ("--include localhost:4", "localhost has no slot '4'"),
        ("--include far", "there is no host 'far'"),
        ("--include localhost:0 --num_gpus 1", "does not go with --num-gpus"),
        ("--exclude localhost", "leaves nothing"),
        ("--num_nodes 2", "name the hosts"),
        ("--launcher pdsh", "flag of DeepSpeed's"),
        ("--num_gpus 0", "from 1 to"),
    ],
)
def test_mistakes(box, flags, phrase):
    assert phrase in box.launch(*flags.split(), box.write("show.py", SHOW), env=FOUR_GPUS, status=2).stderr
