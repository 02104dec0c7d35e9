"""Event ages and exponentially decayed counts, all robust to outlier timestamps."""

import numpy as np

_MAX_SAMPLE_SIZE = 1_000_000
_CHUNK_SIZE = 1 << 22
_BULK_WINDOWS_PER_HORIZON = 50


def sample_times(times: np.ndarray) -> np.ndarray:
    """Return an evenly strided sample of at most a million values."""
    return times[:: len(times) // _MAX_SAMPLE_SIZE + 1]


def find_reference_time(times: np.ndarray) -> np.ndarray:
    """Return the time that ages are measured from, with shape [1]: the 99.95th percentile."""
    sample = sample_times(times)
    index = -1 - len(sample) // 2000
    return np.partition(sample, index)[[index]]


def subtract_times(later: np.ndarray, earlier: np.ndarray) -> np.ndarray:
    """Return `later - earlier`, in days for dates and otherwise in the times' own unit."""
    difference = later - earlier
    return difference / np.timedelta64(1, "D") if difference.dtype.kind == "m" else difference


def compute_ages(times: np.ndarray, reference_time: np.ndarray | None = None) -> np.ndarray:
    """Return float32 ages at `reference_time`. A later time has age 0."""
    reference_time = find_reference_time(times) if reference_time is None else reference_time
    return np.maximum(subtract_times(reference_time, times), 0).astype(np.float32)


def find_max_plausible_age(ages: np.ndarray) -> float:
    """Return the age above which a timestamp is treated as a placeholder, such as 1970."""
    ages = sample_times(ages)
    return 10 * float(np.quantile(ages[ages > 0], 0.75)) if ages.any() else np.inf


def choose_half_lives(ages: np.ndarray, count: int) -> np.ndarray:
    """Return `count` geometrically spaced half-lives, from recent ages to the log's span."""
    ages = sample_times(ages)
    if not len(ages := ages[ages > 0]):
        return np.ones(count)
    ages = ages[ages <= find_max_plausible_age(ages)]
    longest = float(min(ages.max(), 1.5 * np.quantile(ages, 0.98)))
    shortest = np.clip(np.quantile(ages, 0.001), longest / 5000, longest / 50)
    return np.geomspace(shortest, longest, count)


def is_dominated_by_bulk_import(training_times: np.ndarray, later_times: np.ndarray) -> bool:
    """Return whether the training timestamps are unsuitable for learning recency.

    A bulk import is a window, far shorter than the held-out period, that contains most training
    rows. Time features fitted on it have a different distribution once the log has grown, unless it
    is followed by at least as many training rows as `later_times` has.
    """
    if not (len(training_times) and len(later_times)):
        return False
    sample = np.sort(sample_times(training_times))
    offsets = subtract_times(sample, sample[:1])
    horizon = np.quantile(subtract_times(sample_times(later_times), sample[-1:]), 0.9)
    window_ends = offsets.searchsorted(
        offsets + max(horizon, 0) / _BULK_WINDOWS_PER_HORIZON, "right"
    )
    window_sizes = window_ends - np.arange(len(sample))
    densest = window_sizes.argmax()
    following_count = (1 - window_ends[densest] / len(sample)) * len(training_times)
    return bool(2 * window_sizes[densest] > len(sample) and following_count < len(later_times))


def compute_decayed_counts(
    items: np.ndarray, ages: np.ndarray, half_life: float, item_count: int
) -> np.ndarray:
    """Return the [item_count] float32 sums of 2 ** (-age / half_life) over each item's rows."""
    counts, chunk_size = np.zeros(item_count), max(_CHUNK_SIZE, item_count)
    for start in range(0, len(items), chunk_size):
        chunk = slice(start, start + chunk_size)
        exponents = np.minimum(ages[chunk] / np.float32(half_life), 100)
        counts += np.bincount(items[chunk], np.exp2(-exponents), item_count)
    return counts.astype(np.float32)
