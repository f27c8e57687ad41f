import sys
from collections import deque
from typing import Annotated, Any

import typer
from tqdm import tqdm

from kvpass.cli.decoding import Decoding
from kvpass.cli.flags import Loading, Model, with_groups
from kvpass.cli.images import Images, read_images
from kvpass.cli.output import AsJson, ReplyWriter, show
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
    images: Images = None,
    batch_size: Annotated[int, typer.Option(min=1, metavar="count", help="Prompts that run together.")] = 16,
    as_json: AsJson = False,
) -> None:
    """Streams the reply to a prompt, or answers a batch of them as JSON Lines."""
    entries = prompting.read()
    if images and prompting.is_batch:
        raise KVPassError("--image goes with one prompt. Leave out the JSON Lines, or the image.")
    pictures = read_images(images or ())
    loaded, processor = loading.with_processor(model, options)
    from kvpass.cli.replying import Replier
    from kvpass.runtime.parallel.setup import ranks_for
    from kvpass.text.images import ProcessedImages, tokenizer_of

    tokenizer, processed = tokenizer_of(processor), ProcessedImages(processor, pictures) if pictures else None
    prompts = [prompting.tokens_of(entry, tokenizer, processed) for entry in entries]
    replier = Replier(
        loaded, tokenizer, decoding, continues_prompts=prompting.raw or not tokenizer.chat_template
    )
    speaks = ranks_for(options).rank == 0
    if not prompting.is_batch:
        reply = replier.reply(prompts[0], ReplyWriter() if speaks and not as_json else None, processed)
        if speaks:
            show(reply, "", as_json)
        return
    ended: dict[int, Any] = {}  # while an earlier one has not
    unshown = deque(enumerate(entries))

    def on_end(index: int, result: Any) -> None:
        ended[index] = result
        bar.update()
        while unshown and unshown[0][0] in ended:
            index, entry = unshown.popleft()
            if isinstance(result := ended.pop(index), Exception):
                raise KVPassError(f"{entry.place}: {result}") if isinstance(result, KVPassError) else result
            if speaks:
                with bar.external_write_mode():
                    show(
                        {"line": entry.line} | ({} if entry.id is None else {"id": entry.id}) | result,
                        "",
                        True,
                    )

    is_watched = speaks and sys.stderr.isatty()
    with tqdm(total=len(entries), desc="kvpass", unit="prompt", leave=False, disable=not is_watched) as bar:
        replier.reply_to_all(prompts, batch_size, on_end)
