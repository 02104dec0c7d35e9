"""A log whose rows are labelled with their parts, and the datasets derived from it."""

import dataclasses
import functools
import hashlib
import json

import numpy as np

from dclmdb_ext.data.catalogue import Catalogue
from dclmdb_ext.data.dataset import Dataset, HeldOut
from dclmdb_ext.data.event_log import EventLog
from dclmdb_ext.data.history import UserHistory, build_history
from dclmdb_ext.data.interactions import InteractionMatrix, count_occurrences, encode_pair_keys
from dclmdb_ext.data.preprocessing import PreprocessingConfig
from dclmdb_ext.data.splitting import Part
from dclmdb_ext.runtime.files import UNRESTRICTED, FilePermissions
from dclmdb_ext.runtime.process_group import SINGLE_PROCESS, ProcessGroup

_MAX_LATER_ROWS = 1 << 20  # the row limit for a held-out part's next-click event log


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Split:
    """Preprocessed rows, each labelled with its `Part`."""

    event_log: EventLog
    labels: np.ndarray  # each row's Part
    preprocessing: PreprocessingConfig
    user_ids: np.ndarray  # int64, or objects that are all str
    item_ids: np.ndarray
    kind: str  # "random", "time", "last", "leave-one-out", "intervened" or "ready-made"
    titles: np.ndarray | None = None  # each item's title, from the log
    catalogue: Catalogue | None = None
    user_attributes: Catalogue | None = None
    # The path or name of each data source; None for an in-memory table or a pipe.
    sources: dict[str, str | None] = dataclasses.field(default_factory=dict)
    permissions: FilePermissions = UNRESTRICTED
    notes: tuple[str, ...] = ()
    validation_is_given: bool = False
    keeps_all_ids: bool = False  # datasets keep all ids, even in a temporal split
    process_group: ProcessGroup = SINGLE_PROCESS  # each rank has the rows of its own users

    @functools.cached_property
    def sizes(self) -> np.ndarray:
        """The number of positive rows in each part, over all ranks."""
        positive = self.event_log.mark_positives(self.preprocessing)
        counts = [np.count_nonzero(positive & (self.labels == part.value)) for part in Part]
        return self.process_group.compute_sum(np.array(counts))

    @functools.cached_property
    def total_user_count(self) -> int:
        """The number of users of all ranks."""
        return self.process_group.compute_sum(len(self.user_ids))

    @property
    def is_temporal(self) -> bool:
        return self.kind in ("time", "last", "leave-one-out") and not self.keeps_all_ids

    @property
    def is_intervened(self) -> bool:
        """Whether held-out parts are sampled by inverse popularity (not by random exposure)."""
        is_sampled = self.sizes[Part.INTERVENED] and self.event_log.propensities is None
        return self.kind == "intervened" or bool(is_sampled)

    @property
    def test_is_given(self) -> bool:
        return self.kind == "ready-made"

    def describe(self) -> str:
        """Returns a one-line summary of the sizes of the parts."""
        normal, intervened, validation, test, unused = self.sizes
        return (
            f"{self.total_user_count:,} users, {len(self.item_ids):,} items; {self.kind} split of "
            f"{normal + intervened:,} training, {validation:,} validation and {test:,} test "
            f"interactions{f', with {unused:,} unused' if unused else ''}"
        )

    def build_dataset(self, up_to: Part, validated: bool = False) -> Dataset:
        """Builds a dataset. In a temporal split, it omits ids that first occur later.

        Args:
            up_to: The last part to include.
            validated: Whether to attach the validation part as held-out data.
        """
        rows = self.event_log.select(self.labels <= int(up_to))
        users, items = self._find_known_ids(up_to)
        if not (users.all() and items.all()):
            indptr = np.append(rows.indptr[:-1][users], len(rows.items))
            rows = rows._replace(indptr=indptr, items=_sort_known_first(items)[rows.items])
        history, intervened = build_history(rows, self.preprocessing), None
        if self.sizes[Part.INTERVENED]:
            is_sampled = self.labels[self.labels <= int(up_to)] == Part.INTERVENED
            sampled = build_history(rows.select(is_sampled), self.preprocessing).positives
            intervened = sampled.select(history.positives.contains(sampled)).to_csr(items.sum())
        catalogue = Catalogue(self.item_ids[items], {})
        catalogue = catalogue.merge(self.catalogue) if self.catalogue else catalogue
        catalogue = catalogue.fill_missing_titles(self.item_ids, self.titles)
        dataset = Dataset(
            event_log=rows,
            preprocessing=self.preprocessing,
            history=history,
            user_ids=self.user_ids[users],
            item_ids=self.item_ids[items],
            catalogue=catalogue if catalogue.has_content else None,
            has_item_attributes=self.catalogue is not None,
            user_attributes=self.user_attributes
            and self.user_attributes.align_to(self.user_ids[np.argsort(~users, kind="stable")]),
            is_temporal=self.is_temporal,
            split_kind=self.kind,
            intervened=intervened,
            process_group=self.process_group,
        )
        if not validated:
            return dataset
        times = self.event_log.times
        return dataclasses.replace(
            dataset,
            validation_times=None if times is None else times[self.labels == Part.VALIDATION.value],
            validation=self.build_held_out(Part.VALIDATION, up_to, history),
            validation_is_later=self.is_temporal or self._is_validation_later(),
            is_intervened=self.is_intervened,
        )

    def _is_validation_later(self) -> bool:
        if self.event_log.times is None or not (self.test_is_given and self.sizes[Part.VALIDATION]):
            return False
        validation, training = (
            self.event_log.times[self.labels == part] for part in (Part.VALIDATION, Part.NORMAL)
        )
        group = self.process_group
        later_count = np.count_nonzero(training > group.gather_extremes(validation).min())
        return bool(group.compute_sum(later_count) <= group.compute_sum(len(training)) // 100)

    def build_held_out(
        self, part: Part, last_training_part: Part, history: UserHistory
    ) -> HeldOut | None:
        """Builds the ground truth of a part.

        Args:
            part: The part to evaluate on.
            last_training_part: The last part that the model was trained on.
            history: The history of the dataset.

        Returns:
            The part's positives and the items to exclude, or None if it has no positives.
        """
        if not self.sizes[part]:
            return None
        ground_truth, masked = self.get_positives(part), history.excluded_items
        if self.is_temporal:
            users, items = map(_sort_known_first, self._find_known_ids(last_training_part))
            ground_truth = InteractionMatrix.from_pairs(
                users[ground_truth.get_row_indices()], items[ground_truth.items], len(users)
            )
        elif masked.items is not history.positives.items:
            # Low ratings are not split, so excluding all of them would inflate the metrics.
            masked = masked.select(history.positives.contains(masked))
        masked = masked.pad_users(ground_truth.user_count)
        if self.kind not in ("random", "intervened"):
            ground_truth = ground_truth.select(~masked.contains(ground_truth))
        if not self.process_group.is_true_on_any(len(ground_truth.items)):
            return None
        contexts = self._find_contexts(part, last_training_part, ground_truth)
        later_rows = self._select_later_rows(part, last_training_part)
        return HeldOut(ground_truth.drop_values(), masked, len(self.item_ids), contexts, later_rows)

    def _select_later_rows(self, part: Part, last_training_part: Part) -> EventLog | None:
        """Returns a later part's positive rows, re-indexed to match the training dataset."""
        if not (self.is_temporal or self._is_validation_later()):
            return None
        log, mask = self.event_log, self._mark_part(part)
        if (stride := int(self.sizes[part]) // _MAX_LATER_ROWS + 1) > 1:
            mask &= (np.arange(log.user_count) % stride == 0).repeat(np.diff(log.indptr))
        rows = log.select(mask & log.mark_positives(self.preprocessing))
        users, items = self._find_known_ids(last_training_part)
        rows = rows.take_users(np.argsort(~users, kind="stable"))
        return rows._replace(items=_sort_known_first(items)[rows.items])

    def _find_contexts(
        self, part: Part, last_training_part: Part, ground_truth: InteractionMatrix
    ) -> np.ndarray | None:
        """Returns the context of the first row of each (user, item) pair in `ground_truth`."""
        if self.event_log.contexts is None:
            return None
        rows = self.event_log.select(self._mark_part(part))
        users, items = map(_sort_known_first, self._find_known_ids(last_training_part))
        keys, first_rows = np.unique(
            encode_pair_keys(users[rows.get_row_indices()], items[rows.items]), return_index=True
        )
        assert rows.contexts is not None
        return rows.contexts[first_rows[keys.searchsorted(ground_truth.get_pair_keys())]]

    def get_positives(self, part: Part) -> InteractionMatrix:
        """Returns the positives of one part."""
        return build_history(
            self.event_log.select(self._mark_part(part)), self.preprocessing
        ).positives

    def _mark_part(self, part: Part) -> np.ndarray:
        """Returns a mask of the rows in `part`. Held-out parts omit randomly shown rows."""
        mask, propensities = self.labels == part.value, self.event_log.propensities
        is_held_out = part > Part.INTERVENED and propensities is not None
        return mask & (propensities == 0) if is_held_out else mask

    def _find_known_ids(self, up_to: Part) -> tuple[np.ndarray, np.ndarray]:
        """Returns masks of the users and the items that occur in the parts up to `up_to`."""
        group = self.process_group
        if not self.is_temporal or group.is_true_on_all((keep := self.labels <= int(up_to)).all()):
            return np.ones(len(self.user_ids), bool), np.ones(len(self.item_ids), bool)
        rows = self.event_log.drop_values().select(keep)
        item_counts = group.compute_sum(count_occurrences(rows.items, len(self.item_ids)))
        return np.diff(rows.indptr) > 0, item_counts > 0

    @functools.cached_property
    def fingerprint(self) -> str:
        """A platform-independent digest of the rows, their labels and the preprocessing rules."""
        digest = hashlib.sha256()
        log = self.event_log
        for array in (log.indptr, log.items, log.events, log.amounts, log.times, self.labels):
            digest.update(
                b"-" if array is None else np.ascontiguousarray(array).view(np.uint8).data
            )
        preprocessing = (
            self.preprocessing.events,
            self.preprocessing.repeats,
            self.preprocessing.settings["count_power"],
        )
        for values in (self.user_ids.tolist(), self.item_ids.tolist(), preprocessing):
            digest.update(json.dumps(values).encode())
        if self.process_group.size > 1:
            digest = hashlib.sha256(b"".join(self.process_group.all_gather(digest.digest())))
        return digest.hexdigest()[:16]


def _sort_known_first(is_known: np.ndarray) -> np.ndarray:
    """Returns new indices that stably sort the known entries before the others."""
    return (
        np.where(is_known, is_known.cumsum(), is_known.sum() + (~is_known).cumsum()).astype(
            np.int32
        )
        - 1
    )
