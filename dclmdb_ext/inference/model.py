"""The trained model, with all the state that inference needs, independent of the method."""

import dataclasses
import json
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from dclmdb_ext.data.catalogue import TITLE, Catalogue
from dclmdb_ext.data.dataset import Dataset
from dclmdb_ext.data.event_log import EventLog
from dclmdb_ext.data.history import UserHistory
from dclmdb_ext.data.ids import convert_to_text, count_distinct_ids
from dclmdb_ext.data.preprocessing import PreprocessingConfig
from dclmdb_ext.inference.options import RULE_NAMES, parse_options
from dclmdb_ext.inference.search_indexes import align_search_indexes
from dclmdb_ext.inference.sharding import Sharding
from dclmdb_ext.model.base_scorer import BaseScorer, Dial
from dclmdb_ext.model.components import get_fields, iterate_components
from dclmdb_ext.model.search_index import SearchIndex
from dclmdb_ext.model.validation import check_csr, check_floats, check_indices
from dclmdb_ext.retrieval.content import ColdStartItemModel


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class TrainingProvenance:
    """The sources and settings that reproduce a model's split for reevaluation."""

    sources: dict[str, str | None]  # the path of "data" and of each separately supplied split part
    settings: dict[str, Any]  # the data settings
    fingerprint: str
    has_test: bool
    tested_part: int  # the last `Part` that the tested scorer was trained on
    # The scorer that was tested, or None if it is `Model.scorer`.
    tested_scorer: BaseScorer | None = None
    tested_shape: tuple[int, int] | None = None  # the tested scorer's user and item counts
    # Stored, because the validated scorer is not saved.
    validation_metrics: dict[str, Any] | None = None
    trains_on_validation: bool = False  # whether the method trained on some validation users
    split_format: int = 3  # the model format version under which the split was generated


@dataclasses.dataclass(frozen=True, kw_only=True)
class UpdateState:
    """Counters, batch digests and deletions since the model's last fit."""

    fitted_row_count: int  # positive rows in the fit's training data
    added_row_count: int = 0  # positive rows that updates have added
    update_count: int = 0
    pending_change_count: int = 0  # rows and edited items since content features were last fitted
    batch_digests: tuple[str, ...] = ()  # digests of the applied batches that have no times
    salt: str = ""
    deleted_user_hashes: np.ndarray = dataclasses.field(
        default_factory=lambda: np.zeros(0, np.int64)
    )


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Model:
    """A trained model. It is immutable, with read-only arrays, so threads can share it."""

    scorer: BaseScorer
    dial: Dial
    history: UserHistory
    user_ids: np.ndarray  # updates only append ids
    item_ids: np.ndarray
    settings: dict[str, Any]  # the method's settings, with every default resolved
    provenance: TrainingProvenance
    event_log: EventLog | None = None  # the source of `history`; format 1 did not store it
    preprocessing: PreprocessingConfig | None = None
    # The method's extra trained parameters.
    parameters: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    catalogue: Catalogue | None = None  # rows for `item_ids`, followed by the cold-start items
    # Rows for `user_ids`, followed by users without interactions.
    user_attributes: Catalogue | None = None
    cold_start: ColdStartItemModel | None = None
    update_state: UpdateState | None = None  # None until the first update
    # The sequence number of the last event included in the model, keyed by event store id.
    event_offsets: dict[str, int] = dataclasses.field(default_factory=dict)
    # None means unset, in which case saving inherits the values of the replaced model file.
    rules: str | None = None  # the standing `RuleOptions`, as JSON
    # The items missing from a catalogue that was declared complete.
    retired_item_ids: np.ndarray | None = None
    sharding: Sharding | None = None  # None unless the model was trained under torchrun
    # The approximate indexes. They are realigned to the vectors of `scorer` and `cold_start`.
    search_indexes: tuple[SearchIndex, ...] = ()

    def __post_init__(self) -> None:
        if self.search_indexes:
            indexes = align_search_indexes(self.search_indexes, self.scorer, self.cold_start)
            object.__setattr__(self, "search_indexes", indexes)
        for array in _iterate_arrays(self):
            array.flags.writeable = False

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.user_ids), len(self.item_ids)

    @property
    def catalogue_ids(self) -> np.ndarray:
        """The ids of all recommendable items, including cold-start items."""
        return self.catalogue.ids if self.catalogue else self.item_ids

    @property
    def titles(self) -> np.ndarray | None:
        column = self.catalogue.columns.get(TITLE) if self.catalogue else None
        return None if column is None else column.get_cells()

    def to_dataset(self) -> Dataset | None:
        """Return the model's training dataset, or None for a model of format 1."""
        if self.event_log is None or self.preprocessing is None:
            return None
        return Dataset(
            event_log=self.event_log,
            preprocessing=self.preprocessing,
            history=self.history,
            user_ids=self.user_ids,
            item_ids=self.item_ids,
            catalogue=self.catalogue,
            user_attributes=self.user_attributes,
        )

    def validate(self) -> None:
        """Raise ValueError for an invalid shape, dtype or index, which kernels do not check."""
        for name, ids in {"user_ids": self.user_ids, "item_ids": self.catalogue_ids}.items():
            if ids.ndim != 1 or count_distinct_ids(ids) != len(ids):
                raise ValueError(
                    f"{name} must be a 1-D array of distinct values, got shape {ids.shape} with "
                    f"{len(set(ids.ravel().tolist())):,} distinct values"
                )
        if not (math.isfinite(self.dial.gamma) and 0 < self.dial.offset < math.inf):
            raise ValueError(f"dial must be finite, with a positive offset, got {self.dial}")
        validate_scorer(self.scorer, *self.shape)
        if (scorer := self.provenance.tested_scorer) and self.provenance.tested_shape:
            validate_scorer(scorer, *self.provenance.tested_shape)
        for name, matrix in self.history._asdict().items():
            check_csr(f"history.{name}", matrix, *self.shape)
        if self.event_log and self.preprocessing:
            check_csr("event_log", self.event_log, *self.shape)
            if (events := self.event_log.events) is not None:
                check_indices("event_log.events", events, len(self.preprocessing.events), np.int16)
            if (contexts := self.event_log.contexts) is not None:
                check_indices("event_log.contexts", contexts, len(self.preprocessing.contexts))
        for index in self.search_indexes:
            index.validate()
        parse_options(json.loads(self.rules or "{}"), RULE_NAMES)
        if attributes := self.user_attributes:
            _validate_table("user_attributes", attributes, self.user_ids)
        if self.catalogue:
            _validate_table("catalogue", self.catalogue, self.item_ids)
            if self.cold_start:
                self.cold_start.validate_against(self.scorer, len(self.catalogue.ids))


def _validate_table(name: str, table: Catalogue, first_ids: np.ndarray) -> None:
    size, pair = len(table.ids), (table.ids[: len(first_ids)], first_ids)
    if not np.array_equal(
        *(pair if pair[0].dtype == pair[1].dtype else map(convert_to_text, pair))
    ):
        raise ValueError(
            f"{name}.ids must start with the model's {len(first_ids):,} ids in order, got "
            f"{size:,} ids with a different prefix"
        )
    for column, (values, codes) in table.columns.items():
        check_indices(f"{name} column {column!r}", codes, len(values))
        if codes.shape != (size,):
            raise ValueError(f"{name} column {column!r} must have {size:,} rows, got {codes.shape}")
    if table.vectors is not None:
        check_floats(f"{name}.vectors", table.vectors, size, table.vectors.shape[-1])


def validate_scorer(scorer: BaseScorer, user_count: int, item_count: int) -> None:
    """Raise ValueError if a component of `scorer` is invalid for `user_count` and `item_count`."""
    for component in iterate_components(scorer):
        component.validate(user_count, item_count)


def _iterate_arrays(value: Any) -> Iterator[np.ndarray]:
    if isinstance(value, np.ndarray):
        yield value
    elif isinstance(value, tuple | dict):
        for child in value.values() if isinstance(value, dict) else value:
            yield from _iterate_arrays(child)
    elif dataclasses.is_dataclass(value):
        yield from _iterate_arrays(get_fields(value))
