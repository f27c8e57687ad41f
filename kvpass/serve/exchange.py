"""One request's way from its body to its response, whatever its protocol."""

import asyncio
import functools
import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from starlette.requests import ClientDisconnect

from kvpass.serve.bodies import Addressed, ChatBody, CompletionBody
from kvpass.serve.choice import Choice
from kvpass.serve.limits import Limits
from kvpass.serve.metrics import Metrics
from kvpass.serve.output import Delta
from kvpass.serve.parsing import parse
from kvpass.serve.protocols.anthropic_replies import error_of
from kvpass.serve.protocols.reply import Answering, Reply
from kvpass.serve.refusal import Refusal, as_refusal
from kvpass.serve.service import Service
from kvpass.serve.worker import Worker
from kvpass.system.sizes import format_size

Given = TypeVar("Given", bound=Addressed)
Result = TypeVar("Result")
KEEP_ALIVE_SECONDS = 5.0
_MAX_WITH_IMAGES = 32  # each holds its body meanwhile
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 408: {"Connection": "close"}}


class Translated(NamedTuple):
    body: ChatBody | CompletionBody
    reply_to: Callable[[Answering], Reply]


class Exchanges:
    def __init__(self, service: Service, worker: Worker, limits: Limits) -> None:
        self._service, self._worker, self._limits = service, worker, limits
        self.metrics = Metrics(worker.batcher)
        self._tasks: set[asyncio.Task[Any]] = set()  # the event loop holds a task only weakly
        # One request at a time, which bounds their memory. On one thread, as OpenMP has a pool for each.
        self._for_images = ThreadPoolExecutor(1, thread_name_prefix="kvpass images")
        self._with_images = 0  # requests that wait for it

    async def generate(
        self, request: Request, kind: type[Given], translate: Callable[[Given, int], Translated]
    ) -> Response:
        """`translate` is also told the size of the body."""
        response = await _or_refused(request, kind, self._generate(request, kind, translate))
        self.metrics.responses.labels(response.status_code).inc()
        return response

    async def look_up(
        self, request: Request, kind: type[Given], answer: Callable[[Given], dict[str, Any]]
    ) -> Response:
        """For a route that needs no step of the model."""

        def respond(data: bytes) -> Response:
            return Response(
                json.dumps(answer(parse(kind, data, self._service.context))), media_type="application/json"
            )

        async def work() -> Response:
            respond_to_it = functools.partial(respond, await _body_of(request, self._limits))
            return (
                await self._in_turn(request, respond_to_it)
                if self._service.takes_images
                else await asyncio.to_thread(respond_to_it)
            )

        return await _or_refused(request, kind, work())

    async def _generate(
        self, request: Request, kind: type[Given], translate: Callable[[Given, int], Translated]
    ) -> Response:
        def prepare(data: bytes) -> tuple[Translated, list[Choice]]:
            translated = translate(parse(kind, data, self._service.context), len(data))
            self._worker.check_room((body := translated.body).n)
            return translated, [] if isinstance(
                body, ChatBody
            ) and body.has_images else self._service.choices(body)

        arrived_at, service = time.perf_counter(), self._service
        (body, reply_to), choices = await asyncio.to_thread(prepare, await _body_of(request, self._limits))

        async def start() -> AsyncIterator[Delta]:
            choices[:] = choices or await self._in_turn(request, functools.partial(service.choices, body))
            deltas = self._worker.submit(choices, functools.partial(self.metrics.count, arrived_at))
            self._in_background(_cancel_when_gone(request, choices))
            return deltas

        # A stream whose images take long begins meanwhile. An error is then its last event.
        starting = self._in_background(start())
        if (await asyncio.wait([starting], timeout=KEEP_ALIVE_SECONDS if body.stream else None))[0]:
            starting.result()
        deltas = _once_started(starting)
        reply = reply_to(Answering(body.model or service.name, body, choices, service.grammars.bytes_of))
        if not body.stream:
            return Response(await reply.whole(deltas), media_type="application/json")
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        return StreamingResponse(
            _kept_alive(reply, reply.events(deltas)), headers=headers, media_type="text/event-stream"
        )

    def _in_background(self, work: Coroutine[Any, Any, Result]) -> asyncio.Task[Result]:
        def forget(task: asyncio.Task[Result]) -> None:
            self._tasks.discard(task)
            _ = task.cancelled() or task.exception()  # a client that has left never reads it

        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(forget)
        return task

    async def _in_turn(self, request: Request, make: Callable[[], Result]) -> Result:
        """For work on images. A request whose client leaves before its turn costs nothing."""
        if self._with_images >= _MAX_WITH_IMAGES:
            message = f"{self._with_images} requests with images are waiting already. Try again shortly."
            raise Refusal(message, code="queue_full", status=429)
        self._with_images += 1
        work: asyncio.Future[Any] = asyncio.wrap_future(self._for_images.submit(make))
        gone = asyncio.create_task(_cancel_when_gone(request, []))
        try:
            await asyncio.wait([work, gone], return_when=asyncio.FIRST_COMPLETED)
            if work.cancel():
                raise Refusal("The client has left.", status=408)
            return work.result()
        finally:
            gone.cancel()
            self._with_images -= 1


async def refused(request: Request, error: Exception) -> Response:
    """In the form of the API that the request is for."""
    refusal = as_refusal(error)
    is_anthropics = (
        request.scope.get("path", "").startswith("/v1/messages") or "anthropic-version" in request.headers
    )
    body = error_of(refusal) if is_anthropics else refusal.body
    return Response(json.dumps(body), refusal.status, _HEADERS.get(refusal.status), "application/json")


async def _or_refused(request: Request, kind: type[Addressed], work: Awaitable[Response]) -> Response:
    try:
        return await work
    except Exception as error:
        refusal = as_refusal(error)
        refusal.param = kind.PARAMS.get(str(refusal.param), refusal.param)
        return await refused(request, refusal)


async def _once_started(starting: Awaitable[AsyncIterator[Delta]]) -> AsyncIterator[Delta]:
    async for delta in await asyncio.shield(starting):
        yield delta


async def _kept_alive(reply: Reply, events: AsyncIterator[str]) -> AsyncIterator[str]:
    """Clients and proxies give up on a stream that is silent while a long prompt is read."""
    coming: asyncio.Future[str | None] = asyncio.ensure_future(anext(events, None))
    try:
        while True:
            if not (await asyncio.wait([coming], timeout=KEEP_ALIVE_SECONDS))[0]:
                yield ": keep-alive\n\n"
            elif (event := coming.result()) is None:
                return
            else:
                yield event
                coming = asyncio.ensure_future(anext(events, None))
    except Exception as error:
        yield reply.failure(as_refusal(error))
    finally:
        coming.cancel()


async def _body_of(request: Request, limits: Limits) -> bytes:
    def check(size: int) -> None:
        if size > limits.body_bytes:
            message = (
                f"The body is larger than {format_size(limits.body_bytes)}. Send less, or raise --max-body."
            )
            raise Refusal(message, code="request_too_large", status=413)

    async def read() -> bytes:
        body = bytearray()
        async for part in request.stream():
            check(len(body) + len(part))
            body += part
        return bytes(body)

    check(int(request.headers.get("content-length", 0)))
    try:
        return await asyncio.wait_for(read(), limits.body_seconds)
    except (asyncio.TimeoutError, ClientDisconnect):
        raise Refusal(f"The body did not arrive within {limits.body_seconds:g} s.", status=408) from None


async def _cancel_when_gone(request: Request, choices: list[Choice]) -> None:
    """The same message comes once the response is complete, so no choice outlives its request."""
    while (await request.receive())["type"] != "http.disconnect":
        pass
    for choice in choices:
        choice.is_cancelled = True
