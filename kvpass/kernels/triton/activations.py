import triton.language as tl

from kvpass.kernels.triton.primitives import inlined


@inlined
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-x))


@inlined
def tanh(x: tl.tensor) -> tl.tensor:
    # The series keeps the relative accuracy near zero that soft-capping needs.
    square = x * x
    series = (((62 / 2835 * square - 17 / 315) * square + 2 / 15) * square - 1 / 3) * square
    return tl.where(square < 0.09, x + x * series, 1 - 2 * sigmoid(-2 * x))


@inlined
def activated(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif ACTIVATION == "relu_squared":
        x = tl.where(x < 0, 0.0, x * x)
    elif ACTIVATION == "silu":
        x = x * sigmoid(x)
    elif ACTIVATION == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":
        x = x * sigmoid(1.5957691216057308 * x * (1 + 0.044715 * x * x))
    elif ACTIVATION == "quick_gelu":
        x = x * sigmoid(1.702 * x)
    elif ACTIVATION == "sigmoid":
        x = sigmoid(x)
    elif ACTIVATION == "tanh":
        x = tanh(x)
    else:
        tl.static_assert(ACTIVATION == "identity")
    return x
