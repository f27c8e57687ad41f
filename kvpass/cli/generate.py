from typing import Annotated

import typer

from kvpass.cli.decoding import Decoding
from kvpass.cli.flags import Loading, Model, with_groups
from kvpass.cli.output import AsJson, show, write
from kvpass.cli.prompting import Prompting
from kvpass.errors import KVPassError
from kvpass.options import Options


@with_groups
def generate(
    model: Model,
    prompting: Prompting,
    decoding: Decoding,
    options: Options,
    loading: Loading,
    batch_size: Annotated[int, typer.Option(min=1, metavar="count", help="Prompts that run together.")] = 16,
    as_json: AsJson = False,
) -> None:
    """Streams the reply to a prompt, or answers a batch of them as JSON Lines."""
    entries = prompting.read()
    loaded, tokenizer = loading.optimized(model, options)
    from kvpass.cli.replying import Replier
    from kvpass.runtime.parallel.setup import ranks_for

    prompts = [prompting.tokens_of(entry, tokenizer) for entry in entries]
    replier = Replier(
        loaded, tokenizer, decoding, continues_prompts=prompting.raw or not tokenizer.chat_template
    )
    speaks = ranks_for(options).rank == 0
    if not prompting.is_batch:
        [reply] = replier.replies(prompts, write if speaks and not as_json else lambda text: None)
        if speaks:
            show(replier.figures_of(reply), "", as_json)
        return
    for start in range(0, len(entries), batch_size):
        together = entries[start : start + batch_size]
        try:
            replies = replier.replies(prompts[start : start + batch_size])
        except KVPassError as error:
            others = f" to {together[-1].line} (--batch-size {batch_size})" if together[1:] else ""
            raise KVPassError(f"{together[0].place}{others}: {error}") from None
        for entry, reply in zip(together, replies, strict=True):
            place = {"line": entry.line} | ({} if entry.id is None else {"id": entry.id})
            if speaks:
                show(place | vars(reply), "", as_json=True)
