"""A server's life: its socket, its two threads, and its end."""

import asyncio
import signal
import socket
import sys
import threading
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import uvicorn
from transformers import PreTrainedModel
from uvicorn.protocols.http.h11_impl import H11Protocol

from kvpass.api import optimized_generate
from kvpass.errors import KVPassError
from kvpass.serve.access import Access
from kvpass.serve.app import make_app
from kvpass.serve.limits import Limits
from kvpass.serve.service import Service, trained_context
from kvpass.serve.worker import Worker
from kvpass.system import garbage
from kvpass.text.syntax.learning import UNSURE

_BACKLOG = 2048
# Longer than clients keep an idle connection, or they would now and then send into one that is closing.
_KEEP_ALIVE_SECONDS = 75
# A step takes the GIL back dozens of times, and each time waits this long for a thread that runs Python.
_SWITCH_SECONDS = 0.0002
_READ_BYTES = 4096


class _Connection(H11Protocol, asyncio.BufferedProtocol):
    """Reads a little at a time: 256 KiB in chunks of one byte would hold the loop for a second."""

    def get_buffer(self, sizehint: int) -> bytearray:
        self._arriving = bytearray(_READ_BYTES)
        return self._arriving

    def buffer_updated(self, nbytes: int) -> None:
        self.data_received(bytes(self._arriving[:nbytes]))


def serve(
    model: PreTrainedModel,
    processor: Any,  # or a tokenizer
    name: str,
    adapters: Mapping[str, str],  # the model's own name for each that clients may ask for
    bound: socket.socket,
    limits: Limits,
    access: Access,
    on_ready: Callable[[int], None],  # is told the context's length
) -> None:
    """Returns after SIGTERM or Ctrl-C, once all requests are answered. A second one does not wait."""
    batcher = optimized_generate(model).batcher(
        limits.running, limits.context or trained_context(model), [*adapters.values()]
    )
    service, worker = (
        Service(name, model, processor, batcher, limits.context, adapters),
        Worker(batcher, limits.queue),
    )
    if service.dialect.is_unsure:
        warnings.warn(
            f"kvpass: {UNSURE}, so this model is asked for calls in <tool_call> tags.", stacklevel=1
        )
    app = make_app(service, worker, limits, access)
    config = uvicorn.Config(
        app,
        log_level="error",
        lifespan="off",
        loop="asyncio",
        http=_Connection,
        ws="none",
        backlog=_BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
    )
    server = uvicorn.Server(config)

    def stop(*_: object) -> None:
        if server.should_exit:
            raise KeyboardInterrupt
        server.should_exit = True

    try:
        bound.listen(_BACKLOG)
    except OSError as error:
        raise KVPassError(
            f"The port was taken while the model loaded ({error.strerror}). Try another."
        ) from None
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
    sys.setswitchinterval(_SWITCH_SECONDS)
    garbage.freeze()  # else a large body sets off collections that walk through all of torch and transformers
    # The model stays on this thread. On another, OpenMP would start a second pool, and both would spin less.
    web = threading.Thread(target=server.run, args=([bound],), name="kvpass web", daemon=True)
    web.start()
    on_ready(service.context)
    worker.work_while(web.is_alive)
    if not server.should_exit:
        raise KVPassError("The web server has failed, for the reason above.")
