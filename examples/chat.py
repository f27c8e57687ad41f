"""A chat that pays only for each turn's new tokens. Pass your own questions as arguments."""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer

import kvpass

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = (
    "You are the assistant of a small public library. The library is open from nine to six on weekdays, "
    "and from ten to two on Saturdays. Members may borrow ten books for three weeks, and may renew each "
    "loan twice. A late book costs twenty cents a day. Answer in one or two friendly sentences."
)
QUESTIONS = sys.argv[1:] or [
    "How many books may I borrow?",
    "What if I am late?",
    "Are you open on Saturdays?",
]

tokenizer = AutoTokenizer.from_pretrained(NAME)
model = kvpass.optimize(AutoModelForCausalLM.from_pretrained(NAME))

# Through the chat template, so that these are the very tokens that each conversation begins with.
chat = [{"role": "system", "content": SYSTEM}]
kvpass.cache(model).warm(tokenizer.apply_chat_template(chat), pin=True)

for question in QUESTIONS:
    chat.append({"role": "user", "content": question})
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    output = model.generate(**inputs, max_new_tokens=48)
    answer = tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    chat.append({"role": "assistant", "content": answer})

    call = kvpass.report(model).last
    print(f"> {question}\n{answer}")
    print(
        f"[reused {call.reused_tokens} of {call.prompt_tokens} tokens, first token in {call.ttft_s:.3f} s]\n"
    )

print(kvpass.cache(model).stats())
