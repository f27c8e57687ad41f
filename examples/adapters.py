"""Trains a LoRA adapter with PEFT while it samples from it, and then loads it to switch it on and off."""

import tempfile

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import kvpass

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, LESSON = "The harbour's ferry is called", " the Grey Heron."

tokenizer = AutoTokenizer.from_pretrained(NAME)
inputs, lesson = (tokenizer(text, return_tensors="pt") for text in (PROMPT, PROMPT + LESSON))
labels = lesson["input_ids"].clone()
labels[:, : inputs["input_ids"].shape[1]] = -100


def show(name: str, model) -> None:
    text = tokenizer.decode(model.generate(**inputs, max_new_tokens=5)[0])
    print(f"{name}: {text!r}, reusing {kvpass.report(model).last.reused_tokens} tokens")


torch.manual_seed(0)
base = AutoModelForCausalLM.from_pretrained(NAME, dtype="float32")
model = kvpass.optimize(get_peft_model(base, LoraConfig(task_type="CAUSAL_LM")), strict=True)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.004)
for step in range(5):
    model(**lesson, labels=labels).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    show(f"step {step}", model)

with tempfile.TemporaryDirectory() as folder:
    model.save_pretrained(folder)
    model, _ = kvpass.load(NAME, adapter=folder, strict=True)
for _ in range(2):  # the second time, each finds its own KV
    model.enable_adapters()
    show("with the adapter", model)
    model.disable_adapters()
    show("without it", model)
