"""The vector index interface, and exact search with native CPU kernels or, elsewhere, torch."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple, Protocol

import numpy as np

from dclmdb_ext.config.runtime import RuntimeSettings
from dclmdb_ext.data.interactions import InteractionMatrix
from dclmdb_ext.model.lazy_bias import Bias, LazyBias
from dclmdb_ext.runtime.errors import InputError, warn
from dclmdb_ext.runtime.libraries import load_inference_kernels
from dclmdb_ext.runtime.threads import get_default_thread_count


class TopKResult(NamedTuple):
    """Top-k scores and items, each [biases, queries, k], best first and padded with item -1."""

    scores: np.ndarray
    items: np.ndarray

    @classmethod
    def concatenate(cls, chunks: "list[TopKResult]") -> "TopKResult":
        """Join the results of consecutive chunks of queries."""
        return chunks[0] if len(chunks) == 1 else cls(*map(np.hstack, zip(*chunks, strict=True)))

    @classmethod
    def merge(cls, results: "list[TopKResult]", k: int) -> "TopKResult":
        """Return the k best of several results for the same queries, over disjoint items."""
        scores, items = (np.concatenate(x, -1) for x in zip(*results, strict=True))
        scores = np.where(items < 0, np.float32(-np.inf), scores)
        if (missing_count := k - scores.shape[-1]) > 0:
            padding = [(0, 0), (0, 0), (0, missing_count)]
            scores, items = np.pad(scores, padding, constant_values=-np.inf), np.pad(items, padding)
        order = np.argsort(-scores, -1, kind="stable")[..., :k]
        scores = np.take_along_axis(scores, order, -1)
        return cls(scores, np.where(scores > -np.inf, np.take_along_axis(items, order, -1), -1))


class VectorIndex(Protocol):
    """Finds the items with the largest `embedding @ item_vector + bias`."""

    @property
    def native(self) -> Any:
        """The request kernels' exact index of the items, or None."""

    def search(
        self, embeddings: np.ndarray, k: int, biases: Bias, excluded: InteractionMatrix
    ) -> TopKResult:
        """Return each query's k best items under each bias.

        Args:
            embeddings: [queries, d] float32.
            k: The length of a list.
            biases: [biases, items] float32. Minus infinity filters an item out for every query.
            excluded: The items to exclude from each query's results.
        """


class SearchBackend:
    """The kernels, device and threads for inference, with a cached index per item matrix."""

    def __init__(self, runtime: RuntimeSettings) -> None:
        self.kernels: Any = _load_kernels(runtime)
        self.threads = runtime.threads or get_default_thread_count()
        self._is_native = self.kernels is not None and runtime.device in ("auto", "cpu")
        self._runtime = runtime
        self._cache: dict[tuple[int, ...], tuple[Any, Any]] = {}
        self._indexes: dict[int, VectorIndex] = {}
        # Approximate indexes of the cosine similarity, by the id of the item vectors.
        self.cosine_indexes: dict[int, VectorIndex] = {}
        self.has_lazy_biases = False  # true if the model has approximate indexes

    @property
    def supports_approximate_search(self) -> bool:
        return self._is_native and self._runtime.vector_search != "exact"

    @property
    def runtime(self) -> RuntimeSettings:
        """The inference runtime. "auto" selects the CPU, which has the lowest request latency."""
        runtime = self._runtime
        return runtime.replace(device="cpu") if runtime.device == "auto" else runtime

    def get_index(self, item_vectors: np.ndarray) -> VectorIndex:
        """Return the index of [items, d] `item_vectors`: exact, unless `set_index` replaced it."""
        if (index := self._indexes.get(id(item_vectors))) is None:
            index = self._indexes[id(item_vectors)] = self.get_exact_index(item_vectors)
        return index

    def set_index(self, item_vectors: np.ndarray, index: VectorIndex) -> None:
        """Make `get_index` return `index`, which must keep `item_vectors` alive."""
        self._indexes[id(item_vectors)] = index

    def get_exact_index(self, item_vectors: np.ndarray) -> VectorIndex:
        """Return the exact index of [items, d] `item_vectors`, building it on the first call."""
        index_type = _NativeIndex if self._is_native else _TorchIndex
        return self.get_cached((item_vectors,), lambda: index_type(item_vectors, self))

    def get_cached[T](self, sources: tuple[Any, ...], compute: Callable[[], T]) -> T:
        """Return `compute()`, memoised by the identity of the objects in `sources`."""
        if (entry := self._cache.get(key := tuple(map(id, sources)))) is None:
            # The entry keeps the objects alive, so that their ids are not reused.
            entry = self._cache[key] = sources, compute()
        return entry[1]

    def wrap_bias(self, bias: np.ndarray) -> Bias:
        """Wrap the model-lifetime array `bias` in a `LazyBias` if `has_lazy_biases` is set."""
        return LazyBias.from_column(bias) if self.has_lazy_biases else bias

    def select_top(
        self, scores: np.ndarray, k: int, biases: Bias, excluded: InteractionMatrix
    ) -> TopKResult:
        """Like `VectorIndex.search`, for [queries, items] `scores`, which it may overwrite."""
        if not self._is_native:
            return _search_with_torch(self.runtime, scores, None, k, biases, excluded)
        return TopKResult(
            *self.kernels.select_top(
                scores, np.asarray(biases), excluded.indptr, excluded.items, k, self.threads
            )
        )


def _load_kernels(runtime: RuntimeSettings) -> ModuleType | None:
    if runtime.backend == "torch":
        return None
    try:
        return load_inference_kernels()
    except OSError as error:
        message = f"dclmdb_ext has no native kernels for requests: {error}"
        if runtime.backend == "native":
            raise InputError(message) from None
        warn(f"{message}. Running on torch, which is slower.")
        return None


class _NativeIndex:
    def __init__(self, item_vectors: np.ndarray, backend: SearchBackend) -> None:
        self.native, self._threads = backend.kernels.Index(item_vectors), backend.threads

    def search(
        self, embeddings: np.ndarray, k: int, biases: Bias, excluded: InteractionMatrix
    ) -> TopKResult:
        return TopKResult(
            *self.native.search(
                embeddings, np.asarray(biases), excluded.indptr, excluded.items, k, self._threads
            )
        )


class _TorchIndex:
    native = None

    def __init__(self, item_vectors: np.ndarray, backend: SearchBackend) -> None:
        from dclmdb_ext.ops.csr import to_tensor
        from dclmdb_ext.ops.session import use_runtime

        self._runtime = backend.runtime
        with use_runtime(self._runtime) as device:
            self._item_vectors = to_tensor(item_vectors, device)

    def search(
        self, embeddings: np.ndarray, k: int, biases: Bias, excluded: InteractionMatrix
    ) -> TopKResult:
        return _search_with_torch(
            self._runtime, embeddings, self._item_vectors, k, biases, excluded
        )


def _search_with_torch(
    runtime: RuntimeSettings,
    queries: np.ndarray,
    item_vectors: Any,
    k: int,
    biases: Bias,
    excluded: InteractionMatrix,
) -> TopKResult:
    """Run top-k search in torch. If `item_vectors` is None, `queries` contains the scores."""
    from dclmdb_ext.ops.csr import Csr, to_tensor
    from dclmdb_ext.ops.session import use_runtime
    from dclmdb_ext.ops.topk import find_top_items

    excluded, biases = excluded.compact(), np.asarray(biases)
    with use_runtime(runtime) as device:
        seen = Csr.from_arrays(excluded.indptr, excluded.items, device)
        result = find_top_items(
            to_tensor(queries, device), item_vectors, k, seen, to_tensor(biases, device)
        )
        return TopKResult(*(tensor.cpu().numpy() for tensor in result))
