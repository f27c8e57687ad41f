from ahead import WIDTH, rows


def cases():
    x, few = rows(WIDTH), rows(8)
    yield "select_rows", WIDTH, {"x": x}
    yield "activate", WIDTH, {"x": x, "activation": "gelu"}
    yield "arithmetic", WIDTH, {"x": x, "y": x, "operation": "div"}
    yield "gather", 2, {"sources": [x], "columns": [1, 0]}
    yield "norm", WIDTH, {"x": x, "size": WIDTH, "eps": 1e-5, "centred": True, "weight": x[0], "bias": x[0]}
    yield "mix", WIDTH // 8, {"x": x, "shares": few}
    yield "softmax", 128, {"x": rows(128), "size": 128}
    yield "sum_runs", 1, {"x": few, "size": 8}
    yield "top_places", 8, {"x": rows(128), "size": 128, "count": 8}
    yield "take", 8, {"x": rows(128), "places": few, "size": 128}
