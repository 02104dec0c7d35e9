"""The defaults and the scorer of `recurrent`."""

from typing import Any

import numpy as np
from scipy.sparse import csr_array

from dclmdb_ext.methods import register
from dclmdb_ext.methods.families.gradient import round_to_power_of_two, scale_by_data_size
from dclmdb_ext.methods.families.sequential import SequenceMethod, Weights, choose_dropout
from dclmdb_ext.methods.recurrent.settings import POPULARITY_WEIGHT, RecurrentSettings
from dclmdb_ext.methods.recurrent.trainer import RecurrentTrainer
from dclmdb_ext.model.user_encoders import normalize_rows
from dclmdb_ext.retrieval.recurrent import RecurrentScorer

_MAX_ENCODED_EVENTS = 512


@register
class Recurrent(SequenceMethod[RecurrentSettings]):
    name = "recurrent"
    default_goal = "cheap"
    search_factors = {"lr": 3, "temperature": 1.6, "dropout": 1.5}
    trainer_class = RecurrentTrainer

    class Settings(RecurrentSettings):
        pass

    @classmethod
    def defaults(cls, settings: RecurrentSettings, train: csr_array) -> dict[str, Any]:
        """Uses `dim=128` only for mid-sized logs, where the accuracy gain justifies the cost."""
        is_wide = 100_000 <= train.nnz <= 3_000_000
        dim = settings.dim or (128 if is_wide else 64)
        return {
            "dim": dim,
            "blocks": 1,
            "epochs": round(scale_by_data_size(train, 5, -0.3, 1, 20)),
            "batch_size": round_to_power_of_two(train.nnz / 200, 128, 1024)
            * round_to_power_of_two(train.nnz / 3e6, 1, 8),
            "lr": 0.003 if dim > 64 else 0.004,
            "dropout": choose_dropout(train, 0.4 if dim > 64 else 0.3),
            "temperature": 0.1,
            "candidates": 512 if dim > 64 or train.shape[1] > 20_000 else 256,
        }

    def create_scorer(self, weights: Weights, **fields: Any) -> RecurrentScorer:
        sizes = self.settings.layer_sizes
        return RecurrentScorer(
            users=np.zeros((0, self.settings.dim)),
            items=normalize_rows(weights["items"]),
            prior=POPULARITY_WEIGHT * np.log1p(self.split.popularity),
            max_length=_MAX_ENCODED_EVENTS,
            parameters=weights["parameters"],
            layer_sizes=sizes,
            temperature=self.settings.temperature,
            states=np.zeros((0, 2, sizes[:, 1].sum()), np.float16),
            last_times=np.zeros(0),
            **fields,
        )
