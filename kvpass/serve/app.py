"""The routes, and what guards them."""

import functools
import secrets
import time
from datetime import datetime, timezone

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from kvpass.serve.access import Access
from kvpass.serve.bodies import ChatBody, CompletionBody
from kvpass.serve.exchange import Exchanges, Translated, refused
from kvpass.serve.limits import Limits
from kvpass.serve.protocols.anthropic_bodies import CountBody, MessagesBody
from kvpass.serve.protocols.anthropic_replies import MessageReply
from kvpass.serve.protocols.openai_replies import ChatReply, CompletionReply
from kvpass.serve.protocols.reply import Json
from kvpass.serve.protocols.response_store import ResponseStore, Stored
from kvpass.serve.protocols.responses_bodies import ResponsesBody, as_messages
from kvpass.serve.protocols.responses_replies import ResponseReply
from kvpass.serve.protocols.token_bodies import DetokenizeBody, TokenizeBody
from kvpass.serve.refusal import Refusal
from kvpass.serve.service import Service
from kvpass.serve.worker import Worker


def make_app(service: Service, worker: Worker, limits: Limits, access: Access) -> ASGIApp:
    routes = _Routes(service, Exchanges(service, worker, limits), access.api_key)
    guarded = APIRouter(dependencies=[Depends(routes.check_key)])
    guarded.post("/v1/chat/completions")(routes.chat)
    guarded.post("/v1/completions")(routes.completion)
    guarded.post("/v1/responses")(routes.response)
    guarded.post("/v1/responses/input_tokens")(routes.input_tokens)
    guarded.get("/v1/responses/{id_}")(routes.stored_response)
    guarded.delete("/v1/responses/{id_}")(routes.delete_response)
    guarded.post("/v1/messages")(routes.message)
    guarded.post("/v1/messages/count_tokens")(routes.count_tokens)
    guarded.post("/tokenize")(routes.tokenize)
    guarded.post("/detokenize")(routes.detokenize)
    guarded.get("/v1/models")(routes.models)
    guarded.get("/v1/models/{name:path}")(routes.model)
    guarded.get("/metrics")(routes.metrics)
    app = FastAPI(openapi_url=None, exception_handlers={Refusal: refused, HTTPException: _misdirected})
    app.include_router(guarded)
    app.api_route("/health", methods=["GET", "HEAD"])(routes.health)
    # Outside the routes, as a preflight carries no key, and a page should be able to read an error too.
    with_cors = CORSMiddleware(
        app, access.origins, ["GET", "POST", "DELETE"], ["*"], expose_headers=["Retry-After"]
    )
    return _guarded(with_cors, access)


def _guarded(app: ASGIApp, access: Access) -> ASGIApp:
    """Starlette's TrustedHostMiddleware knows no classes of address, and CORS alone lets a plain POST run."""

    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        headers, answer = Headers(scope=scope), app
        try:
            access.check(headers.get("host"), headers.get("origin"))
        except Refusal as refusal:
            answer = await refused(Request(scope), refusal)
        await answer(scope, receive, send)

    return guard


class _Routes:
    def __init__(self, service: Service, exchanges: Exchanges, api_key: str | None) -> None:
        self._service, self._exchanges, self._api_key = service, exchanges, api_key
        self._store = ResponseStore()
        card = {
            "object": "model",
            "created": int(time.time()),
            "owned_by": "kvpass",
            "max_model_len": service.context,
        }
        # Anthropic's clients read these.
        card |= {"type": "model", "created_at": datetime.now(timezone.utc).isoformat(timespec="seconds")}
        self._cards = {
            name: {"id": name, "display_name": name, **card} | ({"parent": service.name} if adapter else {})
            for name, adapter in service.adapters.items()
        }

    async def check_key(self, request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        keys = key if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")
        if (own := self._api_key) and not any(
            secrets.compare_digest(key.strip().encode("latin-1"), own.encode()) for key in keys
        ):
            message = (
                "The API key is wrong or missing. Send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'."
            )
            raise Refusal(message, code="invalid_api_key", status=401)

    async def health(self) -> Response:
        return JSONResponse({"status": "ok"})

    async def metrics(self) -> Response:
        return Response(generate_latest(self._exchanges.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def models(self) -> Response:
        return JSONResponse({"object": "list", "data": [*self._cards.values()], "has_more": False})

    async def model(self, name: str) -> Response:
        self._service.check_model(name)
        return JSONResponse(self._cards[name or self._service.name])

    async def chat(self, request: Request) -> Response:
        return await self._exchanges.generate(request, ChatBody, lambda body, _: Translated(body, ChatReply))

    async def completion(self, request: Request) -> Response:
        return await self._exchanges.generate(
            request, CompletionBody, lambda body, _: Translated(body, CompletionReply)
        )

    async def message(self, request: Request) -> Response:
        return await self._exchanges.generate(
            request, MessagesBody, lambda body, _: Translated(body.as_chat(), MessageReply)
        )

    async def count_tokens(self, request: Request) -> Response:
        return await self._exchanges.look_up(request, CountBody, lambda body: self._count(body.as_chat()))

    async def response(self, request: Request) -> Response:
        def translate(body: ResponsesBody, size: int) -> Translated:
            asked = self._with_history(body, size)
            reply_to = functools.partial(ResponseReply, body=body, asked=asked, store=self._store)
            return Translated(body.as_chat(asked.history), reply_to)

        return await self._exchanges.generate(request, ResponsesBody, translate)

    async def input_tokens(self, request: Request) -> Response:
        def count(body: ResponsesBody) -> Json:
            return {"object": "response.input_tokens"} | self._count(
                body.as_chat(self._with_history(body, 0).history)
            )

        return await self._exchanges.look_up(request, ResponsesBody, count)

    async def stored_response(self, id_: str) -> Response:
        return Response(self._store.get(id_).response, media_type="application/json")

    async def delete_response(self, id_: str) -> Response:
        self._store.delete(id_)
        return JSONResponse({"id": id_, "object": "response", "deleted": True})

    async def tokenize(self, request: Request) -> Response:
        def answer(body: TokenizeBody) -> Json:
            (service := self._service).check_model(body.model)
            tokens = (
                service.chat_prompt(body)[0]
                if body.prompt is None
                else service.text_prompt(body.prompt, body.add_special_tokens)
            )
            return {"tokens": tokens, "count": len(tokens), "max_model_len": service.context}

        return await self._exchanges.look_up(request, TokenizeBody, answer)

    async def detokenize(self, request: Request) -> Response:
        def answer(body: DetokenizeBody) -> Json:
            self._service.check_model(body.model)
            return dict.fromkeys(("prompt", "content"), self._service.text_of(body.tokens))

        return await self._exchanges.look_up(request, DetokenizeBody, answer)

    def _count(self, body: ChatBody) -> Json:
        return {"input_tokens": len(self._service.chat_prompt(body)[0])}

    def _with_history(self, body: ResponsesBody, size: int) -> Stored:
        id_ = body.previous_response_id
        earlier = Stored((), 0) if id_ is None else self._store.get(id_, "previous_response_id")
        return Stored([*earlier.history, *as_messages(body.input)], earlier.size + size)


async def _misdirected(request: Request, error: HTTPException) -> Response:
    routes = "POST /v1/chat/completions, /v1/responses, /v1/messages and /v1/completions, and GET /v1/models"
    return await refused(request, Refusal(f"{error.detail}. Try {routes}.", status=error.status_code))
