"""The base classes of the parts that a model is assembled from."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np

from dclmdb_ext.model.queries import QueryBatch

if TYPE_CHECKING:
    from dclmdb_ext.data.dataset import Dataset
    from dclmdb_ext.model.delta import InteractionDelta

# A list of up to this length is ranked in one pass, from a candidate set that is independent of the
# list length.
FIRST_BLOCK_SIZE = 100
# Subclasses that were defined outside this package, by class name. A model file can name these.
CUSTOM_COMPONENTS: dict[str, type["Component"]] = {}


class Component:
    """An immutable object whose attributes are arrays, plain values and other components.

    A custom component defines the class method `fit(dataset)`. Updates and `forget` call it again
    on the changed dataset, unless you override `apply_update` and `remove_users`.
    """

    def __init_subclass__(cls) -> None:
        if not cls.__module__.startswith("dclmdb_ext."):
            CUSTOM_COMPONENTS[cls.__name__] = cls

    def apply_update(self, delta: "InteractionDelta") -> Self:
        """Return this component for `delta.dataset`, in which some users' rows have changed."""
        return self._rebuild_component(delta.dataset, delta.apply)

    def remove_users(self, removal: "UserRemoval") -> Self:
        """Return this component with only the rows of `removal.kept_users`."""
        return self._rebuild_component(removal.dataset, removal.apply)

    def validate(self, user_count: int, item_count: int) -> None:
        """Raise ValueError if any of this component's arrays is invalid for this model size."""

    def _rebuild_component(
        self, dataset: "Dataset | None", transform: Callable[[Any], Any]
    ) -> Self:
        if fit := getattr(type(self), "fit", None):
            return fit(dataset)
        fields = get_fields(self).items()
        return replace_fields(self, **{name: _map_components(transform, x) for name, x in fields})


def _map_components(transform: Callable[[Any], Any], value: Any) -> Any:
    # A recursive closure would form a reference cycle, which keeps the old model in memory.
    if type(value) is tuple:
        return tuple(_map_components(transform, x) for x in value)
    return transform(value) if isinstance(value, Component) else value


def get_fields(instance: object) -> dict[str, Any]:
    """Return the attributes of `instance` by name, without its cached properties."""
    return {
        name: value
        for name, value in vars(instance).items()
        if not isinstance(getattr(type(instance), name, None), functools.cached_property)
    }


def create_instance[T](cls: type[T], fields: dict[str, Any]) -> T:
    """Build an instance without calling `__init__`, whose signature a subclass may have changed."""
    instance = object.__new__(cls)
    vars(instance).update(fields)
    return instance


def replace_fields[T](instance: T, **changes: Any) -> T:
    """Like `dataclasses.replace`, for any component."""
    return create_instance(type(instance), get_fields(instance) | changes)


def iterate_components(root: Component) -> Iterator[Component]:
    """Yield `root` and each component below it once, children before their parents."""
    visited: set[int] = set()

    def visit_value(value: Any) -> Iterator[Component]:
        if type(value) is tuple:
            for child in value:
                yield from visit_value(child)
        elif isinstance(value, Component) and id(value) not in visited:
            visited.add(id(value))
            yield from visit_value(tuple(get_fields(value).values()))
            yield value

    return visit_value(root)


@dataclasses.dataclass(frozen=True, eq=False)
class UserRemoval:
    """Describes the removal of users whose interactions a preceding update has already deleted."""

    kept_users: np.ndarray  # the remaining users' previous indices, ascending
    dataset: "Dataset | None"  # the remaining users' data; None for a model of format 1
    _results: dict[int, Any] = dataclasses.field(default_factory=dict)

    def apply[T: Component](self, component: T) -> T:
        """Return `component.remove_users(self)`, memoised so that shared components stay shared."""
        if id(component) not in self._results:
            self._results[id(component)] = component.remove_users(self)
        return self._results[id(component)]


class Retriever(Component):
    """Proposes candidates for the ranker."""

    candidate_count: ClassVar[int] = 50  # the number of candidates per query
    # If true, the retriever receives whole batches instead of chunks.
    prefers_large_batches: ClassVar[bool] = False

    def get_candidate_count(self, list_length: int) -> int:
        """Return the number of candidates to add, constant for lengths up to `FIRST_BLOCK_SIZE`."""
        return self.candidate_count

    def count_proposals(self, list_length: int, earlier_count: int) -> int:
        """Return the `k` to retrieve, given that `earlier_count` proposals may be duplicates."""
        return self.get_candidate_count(list_length) + earlier_count

    def retrieve_candidates(self, queries: QueryBatch, k: int) -> np.ndarray:
        """Return candidate item indices, best first, padded with -1.

        The shape is [queries, n], or [1, n] if all queries share them. The caller skips excluded,
        filtered and duplicate items. Return either k eligible items or a longer unfiltered list.
        """
        raise NotImplementedError(f"{type(self).__name__} defines no retrieve_candidates")


class Feature(NamedTuple):
    """One input of the ranker: its `name`, its `group` and its `initial_weight`."""

    name: str
    group: str  # the name under which an explanation sums this feature
    initial_weight: float = 0.0  # the prior weight that the ranker is regularised towards


class FeatureSet(Component):
    """Computes named features of (query, candidate) pairs."""

    @property
    def features(self) -> tuple[Feature, ...]:
        """One `Feature` per column of `compute_features`. It may be a class attribute."""
        raise NotImplementedError(f"{type(self).__name__} declares no features")

    def compute_features(self, queries: QueryBatch, candidates: np.ndarray) -> np.ndarray:
        """Return [queries, n, features] values for [queries, n] int32 `candidates`.

        Either of the first two dimensions may be 1. Values for the padding item -1 are ignored.
        """
        raise NotImplementedError(f"{type(self).__name__} defines no compute_features")

    @property
    def context_names(self) -> tuple[str, ...]:
        """The names of the context columns and user attributes that this feature set reads."""
        return ()

    def compute_cold_user_terms(self, context: Mapping[str, str]) -> dict[str, np.ndarray]:
        """Return named [items] terms to add to the scores for a user with no history."""
        return {}
