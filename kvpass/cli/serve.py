import functools
import importlib.util
import ipaddress
import os
import socket
from typing import Annotated

import typer

from kvpass.cli.flags import Loading, Model, with_groups
from kvpass.cli.output import AsJson, log, show
from kvpass.errors import KVPassError
from kvpass.options import Options
from kvpass.serve.access import Access
from kvpass.serve.limits import IMAGE_BODY_BYTES, Limits
from kvpass.system.sizes import parse_size

_EXTRA = ("fastapi", "llguidance", "prometheus_client", "pydantic", "uvicorn")
_limit = functools.partial(typer.Option, rich_help_panel="Limits", metavar="count")


@with_groups
def serve(
    model: Model,
    options: Options,
    loading: Loading,
    host: Annotated[
        str, typer.Option(metavar="address", help="0.0.0.0 opens it to the network.")
    ] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(min=0, max=65535, metavar="number", help="0 takes any free one.")
    ] = 8000,
    api_key: Annotated[
        str | None, typer.Option(metavar="key", envvar="KVPASS_API_KEY", help="That clients must send.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, typer.Option(metavar="origin", help="Whose web pages may use it. May be repeated.")
    ] = None,
    allow_host: Annotated[
        list[str] | None,
        typer.Option(metavar="name", help="Another name that it answers to. May be repeated."),
    ] = None,
    name: Annotated[
        str | None, typer.Option(metavar="text", help="What clients call the model. By default MODEL.")
    ] = None,
    max_body: Annotated[
        str | None,
        _limit(
            metavar="size", help="Of a request: 4MiB, or 48MiB if the model takes images. Beyond it: 413."
        ),
    ] = None,
    max_context: Annotated[
        int | None, _limit(min=2, help="Tokens in prompt and reply. Beyond it: 400.")
    ] = None,
    max_running: Annotated[int, _limit(min=1, max=256, help="Choices in one step.")] = Limits.running,
    max_queue: Annotated[int, _limit(min=0, help="Choices that may wait. Beyond it: 429.")] = Limits.queue,
    as_json: AsJson = False,
) -> None:
    """Serves OpenAI's chat and completions API, with continuous batching."""
    if missing := missing_for_server():
        raise KVPassError(f"The server needs {', '.join(missing)}. Run: pip install 'kvpass[serve]'")
    if options.parallel:
        raise KVPassError("The server is one process, and cannot use --parallel. Start one for each device.")
    if (body_bytes := parse_size(max_body)) is None and max_body is not None:
        raise KVPassError(f"--max-body {max_body} is not a size. Give bytes, or a text such as 4MiB.")
    # An empty variable is likelier a secret that did not arrive than a wish for no key.
    if (key := os.environ.get("KVPASS_API_KEY") if api_key is None else api_key) is not None:
        key = key.strip()
        if not (key and key.isascii() and key.isprintable()):
            raise KVPassError("The API key is empty, or not plain ASCII. Give another, or leave it out.")
    adapters = _adapters_by_name(loading.adapter or [], name or model)
    with _bind(host, port) as bound:
        address, port = bound.getsockname()[:2]
        is_loopback = ipaddress.ip_address(address).is_loopback
        access = Access.of(key, allow_origin or (), allow_host or (), host, is_loopback)
        if options.reuse == "chunks":
            log("note: only requests that name a cache_salt borrow chunks.")
        if key is None and not is_loopback:
            log(f"warning: anyone who can reach {address} may use this server. Pass --api-key.")
        url = f"http://{f'[{address}]' if ':' in address else address}:{port}/v1"
        # PEFT takes only some names.
        own_names = {public: f"adapter_{number}" for number, public in enumerate(adapters)}
        loaded, processor = loading.with_processor(
            model, options, {own_names[n]: place for n, place in adapters.items()}
        )
        from kvpass.serve import listening

        def announce(context: int) -> None:
            result = {"url": url, "model": name or model, "context": context} | (
                {"adapters": [*adapters]} if adapters else {}
            )
            names = ", ".join([name or model, *adapters])
            show(result, f"Serving {names} at {url}, with a context of {context} tokens.", as_json)

        usual = IMAGE_BODY_BYTES if hasattr(processor, "image_processor") else Limits.body_bytes
        limits = Limits(body_bytes or usual, max_context, max_running, max_queue)
        listening.serve(loaded, processor, name or model, own_names, bound, limits, access, announce)


def _adapters_by_name(given: list[str], model: str) -> dict[str, str]:
    """As NAME=ADAPTER, or else by what was given."""
    adapters: dict[str, str] = {}
    for text in given:
        name, _, place = (text, "", text) if "=" not in text or os.path.exists(text) else text.partition("=")  # noqa: PTH110
        if not name or name in (model, *adapters):
            raise KVPassError(
                f"--adapter {text} has no name of its own. Give it one, as in --adapter legal={place}."
            )
        adapters[name] = place
    return adapters


def missing_for_server() -> list[str]:
    return [name for name in _EXTRA if importlib.util.find_spec(name) is None]


def _bind(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a wrong address is refused at once. It does not listen yet."""
    try:
        # IPv4 first, for a name such as localhost.
        family, kind, protocol, _, address = min(
            socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, proto=socket.IPPROTO_TCP)
        )
        bound = socket.socket(family, kind, protocol)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name == "posix")
        bound.bind(address)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise KVPassError(
            f"Cannot listen on {host!r}, port {port}: {cause}. Give another --host or --port."
        ) from None
    return bound
