"""Loads a model with int4 weights, or a GGUF or AWQ checkpoint as it is, and shows what that costs."""

import sys

import kvpass

if len(sys.argv) > 1:
    model, tokenizer = kvpass.load(sys.argv[1])
else:
    model, tokenizer = kvpass.load("HuggingFaceTB/SmolLM2-135M-Instruct", weights="int4")

inputs = tokenizer("The three laws of motion are", return_tensors="pt")
print(tokenizer.decode(model.generate(**inputs, max_new_tokens=48, do_sample=False)[0]))
print(kvpass.report(model))
print(kvpass.verify(model, tokenizer, max_new_tokens=8))
