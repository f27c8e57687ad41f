"""From a request's body to its choices, or to a refusal."""

import itertools
import secrets
from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedModel

from kvpass.errors import KVPassError
from kvpass.runtime.batching.batcher import Batcher
from kvpass.runtime.sampler import Sampler, generator_for
from kvpass.serve.argument_rules import parameters_of
from kvpass.serve.bodies import MAX_CHOICES, Body, ChatBody, CompletionBody, SomeTools, Tool
from kvpass.serve.chat_format import ChatFormat
from kvpass.serve.choice import Choice
from kvpass.serve.context import Context
from kvpass.serve.grammars import Grammars, ToolChoice
from kvpass.serve.images import image_files
from kvpass.serve.output import OutputOptions, OutputProcessor, Prompt
from kvpass.serve.refusal import Refusal
from kvpass.serve.sampling import sampling_params
from kvpass.text.image_files import decode_images
from kvpass.text.images import ProcessedImages, tokenizer_of
from kvpass.text.prompts import end_tokens
from kvpass.text.stream import Detokenizer
from kvpass.text.syntax.learning import learn
from kvpass.text.syntax.reader import Start
from kvpass.upstream.transformers_private import disable_word_cache

_COMPLETION_TOKENS = 16  # OpenAI's default on that route


class Service:
    """Any thread may ask for choices."""

    def __init__(
        self,
        name: str,
        model: PreTrainedModel,
        processor: Any,  # or a tokenizer
        batcher: Batcher,
        context: int | None,
        adapters: Mapping[str, str] | None = None,  # the model's own name for each that clients may ask for
    ) -> None:
        self.name, self._processor, tokenizer = name, processor, tokenizer_of(processor)
        self.adapters: dict[str, str | None] = {name: None, **(adapters or {})}  # by the name of each model
        self.context = _context(model, batcher.longest_text, context)
        self._tokenizer, self._batcher, self._config = tokenizer, batcher, model.generation_config
        self._end_tokens = [
            token for token in end_tokens(model, tokenizer) if 0 <= token < batcher.vocabulary
        ]
        # The first call resets the tokenizer's padding and truncation. Later ones need no lock.
        tokenizer.encode("")
        disable_word_cache(tokenizer)
        self._context = Context(tokenizer, self.context)
        self.dialect = learn(tokenizer, self._end_tokens)
        self._chat = ChatFormat(tokenizer, self.dialect, self._context)
        self.grammars = Grammars(tokenizer, batcher.vocabulary, self._end_tokens, self.dialect.syntax)
        self.takes_images = processor is not tokenizer
        self._plain = Detokenizer(tokenizer)

    def chat_prompt(self, body: ChatBody) -> tuple[list[int], ProcessedImages | None]:
        self.check_model(body.model)
        if not self._tokenizer.chat_template:
            raise Refusal("This model has no chat template. Use /v1/completions.", "messages")
        files = image_files(body.messages)
        images = ProcessedImages(self._processor, decode_images(files)) if files else None
        return self._chat.encode(body, body.tools if _tool_choice(body) else (), images), images

    def text_prompt(self, text: str, add_special_tokens: bool = True) -> list[int]:
        self._context.check_text(text, "prompt")
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def text_of(self, tokens: list[int]) -> str:
        if len(tokens) > self.context:
            raise Refusal(
                f"There are {len(tokens)} tokens, and the limit is {self.context}. Send fewer.", "tokens"
            )
        if not all(
            0 <= token < len(self._tokenizer) for token in {min(tokens, default=0), max(tokens, default=0)}
        ):
            raise Refusal(f"tokens must be ids from 0 to {len(self._tokenizer) - 1}.", "tokens")
        return self._plain.decode(tokens)

    def choices(self, body: ChatBody | CompletionBody) -> list[Choice]:
        return self.chat(body) if isinstance(body, ChatBody) else self.completion(body)

    def chat(self, body: ChatBody) -> list[Choice]:
        if body.continue_final_message and body.response_format.definition is not None:
            raise Refusal(
                "A reply that has begun cannot be held to a schema. Leave one out.", "response_format"
            )
        if body.top_logprobs and not body.logprobs:
            raise Refusal("top_logprobs needs logprobs to be true.", "top_logprobs")
        (prompt, images), wanted = self.chat_prompt(body), body.max_completion_tokens or body.max_tokens
        room = self._max_tokens(prompt, None if body.fits_max_tokens else wanted, "messages")
        prompts = [Prompt(prompt, min(room, wanted or room))]
        choices = self._choices(
            body, prompts, body.top_logprobs if body.logprobs else None, _tool_choice(body)
        )
        if images:
            choices[0].images = images.inputs_for(prompt)
            self._batcher.prepare(choices[0])
            for choice in choices[1:]:
                choice.images, choice.overlay = choices[0].images, choices[0].overlay
        return choices

    def completion(self, body: CompletionBody) -> list[Choice]:
        self.check_model(body.model)
        if body.best_of not in (1, body.n):
            raise Refusal("This server does not support best_of. Ask for n choices with logprobs.", "best_of")
        if len(body.prompt) * body.n > MAX_CHOICES:
            raise Refusal(f"A request may ask for {MAX_CHOICES} choices. Send fewer prompts.", "prompt")
        prompts = [self._prompt(given, body) for given in body.prompt]
        return self._choices(body, prompts, body.logprobs, None)

    def check_model(self, name: str | None) -> None:
        if name and name not in self.adapters:
            served = " or ".join(map(repr, self.adapters))
            message = f"The model {name[:200]!r} is not served here. Ask for {served}."
            raise Refusal(message, "model", "model_not_found", 404)

    def _prompt(self, given: str | list[int], body: CompletionBody) -> Prompt:
        tokens = self.text_prompt(given) if isinstance(given, str) else given
        max_tokens = self._max_tokens(tokens, body.max_tokens, "prompt")
        if body.max_tokens is None:
            max_tokens = min(max_tokens, _COMPLETION_TOKENS)
        if not body.echo:
            return Prompt(tokens, max_tokens)
        decoded = self._plain.decode(tokens)
        echo = given if isinstance(given, str) else decoded
        added = max(0, len(decoded) - len(echo))  # as a BOS was
        offsets = () if body.logprobs is None else self._plain.offsets(tokens)
        return Prompt(tokens, max_tokens, echo, [max(0, offset - added) for offset in offsets])

    def _max_tokens(self, prompt: list[int], wanted: int | None, param: str) -> int:
        max_tokens = self._context.room_after(prompt, wanted, param)
        try:
            self._batcher.check(prompt)
        except KVPassError as error:
            raise Refusal(str(error), param) from None
        return max_tokens

    def _choices(
        self, body: Body, prompts: list[Prompt], top_logprobs: int | None, tools: ToolChoice | None
    ) -> list[Choice]:
        schema, client = body.response_format.definition, secrets.token_bytes(16)
        start: Start = "in text"
        if isinstance(body, ChatBody) and not body.continue_final_message:
            start = self.dialect.start_after(prompts[0].tokens)
        schemas = {function.name: parameters_of(function) for function in (tools.functions if tools else ())}
        options = OutputOptions(
            detokenizer=self._plain,
            stops=list(filter(None, body.stop)),
            # A grammar may leave no way on but an end token.
            end_tokens=() if body.ignore_eos and not tools and schema is None else self._end_tokens,
            streams=body.stream,
            top_logprobs=top_logprobs,
            continues_prompt=start == "in text",
            new_reader=self.dialect.readers(start, schemas, schema is not None)
            if isinstance(body, ChatBody)
            else None,
        )
        params = sampling_params(body, self._config, self._batcher.vocabulary)
        constraint = self.grammars.constraint(schema, tools, start)
        choices: list[Choice] = []
        for prompt, number in itertools.product(prompts, range(body.n)):
            output = OutputProcessor(len(choices), prompt, options)
            sampler = Sampler(params, prompt.tokens, generator_for(body.seed, number))
            choices.append(Choice(output, sampler, constraint and constraint.fork(), body.cache_salt, client))
            choices[-1].adapter, choices[-1].draws = self.adapters[body.model or self.name], sampler.draws
        return choices


def _tool_choice(body: ChatBody) -> ToolChoice | None:
    functions, choice = [tool.function for tool in body.tools], body.tool_choice
    if len({function.name for function in functions}) < len(functions):
        raise Refusal("Two tools have the same name. Rename one.", "tools")
    if not isinstance(choice, str):
        named = [choice] if isinstance(choice, Tool) else choice.allowed_tools.tools
        functions = [own for own in functions if any(own.name == tool.function.name for tool in named)]
    mode = choice.allowed_tools.mode if isinstance(choice, SomeTools) else choice
    if not functions and mode not in ("none", "auto"):
        raise Refusal("tool_choice asks for a call, but tools has no such function. Add it.", "tool_choice")
    if mode == "none" or not functions:
        return None
    return ToolChoice(functions, mode != "auto", body.parallel_tool_calls and not isinstance(choice, Tool))


def trained_context(model: PreTrainedModel) -> int:
    """0 if the config does not say."""
    trained = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return max(0, trained) if isinstance(trained, int) else 0


def _context(model: PreTrainedModel, longest: int, wanted: int | None) -> int:
    if longest < (wanted or 2):
        raise KVPassError(
            f"The model and its KV cache have room for a context of {longest} tokens. "
            "Raise --cache-memory, pass --kv int8, or lower --max-context."
        )
    return wanted or min(longest, trained_context(model) or longest)
