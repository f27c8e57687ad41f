"""Samples answers to several questions at once, and checks the model against transformers."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import kvpass

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["Name a prime number.", "Write one line about the sea.", "What does a compiler do?"]

tokenizer = AutoTokenizer.from_pretrained(NAME, padding_side="left")
model = kvpass.optimize(AutoModelForCausalLM.from_pretrained(NAME), strict=True)

chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
torch.manual_seed(0)
output = model.generate(**inputs, max_new_tokens=48, do_sample=True, temperature=0.5, top_p=0.9)
answers = tokenizer.batch_decode(output[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
for question, answer in zip(QUESTIONS, answers, strict=True):
    print(f"> {question}\n{answer}\n")

print(kvpass.report(model))
print(kvpass.verify(model, tokenizer, chats, max_new_tokens=16))
