"""Random matrices in each layout of safetensors, packed one number at a time as their sources describe."""

import torch

F8 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def words(fields, order=range(8), bits=4):
    runs = fields.long().unflatten(1, (-1, 32 // bits))
    return (
        sum(runs[..., index] << bits * place for place, index in zip(range(32 // bits), order, strict=False))
        .int()
        .contiguous()
    )


def as_awq(codes, scales, zeros, groups_of, bits):
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    return {
        "qweight": words(codes.T, order),
        "qzeros": words(zeros.T, order),
        "scales": scales.T.contiguous(),
    }


def as_compressed(codes, scales, zeros, groups_of, bits):
    parts = {"packed": words(codes, bits=bits), "scale": scales, "shape": torch.tensor(codes.shape)}
    if (zeros != 1 << bits - 1).any():
        parts["zero_point"] = words(zeros.T, bits=bits).T.contiguous()
    if (groups_of.diff() < 0).any():
        parts["g_idx"] = groups_of.int()
    return {f"weight_{name}": part for name, part in parts.items()}


def compressed(group, bits=4, symmetric=False, **scheme):
    weights = {"num_bits": bits, "type": "int", "symmetric": symmetric, "group_size": group}
    weights["strategy"] = "group" if group else "channel"
    groups = {"group_0": {"targets": ["Linear"], "weights": weights, **scheme}}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups}


def stream(fields, bits):
    """Each row's fields as one string of bits, from the lowest up, cut into words."""
    digits = (fields.long()[..., None] >> torch.arange(bits) & 1).flatten(1)
    return (digits.unflatten(1, (-1, 32)) << torch.arange(32)).sum(-1).int()


def spread(scales, shape, block):
    return (
        scales.float().repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[: shape[0], : shape[1]]
    )


def integers(layout, group, bits=4, symmetric=False, shuffled=False):
    """A quantiser takes a shape. It gives tensors, by the ends of their names, and their values."""

    def quantise(shape):
        groups_of = (torch.randperm if shuffled else torch.arange)(shape[1]) // (group or shape[1])
        by_group = shape[0], int(groups_of.max()) + 1
        codes, scales = torch.randint(1 << bits, shape), (torch.rand(by_group) / 4 / 2**bits).half()
        zeros = torch.full(by_group, 1 << bits - 1) if symmetric else torch.randint(1 << bits, by_group)
        values = (codes - zeros[:, groups_of]) * scales[:, groups_of].float()
        return {f".{k}": v for k, v in layout(codes, scales, zeros, groups_of, bits).items()}, values

    return quantise


def as_gptq_v2(codes, scales, zeros, groups_of, bits):
    parts = {"qweight": stream(codes, bits).T, "qzeros": stream(zeros.T, bits), "scales": scales.T}
    return parts | {"g_idx": groups_of.int()}


def as_autogptq(codes, scales, zeros, groups_of, bits):
    return as_gptq_v2(codes, scales, zeros - 1, groups_of, bits) | {"bias": torch.zeros(len(codes)).half()}


def as_gptqmodel(codes, scales, zeros, groups_of, bits):
    parts = as_gptq_v2(codes, scales, zeros, groups_of, bits)
    return parts | {"qzeros": parts["qzeros"] - stream(torch.ones(1, 32), bits)[0, 0]}


def gptq(group, bits=4, **others):
    return {"quant_method": "gptq", "bits": bits, "group_size": group or -1, "sym": False, **others}


def float8(block, suffix="_scale_inv", powers=None):
    def quantise(shape):
        size = [own or whole for own, whole in zip(block, shape, strict=True)]
        codes = (torch.randint(127, shape) + 128 * torch.randint(2, shape)).byte().view(F8)
        scales = stored = (torch.rand(-(-shape[0] // size[0]), -(-shape[1] // size[1])) + 0.5) / 2000
        if powers:
            exponents = torch.randint(114, 118, scales.shape)
            scales, stored = 2.0 ** (exponents - 127), exponents.byte().view(powers)
        parts = {".weight": codes, f".weight{suffix}": stored if any(block) else stored.squeeze()}
        return parts | {".input_scale": torch.tensor(0.1)}, codes.float() * spread(scales, shape, size)

    return quantise


def float4(group):
    def quantise(shape):
        codes, by_group = torch.randint(16, shape), (shape[0], shape[1] // group)
        parts = {".weight_packed": (codes[:, 0::2] | codes[:, 1::2] << 4).byte()}
        if group == 32:
            parts[".weight_scale"] = torch.randint(118, 123, by_group).byte()
            scales = 2.0 ** (parts[".weight_scale"].int() - 127)
        else:
            parts[".weight_scale"] = torch.randint(127, by_group).byte().view(F8)
            parts[".weight_global_scale"] = 2.0 ** torch.randint(11, 13, (1,))
            scales = parts[".weight_scale"].float() / parts[".weight_global_scale"]
        return parts, E2M1[codes] * spread(scales, shape, (1, group))

    return quantise


def fp8(**others):
    return {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", **others}


def floats(layout, bits, strategy, **others):
    weights = {"num_bits": bits, "type": "float", "strategy": strategy, **others}
    scheme = {"targets": ["Linear"], "weights": weights, "input_activations": weights | {"dynamic": True}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"group_0": scheme}}
