"""What the server takes from a model's generation config."""

import torch
from transformers import GenerationConfig

from kvpass.runtime.sampler import Sampler, generator_for
from kvpass.serve.bodies import Body
from kvpass.serve.sampling import sampling_params


def test_a_token_that_the_model_suppresses_is_never_chosen():
    config = GenerationConfig(suppress_tokens=[2, 99])
    for body in (Body(temperature=0), Body(temperature=1, logit_bias={"2": 100})):
        sampler = Sampler(sampling_params(body, config, 3), [], generator_for(0, 0))
        assert sampler.choose(torch.tensor([0.0, 50.0, 100.0])) == 1
