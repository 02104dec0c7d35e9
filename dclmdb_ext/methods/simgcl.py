"""SimGCL (Yu et al., 2022): BPR plus a contrastive loss between two noisy embeddings."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import softplus

from dclmdb_ext.methods import Batch, Method, Rows, register, setting
from dclmdb_ext.methods.families.contrastive import compute_grouped_loss, normalize
from dclmdb_ext.training.seeds import derive_generator_seed


@register
class SimGCL(Method["SimGCL.Settings"]):
    """Adds the noise to the backbone's output, whereas the paper adds it after each layer."""

    name = "simgcl"
    default_factors = {"lr": 0.3, "epochs": 0.4}
    search_factors = {"contrast": 9, **Method.search_factors}
    _generators: Mapping[int, torch.Generator] = {}

    class Settings(Method.Settings):
        backbone: str = setting("lightgcn", "mf or lightgcn")
        contrast: float = setting(0.03, "the weight of the contrastive terms", least=0)
        noise: float = setting(0.1, "the norm of the noise added to an embedding", least=0)
        temperature: float = setting(0.2, "the divisor of cosine similarities", least=0.02)

    def loss(self, batch: Batch, rows: list[Rows]) -> Tensor:
        positive, negatives = rows[0].scores()
        sides = (batch.users, rows[0].user), (batch.positives, rows[0].positive)
        contrast = sum(
            compute_grouped_loss(self._compute_contrastive_loss, *side) for side in sides
        )
        return softplus(negatives - positive[:, None]).mean(1) + self.settings.contrast * contrast

    def _compute_contrastive_loss(self, ids: Tensor, vectors: Tensor) -> Tensor:
        """Returns [groups, n] losses whose mean is InfoNCE over each group's distinct ids."""
        is_first = ~(ids[:, :, None] == ids[:, None]).tril(-1).any(2)
        logits = normalize(self.add_noise(vectors)) @ normalize(self.add_noise(vectors)).mT
        logits = (logits / self.settings.temperature).masked_fill(~is_first[:, None], -1e4)
        losses = -logits.log_softmax(2).diagonal(dim1=1, dim2=2)
        return losses * is_first / is_first.float().mean(1, keepdim=True)

    def add_noise(self, vectors: Tensor) -> Tensor:
        """Returns `vectors` plus noise of norm `noise`, with the same signs as the vectors."""
        if self.epoch not in self._generators:  # seeded per epoch, so resuming is reproducible
            seed = derive_generator_seed(self.settings.seed + 1, self.epoch)
            self._generators = {self.epoch: torch.Generator(self.device).manual_seed(seed)}
        noise = torch.empty_like(vectors).uniform_(generator=self._generators[self.epoch])
        return vectors + self.settings.noise * normalize(noise) * vectors.detach().sign()
