"""What the tests of generate_batch and of its manager share."""

from transformers import ContinuousBatchingConfig

import tiny

PROMPTS = [tiny.text(length, seed) for seed, length in enumerate((70, 1, 9, 130, 9))]
STRICT = {"strict": True}


def small(**fields):
    """Else transformers takes most of the machine's memory."""
    return ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=256, **fields)


def tokens_of(outputs):
    return [output.generated_tokens for output in outputs.values()]


def alone(model, prompts, new=6, **more):
    return [
        model.generate(**tiny.batch([p]), max_new_tokens=new, **more)[0, len(p) :].tolist() for p in prompts
    ]
