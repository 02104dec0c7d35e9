"""Per-item biases that are evaluated only for the items that a request reads."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np

_EXCLUDED = np.float32(-np.inf)


class Term(NamedTuple):
    """`weight * values`, where the last dimension of `values` is the items."""

    weight: float
    values: np.ndarray  # float32 or bool


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class LazyBias:
    """A read-only float32 array of shape [items] or [biases, items], stored as a sum of terms.

    It supports the indexing and arithmetic that requests apply to a dense bias, without a pass over
    all items. `np.asarray` returns the dense array.

    Attributes:
        shape: The shape of the dense array.
        columns: Terms whose arrays live as long as the model. An index caches a copy of each.
        terms: The [items] terms of one request. Their values are not negative.
        is_allowed: [items] bool. The bias is -inf where this is false.
    """

    shape: tuple[int, ...]
    columns: tuple[Term, ...] = ()
    terms: tuple[Term, ...] = ()
    is_allowed: np.ndarray | None = None

    __array_ufunc__ = None  # makes `array + bias` call `__radd__`

    @classmethod
    def from_column(cls, values: np.ndarray) -> Self:
        """Wrap a long-lived [items] or [biases, items] float32 array."""
        return cls(values.shape, (Term(1.0, values),))

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator["LazyBias"]:
        return (self[row] for row in range(len(self)))

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return self._evaluate(slice(None), self.shape)

    def __getitem__(self, key: Any) -> Any:
        """Index like an array. The result is lazy unless `key` selects individual items."""
        if key is None:
            return LazyBias((1, *self.shape), self.columns, self.terms, self.is_allowed)
        if type(key) is tuple:
            row, items = key
            return self._select_items(items) if type(row) is slice else self[row][items]
        if len(self.shape) == 1:
            return self._select_items(key)
        columns = tuple(x if x.values.ndim == 1 else Term(x[0], x[1][key]) for x in self.columns)
        return LazyBias(self.shape[1:], columns, self.terms, self.is_allowed)

    def __add__(self, other: "LazyBias | np.ndarray") -> "LazyBias":
        if isinstance(other, np.ndarray):
            return self + LazyBias(other.shape[-1:], (), (Term(1.0, other.reshape(-1)),))
        shape = max(self.shape, other.shape, key=len)
        total = LazyBias(shape, self.columns + other.columns, self.terms + other.terms)
        return total.apply_filter(self.is_allowed).apply_filter(other.is_allowed)

    def __radd__(self, other: np.ndarray) -> np.ndarray:
        return other + np.asarray(self)

    def __sub__(self, other: np.ndarray) -> "LazyBias":
        return self + LazyBias(other.shape[-1:], (), (Term(-1.0, other.reshape(-1)),))

    def __rmul__(self, factor: float) -> "LazyBias":
        columns, terms = (
            tuple(Term(factor * weight, values) for weight, values in x)
            for x in (self.columns, self.terms)
        )
        return LazyBias(self.shape, columns, terms, self.is_allowed)

    def take(self, items: np.ndarray, axis: int = -1) -> np.ndarray:
        """Return the values of `items`. `axis` must be the last dimension."""
        return self._evaluate(items, (*self.shape[:-1], *np.shape(items)))

    def apply_filter(self, is_allowed: np.ndarray | None) -> "LazyBias":
        """Return this bias with -inf where the [items] mask is false."""
        if is_allowed is None:
            return self
        mask = is_allowed if self.is_allowed is None else self.is_allowed & is_allowed
        return LazyBias(self.shape, self.columns, self.terms, mask)

    def list_favoured_masks(self) -> list[np.ndarray]:
        """Return one mask per boost, of the items whose relative score the boost raises."""
        return [x if weight > 0 else ~x for weight, x in self.terms if weight and x.dtype == bool]

    def _select_items(self, items: Any) -> Any:
        if type(items) is not slice:
            return self.take(items)
        columns, terms = (
            tuple(Term(weight, values[..., items]) for weight, values in x)
            for x in (self.columns, self.terms)
        )
        shape = *self.shape[:-1], len(range(self.shape[-1])[items])
        mask = None if self.is_allowed is None else self.is_allowed[items]
        return LazyBias(shape, columns, terms, mask)

    def _evaluate(self, items: Any, shape: tuple[int, ...]) -> np.ndarray:
        result = np.zeros(shape, np.float32)
        for weight, values in self.columns + self.terms:
            selected = values[..., items]
            result += selected if weight == 1 else selected * np.float32(weight)
        mask = self.is_allowed
        return result if mask is None else np.where(mask[items], result, _EXCLUDED)


type Bias = np.ndarray | LazyBias


def filter_bias(bias: Bias, is_allowed: np.ndarray | None) -> Bias:
    """Return `bias` with -inf where the [items] mask is false. None allows every item."""
    if isinstance(bias, LazyBias):
        return bias.apply_filter(is_allowed)
    return bias if is_allowed is None else np.where(is_allowed, bias, _EXCLUDED)


def exclude_items(bias: Bias, *selections: np.ndarray) -> Bias:
    """Return `bias` with -inf for each selection, which is a mask or an array of item indices."""
    is_allowed = np.ones(bias.shape[-1], bool)
    for selection in selections:
        is_allowed[selection] = False
    return filter_bias(bias, is_allowed)


def find_item_filter(biases: Bias) -> np.ndarray | None:
    """Return a mask of the items that [biases, items] `biases` allow, or None for no filter."""
    if isinstance(biases, LazyBias):
        return biases.is_allowed
    return biases[0] > _EXCLUDED if biases[0].min() == _EXCLUDED else None
