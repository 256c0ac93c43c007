"""Python components train as they do in PyTorch, however the work is split."""

import json

from harness import ROOT

SHARDINGS = ("none", "optimizer", "gradients", "parameters")
EXAMPLES = ROOT / "configs/python"


def test_models_that_are_hard_to_train(box, scripts):
    output = box.launch("--nproc-per-node", 3, scripts / "compare.py", *SHARDINGS).stdout
    assert output.count("agrees") == 5 * 4 * 3


def test_ranks_that_call_different_blocks_are_stopped(box, scripts):
    box.launch("--nproc-per-node", 2, scripts / "skipping.py", status=1)
    assert "rank 0 has come to 1, and rank 1 to 2" in box.report()["attempts"][0]["root_cause"]["message"]


def test_the_examples_that_need_no_download(box, scripts):
    names = "super-resolution,detector,table"
    output = box.launch("--nproc-per-node", 2, scripts / "examples.py", names, "none", "parameters").stdout
    assert output.count("agrees") == 3 * 2 * 2


def test_a_job_file_trains_scores_and_predicts(box, scripts):
    job = EXAMPLES / "detector.yaml"
    box.launch("--nproc-per-node", 2, job, "output=out", "parallel.shard=parameters", "train.epochs=8")
    last = json.loads((box.folder / "out/metrics.jsonl").read_text().splitlines()[-1])["eval"]
    checkpoint = max((box.folder / "out/checkpoints").glob("*.safetensors"))
    score = json.loads(box.run("eval", job, "--json", "--weights", checkpoint, status=0).stdout)
    assert abs(score["loss"] - last["loss"]) < 1e-5

    lines = [json.loads(line) for line in box.run("predict", job, "output=out", status=0).stdout.splitlines()]
    assert [line["index"] for line in lines] == list(range(16))
    found = [len(line["output"]["boxes"]) for line in lines]
    assert sum(found[0::4]) < sum(found[3::4])  # Those have no square, and these have three.
