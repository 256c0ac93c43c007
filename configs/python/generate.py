"""Continues a text with the model that gpt2.yaml has trained. usage: generate.py OUTPUT_FOLDER TEXT"""

import sys

import transformers

folder, text = sys.argv[1:]
tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
model = transformers.AutoModelForCausalLM.from_pretrained(folder)
tokens = model.generate(**tokenizer(text, return_tensors="pt"), max_new_tokens=40, do_sample=True)
print(tokenizer.decode(tokens[0]))
