"""The routes, and what guards them."""

import asyncio
import functools
import json
import secrets
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from kvpass.serve.access import Access
from kvpass.serve.bodies import ChatBody, CompletionBody
from kvpass.serve.choice import Choice
from kvpass.serve.limits import Limits
from kvpass.serve.metrics import Metrics
from kvpass.serve.parsing import parse
from kvpass.serve.refusal import Refusal, as_refusal
from kvpass.serve.replies import ChatReply, CompletionReply, Reply
from kvpass.serve.service import Service
from kvpass.serve.worker import Worker
from kvpass.system.sizes import format_size

_MAX_WITH_IMAGES = 32  # each holds its body meanwhile
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 408: {"Connection": "close"}}


def make_app(service: Service, worker: Worker, limits: Limits, access: Access) -> ASGIApp:
    routes = _Routes(service, worker, limits, access.api_key)
    guarded = APIRouter(dependencies=[Depends(routes.check_key)])
    guarded.post("/v1/chat/completions")(routes.chat)
    guarded.post("/v1/completions")(routes.completion)
    guarded.get("/v1/models")(routes.models)
    guarded.get("/v1/models/{name:path}")(routes.model)
    guarded.get("/metrics")(routes.metrics)
    app = FastAPI(openapi_url=None, exception_handlers={Refusal: _refused, HTTPException: _misdirected})
    app.include_router(guarded)
    app.api_route("/health", methods=["GET", "HEAD"])(routes.health)
    # Outside the routes, as a preflight carries no key, and a page should be able to read an error too.
    with_cors = CORSMiddleware(app, access.origins, ["GET", "POST"], ["*"], expose_headers=["Retry-After"])
    return _guarded(with_cors, access)


def _guarded(app: ASGIApp, access: Access) -> ASGIApp:
    """Starlette's TrustedHostMiddleware knows no classes of address, and CORS alone lets a plain POST run."""

    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        headers, answer = Headers(scope=scope), app
        try:
            access.check(headers.get("host"), headers.get("origin"))
        except Refusal as refusal:
            answer = await _refused(Request(scope), refusal)
        await answer(scope, receive, send)

    return guard


class _Routes:
    def __init__(self, service: Service, worker: Worker, limits: Limits, api_key: str | None) -> None:
        self._service, self._worker, self._limits, self._api_key = service, worker, limits, api_key
        self._metrics = Metrics(worker.batcher)
        self._watchers: set[asyncio.Task[None]] = set()  # the event loop holds a task only weakly
        card = {
            "object": "model",
            "created": int(time.time()),
            "owned_by": "kvpass",
            "max_model_len": service.context,
        }
        self._cards = {
            name: {"id": name, **card} | ({"parent": service.name} if adapter else {})
            for name, adapter in service.adapters.items()
        }
        # One request at a time, which bounds their memory. On one thread, as OpenMP has a pool for each.
        self._for_images = ThreadPoolExecutor(1, thread_name_prefix="kvpass images")
        self._with_images = 0  # requests that wait for it

    async def check_key(self, request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if self._api_key and not (
            scheme.lower() == "bearer"
            and secrets.compare_digest(key.strip().encode("latin-1"), self._api_key.encode())
        ):
            message = "The API key is wrong or missing. Send it as 'Authorization: Bearer KEY'."
            raise Refusal(message, code="invalid_api_key", status=401)

    async def health(self) -> Response:
        return JSONResponse({"status": "ok"})

    async def metrics(self) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def models(self) -> Response:
        return JSONResponse({"object": "list", "data": [*self._cards.values()]})

    async def model(self, name: str) -> Response:
        self._service.check_model(name)
        return JSONResponse(self._cards[name or self._service.name])

    async def chat(self, request: Request) -> Response:
        return await self._counted(request, ChatBody, self._service.chat, ChatReply)

    async def completion(self, request: Request) -> Response:
        return await self._counted(request, CompletionBody, self._service.completion, CompletionReply)

    async def _counted(self, request: Request, *route: Any) -> Response:
        try:
            response = await self._answer(request, *route)
        except Exception as error:
            response = await _refused(request, error)
        self._metrics.responses.labels(response.status_code).inc()
        return response

    async def _answer(
        self,
        request: Request,
        kind: type[ChatBody | CompletionBody],
        choices_for: Callable[[Any], list[Choice]],
        form: type[Reply],
    ) -> Response:
        def prepare(data: bytes) -> tuple[ChatBody | CompletionBody, list[Choice]]:
            body = parse(kind, data, self._service.context)
            self._worker.check_room(body.n)
            return body, [] if _has_images(body) else choices_for(body)

        arrived_at = time.perf_counter()
        body, choices = await asyncio.to_thread(prepare, await _body_of(request, self._limits))
        if _has_images(body):
            choices = await self._with_its_images(request, functools.partial(choices_for, body))
        deltas = self._worker.submit(choices, functools.partial(self._metrics.count, arrived_at))
        self._watchers.add(watcher := asyncio.create_task(_cancel_when_gone(request, choices)))
        watcher.add_done_callback(self._watchers.discard)
        has_logprobs = body.logprobs is not None and body.logprobs is not False
        reply = form(
            body.model or self._service.name, body, choices, has_logprobs, self._service.grammars.bytes_of
        )
        if not body.stream:
            return Response(await reply.whole(deltas), media_type="application/json")
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        return StreamingResponse(
            _events(reply.chunks(deltas)), headers=headers, media_type="text/event-stream"
        )

    async def _with_its_images(self, request: Request, make: Callable[[], list[Choice]]) -> list[Choice]:
        """One whose client leaves before its turn costs nothing."""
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


def _has_images(body: ChatBody | CompletionBody) -> bool:
    return isinstance(body, ChatBody) and any(message.images for message in body.messages)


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


async def _events(chunks: AsyncIterator[str]) -> AsyncIterator[str]:
    try:
        async for chunk in chunks:
            yield f"data: {chunk}\n\n"
    except Exception as error:
        yield f"data: {json.dumps(as_refusal(error).body)}\n\n"
    yield "data: [DONE]\n\n"


async def _refused(_: Request, error: Exception) -> Response:
    refusal = as_refusal(error)
    return Response(
        json.dumps(refusal.body), refusal.status, _HEADERS.get(refusal.status), "application/json"
    )


async def _misdirected(request: Request, error: HTTPException) -> Response:
    routes = "POST /v1/chat/completions and /v1/completions, and GET /v1/models, /health and /metrics"
    return await _refused(
        request, Refusal(f"{error.detail}. This server has {routes}.", status=error.status_code)
    )
