"""`kvpass`, with a model that says what an agent's would: two calls in turn, and then an answer."""

import sys
import time

import torch

from kvpass.cli import main
from kvpass.serve import exchange
from kvpass.serve.choice import Choice

import tiny

CITIES, ANSWER = ("Oslo", "São Paulo"), "It is sunny in both."
_CALL = "<tool_call>\n<function=weather>\n<parameter=city>\n{}\n</parameter>\n<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>"  # noqa: E501


def saved(folder):
    from dialects import TEMPLATES, tokenizer_for

    tokenizer = tokenizer_for((TEMPLATES / "qwen3_6.jinja").read_text("utf-8"))
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 8192}
    tiny.model(eos_token_id=tokenizer.eos_token_id, **sizes).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def script_after(prompt):
    results = prompt.count("<tool_response>\n")
    calls = "<tools>" in prompt and results < len(CITIES)
    answer = _CALL.format(CITIES[results]) if calls else '{"sky": "clear"}' if "JSON" in prompt else ANSWER
    return f"Step {results}.\n</think>\n\n" * prompt.endswith("<think>\n") + answer


if __name__ == "__main__":
    from transformers import AutoTokenizer

    tokenizer, choose = AutoTokenizer.from_pretrained(sys.argv[2]), Choice.choose

    def scripted(choice, logits):
        prompt = tokenizer.decode(choice.prompt)
        time.sleep(0.3 * ("slowly" in prompt and not choice.new_tokens))
        script = tokenizer.encode(script_after(prompt), add_special_tokens=False)[choice.new_tokens :]
        return choose(choice, 99.0 * (torch.arange(len(logits)) == [*script, tokenizer.eos_token_id][0]))

    Choice.choose, exchange.KEEP_ALIVE_SECONDS = scripted, 0.1
    main(sys.argv[1:])
