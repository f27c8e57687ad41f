"""Retrieved passages come back in another order for each question, and are computed only once."""

import pydoc_data.topics

import kvpass

PASSAGES = {name: pydoc_data.topics.topics[name][:1200] for name in ("assert", "del", "global", "while")}
QUESTIONS = {
    "What does the global statement do?": ["while", "global", "del"],
    "What does an assert statement raise?": ["del", "assert", "global"],
}

model, tokenizer = kvpass.load("HuggingFaceTB/SmolLM2-135M-Instruct", reuse="chunks")
kvpass.cache(model).warm(tokenizer(list(PASSAGES.values())))

for question, retrieved in QUESTIONS.items():
    chat = [{"role": "user", "content": "\n\n".join([*(PASSAGES[name] for name in retrieved), question])}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    reply = model.generate(**inputs, max_new_tokens=30)[0, inputs["input_ids"].shape[1] :]

    call = kvpass.report(model).last
    print(f"> {question}\n{tokenizer.decode(reply, skip_special_tokens=True)}")
    print(f"[first token in {call.ttft_s:.2f} s; of {call.prompt_tokens}, reused {call.reuse[0]}]\n")
