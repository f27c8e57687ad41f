"""Requests within the body limit that cost a server far more than they cost their sender."""

import json
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

from benchmarks.clients import SHARED_FIELDS
from kvpass.serve.limits import Limits

_ROOM = Limits.body_bytes - 4096
_HELLO = [{"role": "user", "content": "Hello"}]


class Heavy(NamedTuple):
    name: str
    route: str
    body: bytes
    is_chunked: bool = False
    patience: float = 10  # seconds


def heavy_requests(context: int) -> Iterator[Heavy]:
    chance = random.Random(0)
    chinese = "".join(chr(0x4E00 + chance.randrange(20_000)) for _ in range(600_000))
    yield _chat("a tool with a description of 4 MB", tools=[_tool(description="word " * (_ROOM // 5))])
    yield _chat("600,000 CJK characters", messages=[_user(chinese)])
    yield _chat("100,000 empty messages", messages=[_user("")] * 100_000)
    yield _chat("a million invalid messages", messages=[{}] * 1_000_000)
    yield _chat("an empty message for each token", messages=[_user("")] * context)
    yield _chat("one word of 600,000 letters", messages=[_user("".join(chance.choices("abcdef", k=600_000)))])
    yield _chat("50,000 control tokens", messages=[_user("<|im_end|>" * 50_000)])
    yield _chat("80,000 parts", messages=[_user([{"type": "text", "text": "a"}] * 80_000)])
    yield _chat("120,000 invalid calls", messages=[{"role": "assistant", "tool_calls": [{}] * 120_000}])
    call = {"function": {"name": "f", "arguments": json.dumps([[]] * 1_000_000)}}
    yield _chat("a million arguments", messages=[{"role": "assistant", "tool_calls": [call]}])
    yield _chat("200,000 unknown fields", **{f"f{i}": 0 for i in range(200_000)})
    yield _chat("200,000 stop strings", stop=["a"] * 200_000)
    yield _chat("200,000 biases", logit_bias={str(i): 1 for i in range(200_000)})
    yield _chat("100,000 variables", chat_template_kwargs={f"v{i}": [] for i in range(100_000)})
    yield _chat("a salt of 4 MB", cache_salt="s" * _ROOM, n=128)
    yield _completion("two million token ids", prompt=[1] * (_ROOM // 2))
    yield _completion("a million invalid token ids", prompt=[[1.5] * 8000] * 128)
    yield _completion("200,000 prompts", prompt=["a"] * 200_000)
    yield _completion(
        "128 prompts, the last too long", prompt=["word " * (context * 3 // 4)] * 127 + [chinese[:20_000]]
    )
    yield Heavy("JSON two million levels deep", "completions", b"[" * (_ROOM // 2) + b"]" * (_ROOM // 2))
    yield _schema("a schema of 200,000 values", {"enum": list(range(200_000))})
    links = {f"d{i}": {"$ref": f"#/$defs/d{i + 1}"} for i in range(7000)}
    yield _schema("a chain of 7,000 references", {"$defs": links | {"d7000": {}}, "$ref": "#/$defs/d0"})
    yield _schema(
        "3,000 patterns for properties", {"patternProperties": {f"^a{i}b": {} for i in range(3000)}}
    )
    long = {"type": "string", "pattern": "^((a{1000}){1000}){1000}$"}
    yield _schema("a pattern of a billion letters", long)
    late = {"type": "array", "prefixItems": [{"enum": [1, 2]}, long], "minItems": 2}
    yield _schema("that pattern, later in the reply", late)
    name, route, body, *_ = _chat("200,000 chunks of one byte", messages=[_user("a " * 100_000)])
    yield Heavy(name, route, b"".join(b"1\r\n%c\r\n" % byte for byte in body) + b"0\r\n\r\n", is_chunked=True)
    # These fit.
    ids = [chance.randrange(1000, 9000) for _ in range(context - 16)]
    yield _completion("a prompt that fills the context", prompt=ids)._replace(patience=300)
    yield _completion("128 short prompts", prompt=[ids[i : i + 30] for i in range(128)])
    yield _completion("128 long prompts", prompt=[ids[i : i + len(ids) // 8] for i in range(128)])
    sampling = {"temperature": 1, "top_p": 0.99, "logprobs": True, "top_logprobs": 20}
    yield _chat("128 long choices with 20 logprobs", n=128, max_tokens=1000, ignore_eos=True, **sampling)
    yield _completion("an echo with 20 logprobs", prompt=ids[:1000], echo=True, logprobs=20)
    fields = {f"field{i}": {"type": "string"} for i in range(2000)}
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    yield _schema("128 choices of 2,000 properties", schema, n=128)
    yield _schema("a constant of 100,000 characters", {"const": "ab " * 33_000}, n=8)


def _user(content: Any) -> dict[str, Any]:
    return {"role": "user", "content": content}


def _tool(**function: Any) -> dict[str, Any]:
    return {"type": "function", "function": {"name": "f"} | function}


def _schema(name: str, schema: dict[str, Any], **fields: Any) -> Heavy:
    return _chat(name, response_format={"type": "json_schema", "json_schema": {"schema": schema}}, **fields)


def _chat(name: str, **fields: Any) -> Heavy:
    return _completion(name, **{"messages": _HELLO} | fields)._replace(route="chat/completions")


def _completion(name: str, **fields: Any) -> Heavy:
    body = json.dumps({"max_tokens": 16} | SHARED_FIELDS | fields, ensure_ascii=False, separators=(",", ":"))
    return Heavy(name, "completions", body.encode())
