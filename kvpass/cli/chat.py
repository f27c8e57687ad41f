import contextlib
import importlib
import io
import json
import sys
from collections.abc import Iterator

from kvpass.cli.decoding import Decoding
from kvpass.cli.flags import Loading, Model, with_groups
from kvpass.cli.output import AsJson, log, show, write
from kvpass.cli.prompting import System, check_arguments
from kvpass.errors import KVPassError
from kvpass.options import Options


@with_groups
def chat(
    model: Model,
    decoding: Decoding,
    options: Options,
    loading: Loading,
    system: System = None,
    as_json: AsJson = False,
) -> None:
    """Chats, a line a turn. /reset starts over, Ctrl-C drops a reply, and /exit or Ctrl-D ends."""
    check_arguments(system)
    if options.parallel:
        raise KVPassError("chat reads from one terminal, and so cannot use --parallel. Use generate.")
    loaded, tokenizer = loading.optimized(model, options)
    from kvpass.cli.replying import Replier
    from kvpass.text.prompts import encode

    if not tokenizer.chat_template:
        raise KVPassError(
            f"{model} has no chat template. Use an instruction-tuned model, or kvpass generate."
        )
    replier, is_person = Replier(loaded, tokenizer, decoding), sys.stdin.isatty()
    history = opening = [] if system is None else [{"role": "system", "content": system}]
    for line in filter(str.strip, _typed_lines() if is_person else _piped_lines()):
        if line.strip() in ("/exit", "/quit"):
            break
        if line.strip() == "/reset":
            history = opening
            continue
        asked = [*history, {"role": "user", "content": line}]
        try:
            check_arguments(line)
            reply = replier.reply(encode(tokenizer, asked)[0].tolist(), None if as_json else write)
        except (KeyboardInterrupt, KVPassError) as error:
            if not is_person:
                raise
            write("\n")
            log(f"{error} That turn is dropped. /reset starts over.")
        else:
            show(reply, "", as_json)
            history = [*asked, {"role": "assistant", "content": reply["text"]}]


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        importlib.import_module("readline")  # which gives `input` its editing keys
    with contextlib.suppress(EOFError):
        while True:
            yield input("> " if sys.stdout.isatty() else "")


def _piped_lines() -> Iterator[str]:
    """Each as soon as it has come, for a program that waits for the reply."""
    with open(sys.stdin.fileno(), "rb", closefd=False) as stream:
        encoding = json.detect_encoding(stream.peek(4)[:4])
        for line in io.TextIOWrapper(stream, encoding, "surrogateescape"):
            yield line.removesuffix("\n")
