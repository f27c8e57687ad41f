"""Questions on one long document, which is computed once. With --cache-dir, once for all runs."""

import argparse
import json
import pydoc_data.topics
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

import kvpass

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["What is this text about?", "Sum it up in one sentence.", "Name one term that it defines."]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "document", type=Path, nargs="?", help="a text file; by default, a part of Python's manual"
)
parser.add_argument("--ask", nargs="+", default=QUESTIONS, metavar="QUESTION")
parser.add_argument("--cache-dir", help="keeps the document's KV, and its tokens, in this folder")
parser.add_argument("--kv", choices=["int8", "int4", "int3", "int2"])
args = parser.parse_args()
try:
    data = args.document.read_bytes() if args.document else pydoc_data.topics.topics["objects"].encode()
    document = "\n".join(data.decode(json.detect_encoding(data)).splitlines())
except (OSError, UnicodeError) as error:
    parser.error(f"cannot read {args.document} as text in UTF-8 or UTF-16: {error}")

tokenizer = AutoTokenizer.from_pretrained(NAME)
model = kvpass.optimize(AutoModelForCausalLM.from_pretrained(NAME), cache_dir=args.cache_dir, kv=args.kv)

for question in args.ask:
    # The document goes first: prefix reuse ends at the first token that differs.
    chat = [{"role": "user", "content": f"{document}\n\n{question}"}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    length, most = inputs["input_ids"].shape[1], model.config.max_position_embeddings - 40
    if length > most:
        parser.error(f"the prompt has {length} tokens, but the model reads {most}; give a shorter document")
    output = model.generate(**inputs, max_new_tokens=40)

    call = kvpass.report(model).last
    print(f"> {question}\n{tokenizer.decode(output[0, length:], skip_special_tokens=True)}")
    print(f"[first token in {call.ttft_s:.2f} s; reused {call.reuse[0]}]\n")
