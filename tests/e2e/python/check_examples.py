"""All the examples, some of which download a model. Run it with scripts/peer-python -m pytest."""

import json
import re
import sys

import pytest
from harness import ROOT

EXAMPLES = ROOT / "configs/python"


@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("names", ["gpt2", "timm,super-resolution,detector,table"])
def test_each_matches_pytorch(box, scripts, names, ranks):
    shardings = ("none", "optimizer", "gradients", "parameters")
    output = box.launch("--nproc-per-node", ranks, scripts / "examples.py", names, *shardings).stdout
    assert output.count("agrees") == len(names.split(",")) * len(shardings) * ranks


@pytest.mark.parametrize("name", ["timm", "super-resolution", "table"])
def test_each_learns(box, name):
    box.launch("--nproc-per-node", 2, EXAMPLES / f"{name}.yaml", "output=out")
    rows = map(json.loads, (box.folder / "out/metrics.jsonl").read_text().splitlines())
    losses = [row["eval"]["loss"] for row in rows if "eval" in row]
    assert losses[-1] < 0.8 * losses[0]


def test_from_a_text_to_a_generated_sample(box):
    box.launch("--nproc-per-node", 2, EXAMPLES / "gpt2.yaml", "output=out", "train.epochs=1")
    sample = box.run(EXAMPLES / "generate.py", "out", "The Licensor", program=sys.executable, status=0).stdout
    assert sample.startswith("The Licensor") and len(sample.split()) > 3


def test_lora_gives_an_adapter_and_predictions_have_the_model_s_names(box):
    box.write(
        "sentiment.py",
        """
        import peft, torch, transformers

        def base():
            torch.manual_seed(0)
            sizes = {"vocab_size": 9, "hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 1}
            config = transformers.BertConfig(**sizes, id2label={0: "glum", 1: "merry"})
            return transformers.BertForSequenceClassification(config)

        def model():
            return peft.get_peft_model(base(), peft.LoraConfig(task_type="SEQ_CLS"))

        def reviews():
            return [{"input_ids": [i % 9] * 4, "labels": i % 2} for i in range(16)]

        if __name__ == "__main__":
            from safetensors.torch import load_file
            loaded = peft.PeftModel.from_pretrained(base(), "out").state_dict()
            torch.testing.assert_close(dict(loaded), load_file("out/model.safetensors"))
        """,
    )
    box.write(
        "job.yaml",
        """
        model: {type: sentiment.model}
        data: {train: {type: sentiment.reviews}, eval: {type: sentiment.reviews}}
        optimizer: {type: AdamW, lr: 0.1}
        train: {epochs: 2, global_batch_size: 8}
        parallel: {shard: parameters}
        output: out
        """,
    )
    box.launch("--nproc-per-node", 2, "job.yaml")
    box.run("sentiment.py", program=sys.executable, status=0)
    assert re.search("glum|merry", box.run("predict", "job.yaml", status=0).stdout)
