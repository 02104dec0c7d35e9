"""Item masks for a large catalogue, from SIMD comparisons of narrow codes or from posting lists."""

import functools

import numpy as np

from dclmdb_ext.data.interactions import build_indptr, gather_rows

_MAX_COMPARED_CODES, _MAX_CACHED_MASKS = 3, 8


class CodeMasks:
    """Computes `is_match[codes]` several times faster than NumPy fancy indexing."""

    def __init__(self, codes: np.ndarray, code_count: int) -> None:
        self._codes, self._code_count = codes.astype(np.min_scalar_type(code_count)), code_count
        self._get_mask = functools.lru_cache(_MAX_CACHED_MASKS)(self._scatter_matches)

    def build_mask(self, is_match: np.ndarray) -> np.ndarray:
        """Return a read-only [items] mask, given `is_match`, a mask of the codes."""
        if 0 < len(codes := np.flatnonzero(is_match)) <= _MAX_COMPARED_CODES:
            return functools.reduce(np.logical_or, (self._codes == x for x in codes.tolist()))
        return self._get_mask(codes.tobytes())

    @functools.cached_property
    def _postings(self) -> tuple[np.ndarray, np.ndarray]:
        items = np.argsort(self._codes, kind="stable")
        return build_indptr(self._codes[items], self._code_count), items

    def _scatter_matches(self, packed_codes: bytes) -> np.ndarray:
        (indptr, items), mask = self._postings, np.zeros(len(self._codes), bool)
        mask[items.take(gather_rows(indptr, np.frombuffer(packed_codes, np.intp))[1])] = True
        mask.flags.writeable = False
        return mask


class RankMasks:
    """Evaluates range filters on the values' sort ranks, which take 1 to 4 bytes instead of 8."""

    def __init__(self, numbers: np.ndarray) -> None:
        is_present = ~np.isnan(numbers)
        self._values, ranks = np.unique(numbers[is_present], return_inverse=True)
        self._ranks = np.full(len(numbers), count := len(self._values), np.min_scalar_type(count))
        self._ranks[is_present] = ranks  # a missing number has a rank above every range

    def build_mask(self, bounds: list[tuple[str, float]]) -> np.ndarray:
        """Return a mask of the items that pass every test: gt, gte, lt or lte, with its bound."""
        start, stop = 0, len(self._values)
        for name, bound in bounds:
            rank = int(
                self._values.searchsorted(bound, "right" if name in ("gt", "lte") else "left")
            )
            start, stop = (max(start, rank), stop) if name[0] == "g" else (start, min(stop, rank))
        mask = self._ranks < stop
        return np.logical_and(mask, self._ranks >= start, out=mask) if start else mask
