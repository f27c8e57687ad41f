"""Three jobs, each on plain transformers and then on kvpass. Pass your own question as the arguments."""

import pydoc_data.topics
import sys
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, BatchEncoding, PreTrainedModel, TextStreamer
from transformers.utils.logging import disable_progress_bar

import kvpass

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = " ".join(sys.argv[1:]) or "Why is the sky blue, and why are sunsets red?"
LONG_TEXT = pydoc_data.topics.topics["objects"]  # a chapter of Python's manual
CODE = '''def mean_length(lines):
    """Return the mean length of the lines that are not blank."""
    lengths = [len(line.strip()) for line in lines if line.strip()]
    if not lengths:
        raise ValueError("all of the lines are blank")
    return sum(lengths) / len(lengths)'''

Chat = list[dict[str, str]]

disable_progress_bar()
tokenizer = AutoTokenizer.from_pretrained(NAME)
# In fp32, where kvpass promises the very same tokens.
plain = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
optimized = kvpass.optimize(AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32))
table: list[str] = []


def user(text: str) -> Chat:
    return [{"role": "user", "content": text}]


def encode(chat: Chat) -> BatchEncoding:
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")


def answer(title: str, model: PreTrainedModel, chat: Chat, most: int) -> tuple[list[int], float]:
    """The reply's tokens, and the seconds that it took."""
    print(f"\n--- {title} ---")
    inputs, streamer = encode(chat), TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    start = time.perf_counter()
    output = model.generate(**inputs, max_new_tokens=most, do_sample=False, streamer=streamer)
    return output[0, inputs["input_ids"].shape[1] :].tolist(), time.perf_counter() - start


def compare(job: str, chat: Chat, most: int) -> None:
    print(f"\n=== {job} ===\n> {chat[-1]['content']}")
    expected, slow = answer("transformers", plain, chat, most)
    tokens, fast = answer("kvpass", optimized, chat, most)
    if tokens != expected:
        sys.exit(f"\nThe texts differ.\n{kvpass.verify(optimized, tokenizer, [chat], max_new_tokens=most)}")
    table.append(f"{job:<28}{slow:>12.2f} s{fast:>8.2f} s{slow / fast:>9.1f}x")


print(f"{NAME}, {torch.get_num_threads()} threads, {kvpass.report(optimized).backend} kernels")
for model in (plain, optimized):  # so that neither side is timed on its first call
    model.generate(**encode(user("Hello.")), max_new_tokens=2)

compare("an open question", user(QUESTION), 64)

# kvpass keeps the first turn's KV. transformers reads the whole chat again, as it is not handed a cache.
chat = user(f"{LONG_TEXT}\n\nWhat is this text about?")
length = encode(chat)["input_ids"].shape[1]
print("\n=== a first turn, which is not timed ===")
print(f"> [{length} tokens of Python's manual] What is this text about?")
reply, _ = answer("kvpass", optimized, chat, 40)
chat.append({"role": "assistant", "content": tokenizer.decode(reply, skip_special_tokens=True)})
compare("a second turn on a long text", chat + user("Name one immutable type."), 24)

# The reply repeats most of the prompt, so kvpass guesses runs of tokens and checks each run in one step.
compare("an edit", user(f"Rename this function to `average_length`.\n\n```python\n{CODE}\n```"), 96)

print(f"\n{'the same tokens, for':<28}{'transformers':>14}{'kvpass':>10}{'speed-up':>10}", *table, sep="\n")
