"""Divides each batch among ranks whose shards differ in size."""

import math
from collections.abc import Sequence

import numpy as np


def divide_batches(example_counts: Sequence[int], batch_size: int) -> np.ndarray:
    """Returns the [steps, ranks] number of examples that each rank contributes to each batch.

    Every batch but the last has `batch_size` examples, in proportion to the ranks' counts.
    """
    rank_count, step_count = len(example_counts), math.ceil(sum(example_counts) / batch_size)
    fractions = np.concatenate([(np.arange(count) + 0.5) / count for count in example_counts])
    ranks = np.arange(rank_count).repeat(example_counts)[fractions.argsort(kind="stable")]
    cells = np.arange(len(ranks)) // batch_size * rank_count + ranks
    return np.bincount(cells, minlength=step_count * rank_count).reshape(step_count, rank_count)
