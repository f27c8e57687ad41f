"""Asks two questions about one image, which is encoded once. Pass your own image's file as an argument."""

import sys

from PIL import Image, ImageDraw
from transformers import pipeline

import kvpass

NAME = "HuggingFaceTB/SmolVLM-256M-Instruct"

pipe = kvpass.optimize(pipeline("image-text-to-text", NAME), strict=True)
if len(sys.argv) > 1:
    image = sys.argv[1]
else:
    image = Image.new("RGB", (512, 512), "white")
    ImageDraw.Draw(image).ellipse((100, 100, 400, 400), fill="red")
    pipe.processor.image_processor.do_image_splitting = False  # one tile is enough for this, and not 17

for question in ["What shape is in the image?", "What colour is it?"]:
    chat = [
        {"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": question}]}
    ]
    [result] = pipe(text=chat, max_new_tokens=20, return_full_text=False)

    call = kvpass.report(pipe).last
    print(f"> {question}\n{result['generated_text'].strip()}")
    print(
        f"[reused {call.reused_tokens} of {call.prompt_tokens} tokens, first token in {call.ttft_s:.3f} s]\n"
    )
