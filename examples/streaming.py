"""Runs a model in less memory than its weights take. Arguments: a checkpoint, and the memory for them."""

import sys

import kvpass

source, memory = sys.argv[1:] or ("HuggingFaceTB/SmolLM2-135M-Instruct", "90MiB")
model, tokenizer = kvpass.load(source, weight_memory=memory)

# A step takes as long as its reads, so a batch costs hardly more than one prompt.
tokenizer.padding_side, tokenizer.pad_token = "left", tokenizer.pad_token or tokenizer.eos_token
inputs = tokenizer(["The three laws of motion are", "A sonnet has"], padding=True, return_tensors="pt")
for text in tokenizer.batch_decode(model.generate(**inputs, max_new_tokens=32), skip_special_tokens=True):
    print(text, end="\n\n")
print(kvpass.report(model))
