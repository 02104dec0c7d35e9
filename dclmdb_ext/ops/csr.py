"""The index arrays of a CSR matrix, as tensors."""

from typing import TYPE_CHECKING, NamedTuple, Self

import torch
from torch import Tensor

if TYPE_CHECKING:
    from numpy import ndarray
    from scipy.sparse import csr_array, sparray


def to_tensor(array: "ndarray", device: torch.device | str = "cpu") -> Tensor:
    """Converts `array` to a tensor on `device`, sharing its memory if it is writeable."""
    return torch.as_tensor(array if array.flags.writeable else array.copy(), device=device)


def expand_row_indices(indptr: Tensor, entry_count: int) -> Tensor:
    """Returns the [entry_count] row indices of a CSR matrix's entries."""
    return torch.repeat_interleave(indptr.diff(), output_size=entry_count)


def search_row_indices(indptr: Tensor, entry_count: int) -> Tensor:
    """Returns the row of each entry, or -1 or the row count for an entry outside `indptr`.

    This stays in bounds for an invalid `indptr`, which graph capture cannot rule out.
    """
    entries = torch.arange(entry_count, device=indptr.device)
    return torch.searchsorted(indptr.long().contiguous(), entries, right=True) - 1


def binarize_interactions(interactions: "sparray") -> "csr_array":
    """Returns `interactions > 0` as a new boolean CSR matrix in canonical form.

    Raises:
        ValueError: `interactions` is not a two-dimensional SciPy sparse matrix.
    """
    if not hasattr(interactions, "tocsr") or interactions.ndim != 2:
        type_name = type(interactions).__name__
        raise ValueError(f"interactions must be a 2-D SciPy sparse matrix, got {type_name}")
    matrix = interactions.tocsr(copy=True)
    matrix.check_format()
    matrix.sum_duplicates()
    return matrix > 0


class Csr(NamedTuple):
    """A CSR sparsity pattern, in the dtypes that the kernels take."""

    indptr: Tensor  # int64
    indices: Tensor  # int32

    @classmethod
    def from_scipy(cls, matrix: "csr_array", device: torch.device | str = "cpu") -> Self:
        """Converts a SciPy CSR matrix, and may share its memory."""
        return cls.from_arrays(matrix.indptr, matrix.indices, device)

    @classmethod
    def from_arrays(cls, indptr: "ndarray", indices: "ndarray", device: torch.device | str) -> Self:
        """Converts NumPy index arrays, and may share their memory."""
        return cls(to_tensor(indptr, device).long(), to_tensor(indices, device).int())

    def get_row_indices(self) -> Tensor:
        """Returns the row index of each entry."""
        return expand_row_indices(self.indptr, len(self.indices))

    def multiply(self, table: Tensor, weights: Tensor | None = None) -> Tensor:
        """Multiplies this matrix by a dense one, with a fixed summation order.

        Args:
            table: [columns, d] dense matrix.
            weights: [entries] values of this matrix. They default to 1.

        Returns:
            The [rows, d] product.
        """
        starts = self.indptr[:-1].int()
        return torch.nn.functional.embedding_bag(
            self.indices, table, starts, mode="sum", per_sample_weights=weights
        )
