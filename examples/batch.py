"""Answers several questions at once, in two ways, and checks the model against transformers."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import kvpass

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["Name a prime number.", "Write one line about the sea.", "What does a compiler do?"]

tokenizer = AutoTokenizer.from_pretrained(NAME, padding_side="left")
model = kvpass.optimize(AutoModelForCausalLM.from_pretrained(NAME), strict=True)
chats = [[{"role": "user", "content": question}] for question in QUESTIONS]


def show(replies) -> None:
    for question, reply in zip(QUESTIONS, replies, strict=True):
        print(f"> {question}\n{tokenizer.decode(reply, skip_special_tokens=True)}\n")


# Continuous batching, for any number of prompts. They need no padding.
prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
show(result.generated_tokens for result in model.generate_batch(prompts, max_new_tokens=32).values())

# A padded batch, with any of `generate`'s arguments.
inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
torch.manual_seed(0)
output = model.generate(**inputs, max_new_tokens=32, do_sample=True, temperature=0.5, top_p=0.9)
show(output[:, inputs["input_ids"].shape[1] :])

print(kvpass.report(model))
print(kvpass.verify(model, tokenizer, chats, max_new_tokens=16))
