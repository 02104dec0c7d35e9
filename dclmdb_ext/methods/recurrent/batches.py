"""Cuts the packed training sequences into windows, and assembles each step's batch."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from dclmdb_ext.methods.families.sequential import TrainingSequences
from dclmdb_ext.methods.recurrent.settings import POPULARITY_WEIGHT, RecurrentSettings
from dclmdb_ext.methods.softmax.candidates import CandidateSampler
from dclmdb_ext.model.sequences import FIRST_EVENT, UNKNOWN_GAP, UNKNOWN_TYPE
from dclmdb_ext.training.batch_division import divide_batches
from dclmdb_ext.training.seeds import derive_generator_seed

WINDOW = 128  # consecutive events. The state starts from zero in each window.
DIMENSION_UNIT = 32  # the fused kernel's sizes are multiples of this
MASKED_LOGIT = -1e4
# The number of events before a window whose items are masked in its softmax.
_MAX_MASKED_PREFIX = 1024

# A request may omit timestamps and event types, so training masks them in contiguous spans of this
# mean length.
_MEAN_RUN_LENGTH = 8
_HIDDEN_GAP_SHARE, _HIDDEN_TYPE_SHARE = 0.35, 0.25


class SequenceBatch(NamedTuple):
    """The concatenated windows of one training step. Each row is an event with a successor."""

    items: np.ndarray  # [2 * rows + candidates] int64: the inputs, targets and candidates
    offsets: np.ndarray  # [rows + candidates] float32 logit offsets of the targets and candidates
    contexts: np.ndarray  # [rows, 2] int64 rows of the context table
    is_start: np.ndarray  # [rows] bool
    weights: np.ndarray  # [rows] float32
    masks: np.ndarray  # [masks, 3] int64 (begin, end, column): rows that omit a candidate
    noise: np.ndarray | None  # [rows, units] uint8, for dropout


class BatchSampler:
    """Samples batches deterministically from the seed and the epoch.

    Each rank gets its own windows of a batch, which may be none, and the same candidates.

    Attributes:
        window_counts: [steps, ranks], the number of windows that each rank contributes.
    """

    def __init__(self, settings: RecurrentSettings, data: TrainingSequences) -> None:
        self._settings, self._data = settings, data
        self._inputs = np.delete(
            np.arange(len(data.sequences.items), dtype=np.int32), data.sequences.indptr[1:] - 1
        )
        rank_windows = np.array(
            data.process_group.all_gather(math.ceil(len(self._inputs) / WINDOW))
        )
        total_windows = int(rank_windows.sum())
        self.window_count = max(min(math.ceil(settings.batch_size / WINDOW), total_windows), 1)
        self.step_count = math.ceil(total_windows / self.window_count)
        rank_windows[rank_windows.argmax()] += self.step_count * self.window_count - total_windows
        self.window_counts = divide_batches(rank_windows.tolist(), self.window_count)
        self._sampler = CandidateSampler(torch.tensor(data.popularity), settings.candidates)
        self._log_popularity = np.log1p(data.popularity)
        self._columns = np.full(len(data.popularity), -1)
        self._noise_width = settings.dim + int(settings.layer_sizes[:, 0].sum())

    def iterate_batches(self, epoch: int) -> Iterator[SequenceBatch]:
        """Yields `step_count` batches, which cover every input at least once."""
        seed = derive_generator_seed(self._settings.seed, epoch) % 2**63
        counts = self.window_counts[:, rank := self._data.process_group.rank]
        rng, generator = np.random.default_rng(seed + rank), torch.Generator().manual_seed(seed)
        starts = rng.permutation(counts.sum()) * WINDOW
        # Shifts the window boundaries in each epoch.
        starts += rng.integers(max(len(self._inputs), 1))
        for window_starts in np.split(starts, counts.cumsum())[:-1]:
            indices = (window_starts[:, None] + np.arange(WINDOW)).ravel() % len(self._inputs)
            yield self._build_batch(self._inputs[indices].astype(np.int64), rng, generator)

    def _build_batch(
        self, events: np.ndarray, rng: np.random.Generator, generator: torch.Generator
    ) -> SequenceBatch:
        sequences, row_count = self._data.sequences, len(events)
        inputs, targets = sequences.items[events], sequences.items[events + 1]
        gaps, types = sequences.gaps[events], sequences.types[events]
        is_first = gaps == FIRST_EVENT
        draws = rng.random(row_count + 1)[(rng.random(row_count) < 1 / _MEAN_RUN_LENGTH).cumsum()]
        gaps[(draws < _HIDDEN_GAP_SHARE) & ~is_first] = UNKNOWN_GAP
        types[draws < _HIDDEN_TYPE_SHARE] = UNKNOWN_TYPE
        is_start = is_first
        is_start[::WINDOW] = True

        candidates, offsets = (x.numpy() for x in self._sampler.sample(generator))
        offsets = offsets - (1 - POPULARITY_WEIGHT) * self._log_popularity[candidates]
        padding = np.zeros(-len(candidates) % DIMENSION_UNIT, np.int64)
        offsets = [
            POPULARITY_WEIGHT * self._log_popularity[targets],
            offsets,
            padding + MASKED_LOGIT,
        ]
        noise = None
        if self._settings.dropout:
            words = rng.bit_generator.random_raw(row_count * self._noise_width // 8)
            noise = words.view(np.uint8).reshape(row_count, self._noise_width)
        return SequenceBatch(
            np.concatenate([inputs, targets, candidates, padding]),
            np.concatenate(offsets, dtype=np.float32),
            np.stack([gaps, types], 1, dtype=np.int64),
            is_start,
            self._data.target_weights[events + 1],
            self._build_masks(events, is_start, candidates),
            noise,
        )

    def _build_masks(
        self, events: np.ndarray, is_start: np.ndarray, candidates: np.ndarray
    ) -> np.ndarray:
        """Masks each row's target, which has a separate softmax term, and its excluded items.

        A fixed-size state cannot encode a user's whole history. With this mask, no model capacity
        is spent on giving history items low scores.
        """
        sequences, rows = self._data.sequences, np.arange(len(events))
        begins, ends, masked = [rows], [rows + 1], [events + 1]
        if self._data.excludes_history:
            segment_ends = np.append(rows[is_start][1:], len(rows))[is_start.cumsum() - 1]
            first = events[::WINDOW]
            origins = sequences.indptr[sequences.indptr.searchsorted(first, "right") - 1]
            lengths = np.minimum(first - origins, _MAX_MASKED_PREFIX)
            window_rows = rows[::WINDOW].repeat(lengths)
            prefixes = np.arange(len(window_rows)) + (first - lengths.cumsum()).repeat(lengths)
            begins += [rows, window_rows]
            ends += [segment_ends, segment_ends[window_rows]]
            masked += [events, prefixes]
        self._columns[candidates] = np.arange(len(candidates))
        columns = self._columns[sequences.items[np.concatenate(masked)]]
        self._columns[candidates] = -1
        masks = np.stack([np.concatenate(begins), np.concatenate(ends), columns], 1)[columns >= 0]
        return masks[masks[:, 0].argsort()]
