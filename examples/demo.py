"""The same question through unoptimized transformers and then through kvpass."""

import sys
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import kvpass

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = " ".join(sys.argv[1:]) or "Why is the sky blue, and why are sunsets red?"

tokenizer = AutoTokenizer.from_pretrained(NAME)
# In fp32, where kvpass promises the very same tokens.
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
chat = [{"role": "user", "content": QUESTION}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")


def answer(title: str) -> tuple[list[int], float]:
    model.generate(**inputs, max_new_tokens=2)  # so that neither side is timed on its first call
    print(f"\n--- {title} ---")
    streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    start = time.perf_counter()
    output = model.generate(**inputs, max_new_tokens=128, do_sample=False, streamer=streamer)
    seconds = time.perf_counter() - start
    tokens = output[0, inputs["input_ids"].shape[1] :].tolist()
    print(f"[{len(tokens)} tokens in {seconds:.2f} s: {len(tokens) / seconds:.1f} tokens/s]\n")
    return tokens, seconds


print(f"{NAME}, {torch.get_num_threads()} threads\n> {QUESTION}")
expected, slow = answer("transformers")
model = kvpass.optimize(model)
tokens, fast = answer("kvpass")

print(kvpass.report(model))
if tokens != expected:
    sys.exit(f"\nThe texts differ.\n{kvpass.verify(model, tokenizer, [chat], max_new_tokens=128)}")
print(f"\nThe same text, {slow / fast:.1f}x as fast.")
