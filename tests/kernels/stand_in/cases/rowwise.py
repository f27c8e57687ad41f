import torch

from cases import WIDTH, rows

ARITIES = {
    **dict.fromkeys(["abs", "floor", "sqrt", "exp", "expm1", "log", "log1p", "silu"], 1),
    **dict.fromkeys(["add", "sub", "mul", "div", "pow", "minimum", "maximum", "lt", "le", "eq", "ne"], 2),
    "where": 3,
}


def cases():
    x, few = rows(WIDTH), rows(8)
    yield "select_rows", WIDTH, {"x": x}
    yield "activate", WIDTH, {"x": x, "activation": "gelu"}
    yield "arithmetic", WIDTH, {"x": x, "y": x, "operation": "div"}
    terms = [["read", 0, 0, 1, 0, 0], ["read", 1, 1, 4, 0, 2], ["number", float("inf")]]
    terms += [[name, *range(2 + i - count + 1, 3 + i)] for i, (name, count) in enumerate(ARITIES.items())]
    yield "pointwise", WIDTH, {"sources": [x, few], "terms": terms, "outputs": WIDTH}
    yield "gather", 2, {"sources": [x], "columns": [1, 0]}
    yield "norm", WIDTH, {"x": x, "size": WIDTH, "eps": 1e-5, "centred": True, "weight": x[0], "bias": x[0]}
    yield "mix", WIDTH // 8, {"x": x, "shares": few}
    yield "softmax", 128, {"x": rows(128), "size": 128}
    yield "sum_runs", 1, {"x": few, "size": 8}
    yield "top_places", 8, {"x": rows(128), "size": 128, "count": 8}
    yield "take", 8, {"x": rows(128), "places": few, "size": 128}
    yield "look_up", 8 * 64, {"table": rows(64, torch.bfloat16), "places": few}
