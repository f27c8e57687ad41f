import contextlib
import importlib
import io
import json
import os
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path

from kvpass.cli.decoding import Decoding
from kvpass.cli.flags import Loading, Model, with_groups
from kvpass.cli.images import Images, read_images
from kvpass.cli.output import AsJson, ReplyWriter, log, show, write
from kvpass.cli.prompting import System, check_arguments
from kvpass.errors import KVPassError
from kvpass.options import Options

_HELP = """A line is a turn. These are not:
  /image FILE  adds an image to your next turn
  /reset       starts over
  /help        shows this
  /exit        ends, as Ctrl-D does
Ctrl-C drops a reply."""


@with_groups
def chat(
    model: Model,
    decoding: Decoding,
    options: Options,
    loading: Loading,
    system: System = None,
    images: Images = None,
    as_json: AsJson = False,
) -> None:
    """Chats, a line a turn. /help lists its commands."""
    check_arguments(system)
    if options.parallel:
        raise KVPassError("chat reads from one terminal, and so cannot use --parallel. Use generate.")
    pictures = read_images(images or ())
    loaded, processor = loading.with_processor(model, options)
    from kvpass.cli.conversation import Conversation

    conversation, is_person = Conversation(loaded, processor, decoding, system), sys.stdin.isatty()
    if pictures:
        conversation.attach(pictures)
    for line in filter(str.strip, _typed_lines() if is_person else _piped_lines()):
        command, _, argument = line.strip().partition(" ")
        try:
            check_arguments(line)
            if line.strip() in ("/exit", "/quit"):
                break
            if line.strip() == "/help":
                log(_HELP)
            elif line.strip() == "/reset":
                conversation.reset()
            elif command == "/image":
                conversation.attach(read_images([_path_in(argument)], conversation.pictures))
            else:
                show(conversation.reply(line, None if as_json else ReplyWriter()), "", as_json)
        except (KeyboardInterrupt, KVPassError) as error:
            if not is_person:
                raise
            write("\n")
            log(f"{error} That turn is dropped. /reset starts over.")


def _path_in(argument: str) -> Path:
    """A terminal quotes the name of a file that is dropped on it, or escapes its spaces."""
    if not (name := argument.strip()):
        raise KVPassError("/image needs a file, as in /image photo.jpg.")
    with contextlib.suppress(ValueError):
        if not os.path.exists(name) and len(words := shlex.split(name)) == 1:  # noqa: PTH110
            return Path(words[0])
    return Path(name)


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
