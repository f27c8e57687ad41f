"""Formats whose codes are E2M1 floats. Doubled, those are whole numbers."""

from kvpass.kernels.packed import Format

_DOUBLED = (0, 1, 2, 3, 4, 6, 8, 12)
_LEVELS = tuple(12 + sign * value for sign in (1, -1) for value in _DOUBLED)
MXFP4 = Format(4, 32, zero=12, levels=_LEVELS, powers=True)
NVFP4 = Format(4, 16, zero=12, levels=_LEVELS, step_bits=8, wide=True, float_steps=True)
