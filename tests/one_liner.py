"""Run outside the checkout, on an installed package: the README's line, on the kernels."""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import kvpass
from kvpass.kernels.cpu import _native

assert _native.__file__.startswith(sys.prefix), _native

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
inputs = AutoTokenizer.from_pretrained(NAME)("The three laws of motion are", return_tensors="pt")
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
expected = model.generate(**inputs, max_new_tokens=12)
model = kvpass.optimize(model, strict=True)
assert torch.equal(model.generate(**inputs, max_new_tokens=12), expected)
print(report := kvpass.report(model))
assert report.backend == _native.supported_variants()[0].partition("_")[0], report.backend
