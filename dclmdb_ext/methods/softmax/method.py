"""The defaults, initialisation and inference embeddings of `softmax`."""

from typing import Any

from scipy.sparse import csr_array
from torch import Tensor

from dclmdb_ext.backbones import BACKBONES, Backbone
from dclmdb_ext.methods import Job, View, register
from dclmdb_ext.methods.families.fold_in import fit_user_encoder
from dclmdb_ext.methods.families.gradient import (
    GradientMethod,
    round_to_power_of_two,
    scale_by_data_size,
    to_numpy,
)
from dclmdb_ext.methods.softmax.settings import SoftmaxSettings
from dclmdb_ext.methods.softmax.spectral import compute_spectral_embeddings
from dclmdb_ext.methods.softmax.trainer import SoftmaxTrainer, normalize_rows
from dclmdb_ext.model.scorer import Scorer
from dclmdb_ext.model.user_encoders import (
    SumPoolingEncoder,
    UserEncoder,
    subtract_history_direction,
)
from dclmdb_ext.ops.csr import Csr, to_tensor
from dclmdb_ext.training.trainer import Snapshot

_INITIAL_NOISE = 0.05  # the share of the random initialisation that is kept, so no row is zero
# Training moves a user's vector towards their history items, which recommendations exclude. For
# inference, this multiple of the history's mean direction is subtracted from the user's direction.
_HISTORY_CORRECTION = 0.2


@register
class Softmax(GradientMethod[SoftmaxSettings]):
    name = "softmax"
    dial_offsets = (1.0, 20.0)
    search_factors = {"lr": 4, "temperature": 2}

    class Settings(SoftmaxSettings):
        pass

    @classmethod
    def supports_backbone(cls, backbone: type[Backbone]) -> bool:
        return True

    @classmethod
    def defaults(cls, settings: SoftmaxSettings, train: csr_array) -> dict[str, Any]:
        (user_count, item_count), backbone = train.shape, BACKBONES[settings.backbone]
        # The temperature decreases with both the number of items and the number of interactions.
        temperature = (0.19 if backbone.has_user_table else 0.15) * (item_count / 5000) ** -0.25
        epochs = settings.epochs or round(scale_by_data_size(train, 12, -0.2, 5, 20))
        return {
            "epochs": epochs,
            "validate_every": epochs,  # early stopping costs time and does not improve accuracy
            "batch_size": round_to_power_of_two(user_count / 32, 16, 1024),
            "lr": 0.03 if backbone.is_graph_based else 0.012,
            "l2": 0.0,
            "temperature": scale_by_data_size(train, temperature, -0.15, 0.08, 0.45),
            "candidates": item_count if item_count <= 3072 else 2048,
        }

    def views(self) -> list[View]:
        return [View("users" if self.backbone.has_user_table else "history")]

    def initialise(self, tables: dict[str, Tensor]) -> None:
        users, items = compute_spectral_embeddings(
            self.split.train, self.popularity, tables["items"], self.process_group
        )
        norm = self.settings.init_std * self.settings.dim**0.5  # the norm of a random row
        for name, table in tables.items():
            table.mul_(_INITIAL_NOISE).add_(users if name == "users" else items, alpha=norm)

    def create_trainer(self, job: Job) -> SoftmaxTrainer:
        return SoftmaxTrainer(self, allow_fused=job.runtime.route == "auto")

    def prior(self) -> Tensor:
        return super().prior() + to_tensor(self.split.weighted_popularity, self.device).log1p()

    def ranking_vectors(self, users: Tensor, items: Tensor) -> tuple[Tensor, Tensor]:
        items, norm = normalize_rows(items), 1 / self.settings.temperature
        sums = to_numpy(
            Csr.from_scipy(self.split.train, self.device).multiply(items, self.sample_weights)
        )
        for start in range(0, len(users), 1024):  # overwrites `sums` in cache-sized chunks
            chunk = slice(start, start + 1024)
            sums[chunk] = subtract_history_direction(
                to_numpy(users[chunk]), sums[chunk], _HISTORY_CORRECTION, norm
            )
        return to_tensor(sums, self.device), items

    def fit_user_encoder(self, scorer: Scorer, snapshot: Snapshot, job: Job) -> UserEncoder:
        if "history" in snapshot:
            return SumPoolingEncoder(
                to_numpy(snapshot["history"]), _HISTORY_CORRECTION, 1 / self.settings.temperature
            )
        return fit_user_encoder(
            scorer,
            self.split.history.positives,
            job.runtime,
            scorer.prior,
            _HISTORY_CORRECTION,
            self.process_group,
        )
