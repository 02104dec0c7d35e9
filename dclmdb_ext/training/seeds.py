"""Per-epoch seeds. They depend only on the seed and the epoch, so a run can resume at any epoch."""

from dclmdb_ext.ops.random_bits import generate_random_bits

# Stream 0 is reserved for the negative sampler.
_SHUFFLE_STREAM, _GENERATOR_STREAM = 1, 2


def derive_shuffle_seed(seed: int, epoch: int) -> int:
    """Returns the seed of the permutation of the epoch's examples."""
    return generate_random_bits(generate_random_bits(seed, _SHUFFLE_STREAM), epoch)


def derive_generator_seed(seed: int, epoch: int) -> int:
    """Returns the seed of the epoch's `torch.Generator`."""
    return generate_random_bits(generate_random_bits(seed, _GENERATOR_STREAM), epoch)
