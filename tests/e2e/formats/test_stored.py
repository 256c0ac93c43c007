"""What a release stored still opens whole. Each numbered folder was written in that format, and never changes."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from harness import needs_engine
from safetensors.numpy import load_file


def each(name, pattern):
    paths = sorted(Path(__file__).parent.glob(f"[0-9]*/{pattern}"))
    assert paths
    return pytest.mark.parametrize(name, paths, ids=lambda path: f"{path.parent.name}-{path.stem}")


def holds(whole, part):
    """Whether `whole` is `part`, but for keys that were added since."""
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], part[key]) for key in part)
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


@each("stored", "run")
def test_a_run_report_opens(box, stored):
    report = json.loads((stored / "report.json").read_text())
    assert holds(box.report(stored), {key: report[key] for key in report.keys() - {"format"}})
    assert "ValueError: corrupt shard 17" in box.run("inspect", stored / "report.json", status=0).stdout


@each("stored", "kept")
def test_kept_state_is_restored(box, stored):
    shutil.copytree(stored, box.folder / "kept")
    output = box.launch("--nproc-per-node", 2, stored.with_name("keep.py"), "kept").stdout
    assert "resumed after 3" in output
    ends = sorted(line for line in output.splitlines() if line.startswith("rank"))
    assert ends == stored.with_name("kept.txt").read_text().splitlines()


@needs_engine
@each("job", "*.yaml")
def test_a_job_finds_its_checkpoint_and_ends_as_it_did_then(box, job):
    [finished] = job.parent.glob(f"{job.stem}-*")
    output = shutil.copytree(finished, box.folder / "runs" / finished.name)
    (output / "model.safetensors").unlink()

    assert "Resuming from the checkpoint of step 8" in box.launch(job).stdout
    for stored in finished.glob("*.safetensors"):
        weights = load_file(output / stored.name)
        for name, expected in load_file(stored).items():
            np.testing.assert_allclose(weights[name], expected, atol=1e-5)

    def rates(folder):
        rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
        return [(row["step"], row.get("lr")) for row in rows]

    assert rates(output) == rates(finished)
    assert "Training" not in box.launch(job).stdout, "it finds the folder again, once that is migrated"


@needs_engine
def test_a_record_that_was_stored_without_its_metric_is_not_taken_for_another(box):
    [finished] = Path(__file__).parent.glob("2/sharded-*")
    output = shutil.copytree(finished, box.folder / "out")
    stopping = [
        "train.early_stopping.metric=accuracy",
        "train.early_stopping.min_delta=0.5",
        "train.epochs=9",
    ]
    box.launch(finished.parent / "sharded.yaml", "output=out", *stopping)
    last = json.loads((output / "metrics.jsonl").read_text().splitlines()[-1])
    assert last["epoch"] + 1 == 2 + 1 + 3, (
        "two stored epochs, one that sets a new record, and three of patience"
    )


@each("folder", "sweep")
def test_a_sweep_repeats_no_trial(box, folder):
    shutil.copytree(folder, box.folder, dirs_exist_ok=True)
    result = box.run("sweep", "--json", "trial.py", "grid(2,1)", env={"PYTHON_EXEC": "/bin/false"}, status=0)
    assert [trial["metric"] for trial in json.loads(result.stdout)["trials"]] == [2, 1]
