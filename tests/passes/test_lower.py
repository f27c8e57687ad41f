import pytest

from kvpass.compiler.compile import compile_model

import tiny


def ops(segment):
    return " ".join(instruction.op.name for instruction in segment if instruction.op.name != "narrow")


def test_a_llama_is_an_embedding_eight_ops_a_layer_and_a_head():
    plan = compile_model(tiny.model(num_hidden_layers=3), "torch").plan
    layer = "norm linear store_kv attend linear norm gated_linear linear"
    last = layer.replace("attend", "attend select_rows select_rows")
    assert list(map(ops, plan.segments)) == ["embedding embedding", layer, layer, last, "norm linear"]


@pytest.mark.parametrize("kind", ["gpt2", "gemma2", "phi3", "qwen3", "olmo2", "gpt_neox"])
def test_each_layer_is_one_segment_and_little_crosses_between_them(kind):
    plan = compile_model(tiny.model(kind, num_hidden_layers=3), "torch").plan
    assert [ops(segment).count("attend") for segment in plan.segments] == [0, 1, 1, 1, 0]
    second, third = plan.segments[2:4]
    crossing = {i.out for i in second} & {var for i in third for var in i.inputs}
    assert len(crossing) == 1
