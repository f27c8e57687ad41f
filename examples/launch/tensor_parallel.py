"""Each rank has a share of every layer, and all make the same calls. The argument is a checkpoint.

accelerate launch --config_file examples/launch/tensor_parallel.yaml examples/launch/tensor_parallel.py
"""

import sys

import torch
from accelerate import PartialState

import kvpass

# The number of ranks has to divide its heads.
[source] = sys.argv[1:] or ["HuggingFaceTB/SmolLM2-1.7B-Instruct"]

state = PartialState(cpu=not torch.cuda.is_available())
model, tokenizer = kvpass.load(source, parallel="tensor")
if state.device.type != "cpu":
    model.to(state.device)  # only this rank's share goes there

inputs = tokenizer("The three laws of motion are", return_tensors="pt").to(state.device)
state.print(tokenizer.decode(model.generate(**inputs, max_new_tokens=48)[0]))
state.print(kvpass.report(model))
state.destroy_process_group()
