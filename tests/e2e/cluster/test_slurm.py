"""A real Slurm of two nodes, each in a network namespace of its own."""

import json
import os
import re
import shlex
import signal
import tempfile
from pathlib import Path

import pytest
from harness import DTRAIN, FAKE_DRIVER, ROOT, Sandbox, eventually
from nodes import EngineJob, Network, needs_programs

pytestmark = needs_programs("munged", "slurmctld", "slurmd", "srun")

TEMPLATE = ROOT / "configs/cluster/slurm.sbatch"
CONFIG = """
ClusterName=test
SlurmctldHost=host-0({first})
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SchedulerParameters=sched_interval=1,bf_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
ReturnToService=2
GresTypes=gpu
NodeName=host-0 NodeAddr={first} CPUs=4 Gres=gpu:2
NodeName=host-1 NodeAddr={second} CPUs=4 Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES
"""


class Slurm:
    def __init__(self, folder, network):
        self._network = network
        self._daemons = Sandbox(folder)
        self._env = {"SLURM_CONF": folder / "slurm.conf"}
        self._daemons.write(
            "slurm.conf", CONFIG.format(folder=folder, first=network.address(0), second=network.address(1))
        )
        self._daemons.write("cgroup.conf", "CgroupPlugin=cgroup/v1\n")  # Unused, and v2 would want systemd.
        self._daemons.write("gres.conf", "Name=gpu File=/dev/tty[0-1]\n")  # Any device stands for a GPU.

    def start(self):
        folder = self._daemons.folder
        (folder / "munge.key").write_bytes(os.urandom(64))
        (folder / "munge.key").chmod(0o600)
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        self._start(0, "munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        eventually((folder / "munge.socket").exists)
        self._start(0, "slurmctld", "-D", "-c").expect("Running as primary controller")
        for host in range(2):
            self._start(host, "slurmd", "-D").expect("slurmd started")
        eventually(lambda: self.run(self._daemons, "sinfo", "-h", "-o", "%D %T").stdout == "2 idle\n")

    def _start(self, host, *command):
        program, *arguments = *self._network.on(host), *command
        return self._daemons.start(*arguments, program=program, env=self._env)

    def run(self, box, *command, **options):
        program, *arguments = *self._network.on(0), *command
        env = self._env | {"PATH": f"{DTRAIN.parent}:{box.env['PATH']}"}
        return box.run(*arguments, program=program, env=env, **options)

    def submit(self, box, *arguments):
        return self.run(box, "sbatch", "--parsable", "--output=job.out", *arguments, status=0).stdout.strip()

    def wait_for(self, box, job):
        eventually(lambda: not self.run(box, "squeue", "-h", "-j", job).stdout)

    def close(self):
        self.run(self._daemons, "scancel", "--signal=KILL", "--full", "--user=root")
        self._daemons.close()


@pytest.fixture(scope="module")
def slurm():
    with Network(2) as network, tempfile.TemporaryDirectory() as folder:
        cluster = Slurm(Path(folder), network)
        try:
            cluster.start()
            yield cluster
        finally:
            cluster.close()


ALL_REDUCE = """
    import os, signal, sys, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    total = torch.tensor(dist.get_rank())
    dist.all_reduce(total)
    print("rank", dist.get_rank(), "on", os.uname().nodename, "sum", total.item())
    if sys.argv[1:]:
        signal.pause()
    dist.destroy_process_group()
"""


def test_srun_needs_no_flags_and_gives_a_worker_to_each_gpu(slurm, box):
    show = ("--no-python", "sh", "-c", "echo $RANK $WORLD_SIZE $(hostname)")
    result = slurm.run(box, "srun", "-N2", "--gpus-per-node=2", "dtrain", "launch", *show, status=0)
    assert sorted(result.stdout.splitlines()) == ["0 4 host-0", "1 4 host-0", "2 4 host-1", "3 4 host-1"]


def test_a_torchrun_line_and_one_node_commands_in_a_batch_job(slurm, box):
    box.write("reduce.py", ALL_REDUCE)
    batch = """
        #!/bin/sh -e
        srun dtrain launch --nnodes 2 --nproc_per_node 1 --rdzv_id 42 --rdzv_backend c10d --rdzv_endpoint 10.77.0.1:29500 reduce.py
        dtrain launch --no-python sh -c 'echo alone $WORLD_SIZE'
        srun -N1 -n1 dtrain launch --no-python sh -c 'echo alone $WORLD_SIZE'
        srun --ntasks-per-node=4 -n8 dtrain launch reduce.py
    """
    slurm.wait_for(box, slurm.submit(box, "-N2", "--exclusive", box.write("job.sh", batch)))
    output = (box.folder / "job.out").read_text()
    assert re.findall(r"sum (\d)", output) == ["1", "1"] and output.count("alone 1") == 2
    assert "srun started 8 launchers on 2 nodes" in output


def test_a_cancelled_job_is_preempted_and_is_found_by_its_id(slurm, box):
    box.write("reduce.py", ALL_REDUCE)
    job = slurm.submit(box, "-N2", "--wrap", "srun dtrain launch --max-restarts 3 reduce.py forever")
    eventually(lambda: box.run("logs", job).stdout.count("sum 1") == 2)
    assert box.run("logs", job, "--rank", 1).stdout.endswith("rank 1 on host-1 sum 1\n")
    slurm.run(box, "scancel", job, status=0)
    slurm.wait_for(box, job)
    eventually(
        lambda: {run["outcome"] for run in json.loads(box.run("runs", "--json").stdout)} == {"stopped"}
    )
    report = box.report(job)
    assert (report["exit_code"], [attempt["root_cause"]["kind"] for attempt in report["attempts"]]) == (
        143,
        ["preempted"],
    )


def warn(slurm, box, job):
    """Sends the signal that the template asks for before its time limit."""
    to_script, name = re.search("#SBATCH --signal=(B:)?(.*)@", TEMPLATE.read_text()).groups()
    slurm.run(box, "scancel", *(["--batch"] if to_script else []), f"--signal={name}", job, status=0)


def test_the_template_saves_on_a_signal_and_resumes_when_requeued(slurm, box):
    training = EngineJob(box)
    job = slurm.submit(box, "--gpus-per-node=1", TEMPLATE, *training.arguments)
    training.wait_for_steps()
    assert not training.checkpoints()
    warn(slurm, box, job)
    eventually(training.checkpoints)
    first = box.report(job)["run"]
    slurm.run(box, "scontrol", "requeue", job, status=0)
    eventually(lambda: box.report(job)["outcome"] == "running" and box.report(job)["run"] != first)
    eventually(lambda: re.search("(?i)resum", (box.folder / "job.out").read_text()))
    training.wait_for_steps()
    slurm.run(box, "scancel", job, status=0)
    slurm.wait_for(box, job)
    training.check_each_step_once()


SHOW = "dtrain launch --no-python sh -c 'echo size $WORLD_SIZE'"


def at_terminal(slurm, box, shell):
    """Types `sh shell.sh` into a shell that this command starts on a terminal."""
    typed = {"input": "sh shell.sh; exit\n", "stdin": None}
    return slurm.run(box, "script", "-qec", shell, "/dev/null", status=0, **typed).stdout


def sizes_in(slurm, box):
    eventually(lambda: not slurm.run(box, "squeue", "-h").stdout)
    return re.findall(r"size (\d+)", (box.folder / "job.out").read_text())


def test_the_template_is_one_job_when_submitted_from_a_shell_under_srun(slurm, box):
    box.write("show.py", "import os\nprint('size', os.environ['WORLD_SIZE'])")
    box.write("shell.sh", f"{SHOW}\nsbatch --output=job.out --gpus-per-node=2 {TEMPLATE} show.py")
    assert re.findall(r"size (\d+)", at_terminal(slurm, box, "srun -N2 --pty sh")) == ["1"]
    assert sizes_in(slurm, box) == ["4"] * 4


def test_srun_in_an_interactive_allocation_is_one_job(slurm, box):
    box.write("shell.sh", f"srun --overlap -N2 -n2 {SHOW} </dev/null")
    output = at_terminal(slurm, box, "salloc -N2 srun --interactive --preserve-env --pty sh")
    assert re.findall(r"size (\d+)", output) == ["2", "2"]


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_batch_job_that_a_step_submits_does_not_take_itself_for_that_step(slurm, box, nodes):
    box.write("job.sh", f"#!/bin/sh\nexec {SHOW}")
    submit = f"test $SLURM_NODEID = 1 || sbatch -N{nodes} --output=job.out job.sh"
    slurm.run(box, "srun", "-N2", "sh", "-c", submit, status=0)
    assert sizes_in(slurm, box) == ["1"]


def test_a_heterogeneous_step_whose_nodes_are_not_in_order(slurm, box):
    show = shlex.split(SHOW)
    result = slurm.run(box, "srun", "-w", "host-1", "-n1", *show, ":", "-w", "host-0", "-n1", *show, status=0)
    assert result.stdout == "size 2\n" * 2


COUNTER = """
    import os, signal, time
    def count(*_):
        os.write(1, b"got SIGTERM\\n")
    signal.signal(signal.SIGTERM, count)
    print("launcher", open(f"/proc/{os.getppid()}/stat").read().split()[3], "rank", os.environ["RANK"])
    while not os.path.exists("enough"):
        time.sleep(0.01)
"""


def launchers_of(box):
    def found():
        output = box.folder / "job.out"
        ranks = re.findall(r"launcher (\d+) rank (\d)", output.read_text() if output.exists() else "")
        return len(ranks) == 2 and {int(rank): int(pid) for pid, rank in ranks}

    return eventually(found)


@pytest.mark.parametrize("dead", [0, 1])
def test_the_template_does_not_idle_when_a_launcher_dies(slurm, box, dead):
    job = slurm.submit(
        box, "--gpus-per-node=1", TEMPLATE, "--shutdown-timeout=1", box.write("count.py", COUNTER)
    )
    os.kill(launchers_of(box)[dead], signal.SIGKILL)
    slurm.wait_for(box, job)
    assert "was lost" in (box.folder / "job.out").read_text()
    assert "JobState=FAILED" in slurm.run(box, "scontrol", "show", "job", job).stdout


def test_a_cancelled_jobs_workers_get_one_sigterm_each(slurm, box):
    job = slurm.submit(
        box, "--gpus-per-node=1", TEMPLATE, "--shutdown-timeout=2", box.write("count.py", COUNTER)
    )
    launchers_of(box)
    slurm.run(box, "scancel", job, status=0)
    slurm.wait_for(box, job)
    eventually(lambda: "running" not in box.run("runs").stdout)
    assert box.run("logs", job).stdout.count("got SIGTERM") == 2


def test_lightning_trains_on_through_the_templates_warning(slurm, box):
    script = """
        import lightning, torch
        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(1, 1)
            def training_step(self, batch, index):
                if index % 100 == 1:
                    print("training")
                return self.layer(batch).sum()
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0)
        trainer = lightning.Trainer(accelerator="cpu", strategy="ddp", devices=1, num_nodes=2, max_epochs=-1,
                                    logger=False, enable_checkpointing=False, enable_progress_bar=False)
        trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(100000, 1)))
    """
    job = slurm.submit(box, "--gpus-per-node=1", TEMPLATE, box.write("train.py", script))
    eventually(lambda: box.run("logs", job).stdout.count("training") >= 2)
    warn(slurm, box, job)
    target = box.run("logs", job).stdout.count("training") + 6
    eventually(lambda: box.run("logs", job).stdout.count("training") >= target)
    assert [attempt["root_cause"] for attempt in box.report(job)["attempts"]] == [None]
    slurm.run(box, "scancel", "--signal=KILL", job, status=0)
    slurm.wait_for(box, job)


def test_a_sweep_fills_the_allocation(slurm, box):
    """The first four trials wait for each other, so they must have four slots."""
    script = """
        import glob, os, sys, time, dtrain
        open(f"slot {os.uname().nodename} {os.environ['CUDA_VISIBLE_DEVICES']}", "w").close()
        while len(glob.glob("slot *")) < 4:
            time.sleep(0.01)
        dtrain.log(loss=1 / float(sys.argv[1]))
    """
    box.write("train.py", script)
    batch = f"#!/bin/sh\nLD_LIBRARY_PATH={FAKE_DRIVER} FAKE_GPUS=2 dtrain sweep --json train.py 'grid(1,2,3,0,5,4)' > result"
    slurm.wait_for(box, slurm.submit(box, "-N2", "--gpus-per-node=2", box.write("job.sh", batch)))
    result = json.loads((box.folder / "result").read_text())
    assert result["best"]["metric"] == 0.2 and "ZeroDivisionError" in result["trials"][3]["cause"]
    assert sorted(path.name[5:] for path in box.folder.glob("slot *")) == [
        "host-0 0",
        "host-0 1",
        "host-1 0",
        "host-1 1",
    ]
