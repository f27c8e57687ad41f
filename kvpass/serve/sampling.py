"""How a request is sampled. What its body leaves out is as the model's makers set it, and else neutral."""

import numpy as np
from transformers import GenerationConfig

from kvpass.kernels.sampling import Truncation
from kvpass.runtime.sampler import SamplingParams
from kvpass.serve.bodies import Body
from kvpass.serve.refusal import Refusal

_COLDEST = 1e-5  # below this temperature, greedy


def sampling_params(body: Body, config: GenerationConfig, vocabulary: int) -> SamplingParams:
    def setting(name: str, neutral: float, is_the_models: bool = bool(config.do_sample)) -> float:
        values = getattr(body, name), getattr(config, name) if is_the_models else None, neutral
        return next(value for value in values if value is not None)

    biases = {int(token): bias for token, bias in body.logit_bias.items()}
    if (last := max(biases, default=0)) >= vocabulary:
        raise Refusal(f"logit_bias has the token {last}. Use ids from 0 to {vocabulary - 1}.", "logit_bias")
    biases |= {token: -np.inf for token in config.suppress_tokens or () if 0 <= token < vocabulary}
    temperature, top_k = setting("temperature", 1), max(0, int(setting("top_k", 0)))
    truncation = Truncation(temperature, top_k, setting("top_p", 1), setting("min_p", 0))
    return SamplingParams(
        truncation if temperature >= _COLDEST else None,
        setting("repetition_penalty", 1, is_the_models=True),
        body.presence_penalty,
        body.frequency_penalty,
        np.fromiter(biases, np.intp),
        np.fromiter(biases.values(), np.float64),
    )
