"""Generates an epoch's shuffled (user, positive, negatives) examples on the training device."""

import math
from collections.abc import Iterator

import torch

from dclmdb_ext.config.declare import SettingGroup, setting
from dclmdb_ext.config.fitting import PairwiseSettings
from dclmdb_ext.data.interactions import MAX_INDEX_COUNT
from dclmdb_ext.nn import PNSMSampler
from dclmdb_ext.ops import pnsm_sample
from dclmdb_ext.ops.csr import Csr
from dclmdb_ext.ops.shuffle import shuffle
from dclmdb_ext.runtime.errors import InputError
from dclmdb_ext.training.objective import Batch, Objective
from dclmdb_ext.training.recipes import Recipe
from dclmdb_ext.training.seeds import derive_shuffle_seed

# Item indices per chunk: small enough for the CPU's cache, and large enough to saturate a GPU.
_CPU_CHUNK_SIZE, _GPU_CHUNK_SIZE = 2**19, 2**23


class PNSMSettings(SettingGroup):
    pnsm_margin: float = setting(
        40.0, "PNSM's popularity margin in the first epoch", least=0, most=2**31 - 1
    )
    pnsm_decay: float = setting(0.9, "the margin's decay factor per epoch", least=0, most=1)
    pnsm_pool: int = setting(40, "the minimum size of a PNSM pool", least=1, most=2**31 - 1)


class ExampleSampler:
    """Samples negatives by PNSM if the method has `PNSMSettings`, and otherwise uniformly.

    Args:
        objective: The method, whose settings must be `PairwiseSettings`.
        recipe: The recipe, which defines PNSM's pools.

    Raises:
        InputError: If no user has a possible negative.
    """

    def __init__(self, objective: Objective, recipe: Recipe) -> None:
        assert isinstance(objective.settings, PairwiseSettings)
        self._settings: PairwiseSettings = objective.settings
        self._device, self._recipe = objective.device, recipe
        self._pnsm = self._settings if isinstance(self._settings, PNSMSettings) else None
        train, group = objective.split.train, objective.process_group
        pairs = Csr.from_scipy(train, self._device)
        self._users, self._items = pairs.get_row_indices().int(), pairs.indices
        popularity = recipe.get_sampler_popularity(objective)
        self._sampler = PNSMSampler(train, math.inf, popularity=popularity).to(self._device)

        # A user who has interacted with every item has no negatives, and is skipped.
        has_negatives = pairs.indptr.diff() < train.shape[1]
        skipped = int((~has_negatives).sum())
        self._usable_pairs = has_negatives[self._users].nonzero()[:, 0] if skipped else None
        self.count = train.nnz - skipped * train.shape[1]
        self.skipped_user_count = sum(group.all_gather(skipped))
        if not sum(group.all_gather(self.count)):
            raise InputError(
                f"cannot sample negatives: every user has every item ({train.shape[1]:,} items)"
            )
        self.steps = math.ceil(self.count / self._settings.batch_size)
        self._counter_offset = (
            group.rank * MAX_INDEX_COUNT
        )  # a distinct random stream for each rank

    def start_epoch(self, epoch: int) -> None:
        """Sets the PNSM margin and the random streams for `epoch`, which counts from 0."""
        if pnsm := self._pnsm:
            self._recipe.set_pools(self._sampler, pnsm.pnsm_margin * pnsm.pnsm_decay**epoch)
        self._stream = torch.full((), epoch, dtype=torch.int64, device=self._device)
        self._shuffle_seed = derive_shuffle_seed(self._settings.seed, epoch)

    def iterate_chunks(self, steps: range) -> Iterator[tuple[int, Batch]]:
        """Generates the examples of consecutive steps, several batches at a time.

        Args:
            steps: Step indices within the current epoch.

        Yields:
            The index of a chunk's first step, and the chunk's concatenated batches.
        """
        settings, device, batch_size = self._settings, self._device, self._settings.batch_size
        chunk_size = _CPU_CHUNK_SIZE if device.type == "cpu" else _GPU_CHUNK_SIZE
        steps_per_chunk = math.ceil(chunk_size / (batch_size * (1 + settings.negatives)))
        for step in steps[::steps_per_chunk]:
            start = step * batch_size
            stop = min(min(step + steps_per_chunk, steps.stop) * batch_size, self.count)
            pairs = shuffle(self.count, self._shuffle_seed, start, stop - start, device)
            if self._usable_pairs is not None:
                pairs = self._usable_pairs[pairs]
            users, positives = (x.index_select(0, pairs).long() for x in (self._users, self._items))
            negatives, pools = pnsm_sample.sample_negatives(
                users,
                positives,
                *self._sampler.tables(),
                self._stream,
                settings.negatives,
                self._pnsm.pnsm_pool if self._pnsm else 1,
                settings.seed,
                self._counter_offset + start,
            )
            yield step, Batch(pairs, users, positives, negatives, pools)
