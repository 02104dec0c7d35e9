"""Initial embeddings from the leading singular vectors of the interaction matrix.

This costs a fraction of an epoch, and saves most of the epochs that a random initialisation needs.
"""

import torch
from scipy.sparse import csr_array
from torch import Tensor
from torch.nn.functional import normalize, pad

from dclmdb_ext.ops.csr import Csr
from dclmdb_ext.runtime.process_group import ProcessGroup

# More iterations would refine only the trailing singular vectors, which are mostly noise.
_ITERATIONS = 4
_COUNT_SMOOTHING = 20  # added to item counts, so that rare items do not dominate a singular vector


def compute_spectral_embeddings(
    train: csr_array, popularity: Tensor, noise: Tensor, group: ProcessGroup
) -> tuple[Tensor, Tensor]:
    """Runs subspace iteration on the degree-normalised interactions.

    Args:
        train: This rank's [users, items] interactions.
        popularity: Each item's interaction count over all ranks, [items].
        noise: The random starting subspace, [items, dim].
        group: The ranks that store the other users.

    Returns:
        User embeddings [users, dim] and item embeddings [items, dim]. A row has unit length, or
        is zero if it has no interactions.
    """
    by_user, by_item = (Csr.from_scipy(x, noise.device) for x in (train, train.T.tocsr()))
    user_scale = 1 / by_user.indptr.diff().clamp(min=1)[:, None].float()
    item_scale = (popularity[:, None] + _COUNT_SMOOTHING) ** -0.4
    image = noise
    for _ in range(_ITERATIONS):
        basis = torch.linalg.qr(image).Q.contiguous()
        group.broadcast(basis)
        users = by_user.multiply(basis * item_scale).mul_(user_scale)
        image = group.all_reduce(by_item.multiply(users)).mul_(item_scale)
        del users  # frees the largest tensor before the next iteration allocates it
    eigenvalues, eigenvectors = torch.linalg.eigh(basis.T @ image)
    weights = (eigenvalues / eigenvalues[-1]).clamp(min=1e-4) ** -0.75  # flattens the spectrum
    weights[-1] = 0  # the leading component is popularity, which the logit offset already models
    items = normalize(pad(image @ (eigenvectors * weights), (0, noise.shape[1] - len(weights))))
    group.broadcast(items)
    users = by_user.multiply(items)
    return normalize(users, out=users), items
