"""What the server takes from a model's generation config."""

import torch
from transformers import GenerationConfig

from kvpass.serve.bodies import Body
from kvpass.serve.sampler import Sampler, Sampling, generator_for


def test_a_token_that_the_model_suppresses_is_never_chosen():
    config = GenerationConfig(suppress_tokens=[2, 99])
    for body in (Body(temperature=0), Body(temperature=1, logit_bias={"2": 100})):
        sampler = Sampler(Sampling.of(body, config, 3), [], generator_for(0, 0), None)
        assert sampler.choose(torch.tensor([0.0, 50.0, 100.0])) == 1
