# Fine-tunes distilgpt2, which it downloads, on a text file. It needs transformers.
#   dtrain launch --nproc-per-node 2 configs/python/gpt2.yaml data.train.file=book.txt
#   python configs/python/generate.py runs/gpt2-* "Once upon a time"
model:
  type: transformers.AutoModelForCausalLM.from_pretrained
  pretrained_model_name_or_path: distilbert/distilgpt2

data:
  train: {type: passages.Passages, file: ../../LICENSE, tokenizer: distilbert/distilgpt2, length: 64}
  eval: {split: 0.1}

# There is no loss, since the model returns its own.
optimizer: {type: AdamW, lr: 1e-4}
train: {epochs: 2, global_batch_size: 4, log_every: 4}
