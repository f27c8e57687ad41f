"""Each rank has the whole model, and answers the questions on some of the documents.

accelerate launch --config_file examples/launch/data_parallel.yaml examples/launch/data_parallel.py
"""

import calendar
import colorsys

import torch
from accelerate import Accelerator
from transformers import AutoModelForCausalLM, AutoTokenizer

import kvpass

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
DOCUMENTS = [calendar.__doc__, colorsys.__doc__]
QUESTIONS = ["What is this module for?", "Who might use it?", "Give it a title."]

accelerator = Accelerator(cpu=not torch.cuda.is_available())
tokenizer = AutoTokenizer.from_pretrained(NAME, padding_side="left")
model = kvpass.optimize(accelerator.prepare(AutoModelForCausalLM.from_pretrained(NAME).eval()))


def answer(chats: list) -> list[str]:
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    output = model.generate(**inputs.to(accelerator.device), max_new_tokens=24)
    last = kvpass.report(model).last
    print(f"rank {accelerator.process_index}: {last.reused_tokens} of {last.prompt_tokens} tokens reused")
    return tokenizer.batch_decode(output[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


asked = [(document, question) for question in QUESTIONS for document in DOCUMENTS]
answers = kvpass.map_prompts(answer, [[{"role": "user", "content": "\n".join(pair)}] for pair in asked])
for (_, question), text in zip(asked, answers, strict=True):
    accelerator.print(f"> {question}\n{text}\n")
accelerator.end_training()
