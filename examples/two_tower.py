"""Uses DCLMDB's loss and negative sampler in an otherwise independent two-tower model."""

import scipy.sparse
import torch
from torch import Tensor, nn

from dclmdb_ext.nn import PNSMSampler

torch.manual_seed(0)
USERS, ITEMS, FEATURES, DIM = 2000, 500, 16, 32

# Clicks depend on feature affinity and on an independent item popularity.
user_features, item_features = torch.randn(USERS, FEATURES), torch.randn(ITEMS, FEATURES)
affinity = user_features @ item_features.T / 2
clicks = torch.rand(USERS, ITEMS) < torch.sigmoid(affinity + 2 * torch.randn(ITEMS) - 6)
sampler = PNSMSampler(scipy.sparse.csr_array(clicks.numpy()), margin=10, seed=0)


def build_tower() -> nn.Module:
    """Outputs two concatenated embeddings: the debiased one, which ranks, and the base one."""
    return nn.Sequential(nn.Linear(FEATURES, 64), nn.ReLU(), nn.Linear(64, 2 * DIM))


def compute_embeddings(model: nn.Module, features: Tensor) -> tuple[Tensor, ...]:
    return model(features).chunk(2, dim=-1)


user_tower, item_tower = build_tower(), build_tower()
optimizer = torch.optim.Adam([*user_tower.parameters(), *item_tower.parameters()], lr=0.01)
pairs = clicks.nonzero()
for _ in range(5):
    for batch in pairs[torch.randperm(len(pairs))].split(512):
        users, positives = batch.T
        negatives = sampler(users, positives, 4)
        w, u = compute_embeddings(user_tower, user_features[users])
        z_pos, i_pos = compute_embeddings(item_tower, item_features[positives])
        z_neg, _ = compute_embeddings(item_tower, item_features[negatives])
        loss = torch.ops.dclmdb.fused_loss(w, z_pos, z_neg, u, i_pos, alpha=0.05, beta=0.005)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    sampler.margin *= 0.9

w, z = (
    compute_embeddings(user_tower, user_features)[0],
    compute_embeddings(item_tower, item_features)[0],
)
top_items = torch.ops.dclmdb.topk(w, z, 10)[1]
print(f"mean affinity in the top 10: {affinity.gather(1, top_items).mean():.2f}; at random it is 0")
