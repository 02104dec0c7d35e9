"""The counter-based generator of csrc/common/random.h, on int64 tensors or Python integers."""

from typing import Any


def _wrap_to_int64(x: Any) -> Any:
    """Wraps a Python integer to int64. Tensor arithmetic already wraps."""
    return (x + 2**63) % 2**64 - 2**63 if isinstance(x, int) else x


def _apply_xorshift(x: Any, shift: int) -> Any:
    return x ^ ((x >> shift) & (2 ** (64 - shift) - 1))


def generate_random_bits(key: Any, counter: Any) -> Any:
    """Returns output number `counter` of the SplitMix64 sequence seeded with `key`."""
    x = _wrap_to_int64(
        _wrap_to_int64(key) + _wrap_to_int64((counter + 1) * _wrap_to_int64(0x9E3779B97F4A7C15))
    )
    x = _wrap_to_int64(_apply_xorshift(x, 30) * _wrap_to_int64(0xBF58476D1CE4E5B9))
    x = _wrap_to_int64(_apply_xorshift(x, 27) * _wrap_to_int64(0x94D049BB133111EB))
    return _apply_xorshift(x, 31)


def scale_random_bits(bits: Any, bound: Any) -> Any:
    """Returns uniform integers in [0, bound), from the low 32 bits of `bits`."""
    return ((bits & 0xFFFFFFFF) * bound) >> 32
