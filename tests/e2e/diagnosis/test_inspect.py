"""`dtrain inspect`, on runs and on the saved output of real launchers."""

import shutil
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest
from diagnosis.faults import ENGINE_JOB, WORKERS
from harness import TORCHRUN, eventually, free_port, needs_engine, variant

MARKUP = "<img src=x onerror=document.title='owned'></pre><script>document.write('<blink>')</script>"
TRAIN = WORKERS / "train.py"


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(source)

    def handle_starttag(self, tag, _):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def failed(box):
    """A job whose rank 1 has failed three times, with markup in its words and a secret around it."""
    script = box.write(
        "fail.py",
        f"""
        import os, sys, time
        if os.environ["RANK"] == "1":
            print("last words", {MARKUP!r}, file=sys.stderr)
            raise ValueError({MARKUP!r})
        time.sleep(600)
        """,
    )
    flags = ["--nproc-per-node", 2, "--max-restarts", 2, "--report", "copy.json"]
    box.launch(*flags, script, "--key=hunter2", env={"API_TOKEN": "hunter2"}, status=1)
    return box


def test_inspect_shows_the_summary_the_attempts_and_a_rank(failed):
    text = failed.run("inspect", status=0).stdout
    assert "Root cause   rank 1" in text
    assert "attempts 1-3" in text
    assert "Traceback (most recent call last)" in text
    assert "last words" in failed.run("inspect", "--rank", 1, "--attempt", 1, status=0).stdout
    assert "had 2 ranks" in failed.run("inspect", "--rank", 2, status=2).stderr
    assert failed.report("copy.json") == failed.report()
    assert "hunter2" not in (failed.folder / "copy.json").read_text()


def test_markup_stays_text_in_a_browser(failed):
    failed.run("inspect", "--html", "page.html", status=0)
    sources = [(failed.folder / "page.html").read_text()]
    if browser := shutil.which("chromium"):
        offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
        flags = ["--headless", "--no-sandbox", "--user-data-dir=profile", *offline, "--dump-dom"]
        sources.append(
            failed.run(*flags, (failed.folder / "page.html").as_uri(), program=browser, status=0).stdout
        )
    for page in map(Page, sources):
        assert f"ValueError: {MARKUP}" in page.text
        assert not page.tags & {"img", "script", "blink", "link"}
    if not browser:
        pytest.skip("only the source was checked: chromium is not installed")


@needs_engine
def test_an_engine_jobs_page_has_its_loss_curve(box):
    box.launch(*ENGINE_JOB, "train.epochs=1")
    box.run("inspect", "--html", "page.html", status=0)
    assert "polyline" in Page((box.folder / "page.html").read_text()).tags


def test_the_report_opens_after_the_launcher_is_killed(box):
    worker = 'if [ "$TORCHELASTIC_RESTART_COUNT" = 0 ]; then exit 3; fi; echo again; exec sleep 600'
    job = box.start("launch", "--max-restarts", 1, "--no-python", "sh", "-c", worker)
    job.expect("again")
    eventually(lambda: box.report()["attempts"] and box.report()["attempts"][0]["root_cause"])
    job.process.kill()
    job.wait()
    assert "exit code 3" in box.run("inspect", status=0).stdout


def verdict_on(box, program, *arguments, **options):
    job = box.start(*arguments, program=program, **options)
    job.wait()
    (box.folder / "slurm-123.out").write_text(job.output)
    return box.report("slurm-123.out")["attempts"][-1]["root_cause"], job.output


@pytest.mark.parametrize(
    ("flags", "fault", "kind", "words"),
    [
        ([], "slow-exit", "exception", "ValueError: corrupt shard 17"),
        (["--tee", 3], "import", "exception", "ModuleNotFoundError"),
        variant([], "segfault", "signal", "SIGSEGV"),
        variant([], "hang", "hang", "for rank 1"),
    ],
)
def test_torchruns_log(box, flags, fault, kind, words):
    cause, output = verdict_on(box, TORCHRUN, "--nproc-per-node", 2, *flags, TRAIN, fault, 1)
    assert (cause["kind"], cause["ranks"]) == (kind, [1]), output
    assert words in cause["message"]


def test_torchruns_log_of_ranks_that_fail_together_before_any_prefix(box):
    script = box.write(
        "early.py",
        """
        import glob, os, signal
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        open("ready-" + os.environ["RANK"], "w").close()
        while len(glob.glob("ready-*")) < 4:
            pass
        assert False, "no GPU is visible"
        """,
    )
    cause, output = verdict_on(box, TORCHRUN, "--nproc-per-node", 4, script)
    assert (cause["message"], cause["ranks"]) == ("AssertionError: no GPU is visible", [0, 1, 2, 3]), output


def test_torchruns_log_with_a_recorded_traceback(box):
    script = box.write(
        "recorded.py",
        """
        from torch.distributed.elastic.multiprocessing.errors import record
        record(lambda: {}["lr"])()
        """,
    )
    cause, output = verdict_on(box, TORCHRUN, "--redirects", 3, script)
    assert (cause["message"], cause["ranks"]) == ("KeyError: 'lr'", [0]), output


@pytest.mark.parametrize(
    "flags", [["--cpu"], ["--multi_gpu", "--num_processes", 2]], ids=["alone", "several"]
)
def test_accelerates_log(box, flags):
    script = box.write("fail.py", "import os\nassert os.environ.get('RANK', '0') != '0', 'no data'")
    accelerate = Path(sys.executable).parent / "accelerate"
    address = ["--main_process_ip", "127.0.0.1", "--main_process_port", free_port()]
    cause, output = verdict_on(
        box, accelerate, "launch", *flags, *address, script, env={"HF_HOME": box.folder}
    )
    assert (cause["message"], cause["ranks"]) == ("AssertionError: no data", [0]), output


def test_a_healthy_log_on_stdin_shows_no_failure(box):
    result = box.run("inspect", "-", stdin=None, input="step 1\nstep 2\n", status=0)
    assert "shows no failure" in result.stdout
