"""accelerate spreads the layers over the GPUs there are, then RAM, then the disk. One process runs them.

accelerate launch --config_file examples/launch/device_map.yaml examples/launch/device_map.py
"""

import tempfile

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import kvpass

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
# So little that this small model does not fit.
MEMORY = dict.fromkeys([*range(torch.cuda.device_count()), "cpu"], "150MiB")

tokenizer = AutoTokenizer.from_pretrained(NAME)
with tempfile.TemporaryDirectory() as folder:
    model = AutoModelForCausalLM.from_pretrained(
        NAME, device_map="auto", max_memory=MEMORY, offload_folder=folder
    )
    model = kvpass.optimize(model)

    inputs = tokenizer("The three laws of motion are", return_tensors="pt").to(model.device)
    print(tokenizer.decode(model.generate(**inputs, max_new_tokens=48)[0]))
    print(kvpass.report(model))
