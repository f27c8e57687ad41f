"""Tiny random-weight models, and their comparison with unoptimized transformers."""

import copy
import re

import pytest
import torch
import transformers
from packaging.version import Version
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import kvpass
from kvpass.kernels.cpu.variants import native_backends
from kvpass.runtime.scoring import score
from kvpass.system.sizes import parse_size
from kvpass.upstream.transformers_private import CACHE_ARGUMENT
from kvpass.weights.dispatched import device_of

# Whether transformers is at least the one that kvpass is developed with.
IS_RECENT = Version(transformers.__version__) >= Version("5.27")
NATIVE_BACKENDS = list(native_backends())
BACKENDS = [*NATIVE_BACKENDS, "torch"]
TRITON_DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
VOCABULARY = 131
PAD, BOS = 0, 1
KV_FORMATS = [None, "int8", "int4"]
BLOCK_BYTES = 32 << 10  # of an exact block of the default model

COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 2048,
    # Large, so that a wrong position moves the logits by whole units.
    "initializer_range": 0.3,
    "pad_token_id": PAD,
    "bos_token_id": BOS,
    "eos_token_id": None,
}
ODD = {
    "hidden_size": 70,
    "intermediate_size": 101,
    "num_attention_heads": 7,
    "num_key_value_heads": 1,
    "head_dim": 10,
}


def model(kind="llama", dtype=torch.float32, seed=0, device="cpu", **overrides):
    settings = COMMON | overrides
    if kind == "falcon":
        del settings["head_dim"]  # a read-only property there
    kinds = list(dict.fromkeys(getattr(AutoConfig.for_model(kind), "layer_types", None) or ()))
    if len(kinds) > 1 and not overrides.keys() & {"layer_types", "num_hidden_layers"}:
        # The first two layers of most patterns are of one kind.
        settings |= {"layer_types": kinds, "num_hidden_layers": len(kinds)}
    torch.manual_seed(seed)
    made = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **settings), dtype=dtype).eval()
    with torch.no_grad():
        # At their initial ones and zeros, norm weights and biases hide mistakes.
        for parameter in made.parameters():
            if parameter.dim() == 1:
                parameter.add_(torch.randn_like(parameter) * 0.2)
    return made.to(device)


def tokenizer():
    """A token for each character."""
    characters = Tokenizer(models.WordLevel({chr(i): i for i in range(VOCABULARY)}, unk_token="?"))
    characters.pre_tokenizer, characters.decoder = pre_tokenizers.Split("", "isolated"), decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=characters, chat_template="{{ messages[0].content }}:")


CHAT_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
START, END, CALL, BYTE_VOCABULARY = 256, 257, 258, 259


def byte_tokenizer(chat_template=CHAT_TEMPLATE):
    """A token for each byte, so that most characters take several. A plain text gets a BOS."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    bytewise = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    bytewise.pre_tokenizer, bytewise.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    bytewise.add_special_tokens(["<|start|>", "<|end|>", "<|call|>"])
    bytewise.post_processor = processors.TemplateProcessing(
        "<|start|> $A", special_tokens=[("<|start|>", START)]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=bytewise, chat_template=chat_template, eos_token="<|end|>"
    )


def saved_for_chat(folder, kind="llama", **overrides):
    model(kind, vocab_size=BYTE_VOCABULARY, eos_token_id=END, **overrides).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def saved(made, folder, **settings):
    made.save_pretrained(folder, **settings)
    tokenizer().save_pretrained(folder)
    return folder


def assert_near(optimized, baseline, share):
    """The logits after every token of a text differ by at most this share of their spread."""
    ids = text(40)
    ours, theirs = (
        score(optimized.generate.current_engine(), ids),
        baseline.forward(torch.tensor([ids], device=baseline.device)).logits[0].float(),
    )
    assert (ours - theirs).norm() <= share * theirs.norm()


def pair(kind="llama", dtype=torch.float32, options=None, **overrides):
    """An optimized model and its unoptimized twin."""
    baseline = model(kind, dtype, **overrides)
    return kvpass.optimize(copy.deepcopy(baseline), **options or {}), baseline


def prompts(*lengths, seed=0):
    """A left-padded batch."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(3, VOCABULARY, (len(lengths), max(lengths)), generator=generator)
    mask = (torch.arange(max(lengths)) >= max(lengths) - torch.tensor(lengths)[:, None]).long()
    return {"input_ids": ids * mask, "attention_mask": mask}


def detailed(made, inputs, **settings):
    device = device_of(made)
    inputs = {name: value.to(device) if torch.is_tensor(value) else value for name, value in inputs.items()}
    return made.generate(
        **inputs, **{"max_new_tokens": 12} | settings, return_dict_in_generate=True, output_logits=True
    )


def logits(made, inputs, **settings):
    """[batch, new tokens, vocabulary]"""
    return torch.stack(detailed(made, inputs, **settings).logits, dim=1)


def assert_parity(optimized, baseline, inputs, accelerated=True, **settings):
    ours, theirs = detailed(optimized, inputs, **settings), detailed(baseline, inputs, **settings)
    assert kvpass.report(optimized).last.accelerated is accelerated
    assert torch.equal(ours.sequences, theirs.sequences)
    torch.testing.assert_close(torch.stack(ours.logits), torch.stack(theirs.logits), rtol=0, atol=1e-3)


def warm_and_cold(kind="llama", dtype=torch.float32, options=None, **overrides):
    """An optimized model, and its twin that never reuses KV."""
    options = {"strict": True} | (options or {})
    warm, twin = pair(kind, dtype, options, **overrides)
    options = {name: value for name, value in options.items() if not name.startswith("cache_")}
    return warm, kvpass.optimize(twin, **options, reuse="off")


def text(length, seed=0):
    """Token ids from 3 up, with a first one that differs from seed to seed."""
    return [3 + seed % (VOCABULARY - 3), *prompts(length, seed=seed)["input_ids"][0, 1:].tolist()]


def batch(texts):
    ids = pad_sequence(list(map(torch.tensor, texts)), True, padding_value=-1, padding_side="left")
    return {"input_ids": ids.clamp(min=PAD), "attention_mask": (ids >= 0).long()}


def answer(made, prompt, new=3, **settings):
    """The whole text, and the new tokens' logits."""
    output = detailed(made, batch([prompt]), max_new_tokens=new, use_cache=False, **settings)
    return output.sequences[0].tolist(), torch.cat(output.logits)


def reuse_of(made):
    [reuse] = kvpass.report(made).last.reuse
    return reuse


def passing(cache):
    return {CACHE_ARGUMENT: cache}


def cache_of(output):
    return output[CACHE_ARGUMENT]


def least_budget(optimize, source, **options):
    """The least `weight_memory`, as `optimize` or `load` names it."""
    with pytest.raises(kvpass.KVPassError, match="weight_memory is too small") as refusal:
        optimize(source, weight_memory=1, **options)
    return parse_size(re.search(r'weight_memory="(.+?)"', str(refusal.value))[1])


def assert_streams_the_same_bits(source):
    streamed, _ = kvpass.load(source, weight_memory=least_budget(kvpass.load, source), strict=True)
    assert kvpass.report(streamed).streamed_bytes
    assert torch.equal(*(logits(made, prompts(70, 5)) for made in (streamed, kvpass.load(source)[0])))
