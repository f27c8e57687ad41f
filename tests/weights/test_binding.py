import torch

import kvpass
from kvpass.compiler.compile import compile_model
from kvpass.weights import binding
from kvpass.weights.model_tensors import named_tensors

import tiny


def test_16_bit_matrices_are_read_in_place():
    model = tiny.model("phi3", torch.bfloat16)
    plan = compile_model(model, "generic").plan
    bound = binding.bind_weights(plan, named_tensors(model), model.device, native=True)
    own = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    matrices = [tensor for tensor in bound.for_steps.values() if tensor.dim() == 2 and len(tensor) > 1]
    assert matrices and all(matrix.untyped_storage().data_ptr() in own for matrix in matrices)
    assert bound.nbytes == sum(parameter.nbytes for parameter in model.parameters())


def test_an_fp32_model_of_bf16_values_reads_half_the_bytes_for_the_same_bits(monkeypatch):
    model = tiny.model(tie_word_embeddings=True).bfloat16().float()
    halved = tiny.logits(kvpass.optimize(model), tiny.prompts(20)), kvpass.report(model).weight_bytes
    monkeypatch.setattr(binding, "free_memory", lambda device: 0)
    whole = tiny.logits(kvpass.optimize(model), tiny.prompts(20)), kvpass.report(model).weight_bytes
    assert torch.equal(halved[0], whole[0])
    assert whole[1] == sum(parameter.nbytes for parameter in model.parameters())
    assert 0.5 < halved[1] / whole[1] < 0.51


def test_one_value_beyond_bf16_keeps_its_whole_linear_in_fp32():
    optimized, baseline = (model.bfloat16().float() for model in (tiny.model(), tiny.model()))
    all_halved = kvpass.report(kvpass.optimize(optimized)).weight_bytes
    with torch.no_grad():
        for model in (optimized, baseline):
            model.model.layers[0].self_attn.k_proj.weight[-1, -1] = 1 + 2**-20
    tiny.assert_parity(optimized, baseline, tiny.prompts(9))
    assert kvpass.report(optimized).weight_bytes == all_halved + 2 * 64 * (64 + 32 + 32)
