"""Alternating least squares for implicit feedback (Hu, Koren and Volinsky, 2008), via implicit."""

import importlib.util
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array, csr_matrix

from dclmdb_ext.config.fitting import MAX_DIM
from dclmdb_ext.methods import Job, register, setting
from dclmdb_ext.methods.families.grid_search import GridSearchMethod
from dclmdb_ext.model.scorer import Scorer
from dclmdb_ext.runtime.errors import InputError

_ON_VALIDATION = "(default: chosen on validation)"
_MEAN_POSITIVE_SCORE = 3.0  # scores are rescaled to this mean, to match the dial's range


@register
class ALS(GridSearchMethod["ALS.Settings"]):
    name = "als"

    class Settings(GridSearchMethod.Settings):
        dim: int = setting(None, f"the embedding dimension {_ON_VALIDATION}", least=1, most=MAX_DIM)
        l2: float = setting(None, f"the ridge penalty {_ON_VALIDATION}", least=1e-6)
        confidence: float = setting(
            None, f"a positive's weight relative to other pairs {_ON_VALIDATION}", least=1
        )
        epochs: int = setting(15, "the number of ALS iterations", least=1)

    @classmethod
    def resolve_defaults(cls, settings: Settings, train: csr_array) -> Settings:
        if importlib.util.find_spec("implicit") is None:
            raise InputError('the method als requires the implicit package: pip install ".[als]"')
        return settings

    def get_search_grid(self) -> dict[str, list[Any]]:
        return {
            "l2": [1.0, 10.0, 30.0, 100.0, 300.0],
            "confidence": [2.0, 4.0, 10.0, 25.0, 60.0],
            "dim": [32, 128, 256],
        }

    def fit_scorer(self, settings: Settings, job: Job) -> Scorer:
        from implicit.cpu.als import AlternatingLeastSquares
        from threadpoolctl import threadpool_limits

        positives, popularity = self.split.history.positives, self.split.popularity
        weights = (
            np.ones(len(positives.items), np.float32)
            if self.split.weights is None
            else self.split.weights
        )
        confidences = positives.to_csr(len(popularity), 1 + (settings.confidence - 1) * weights)
        with threadpool_limits(1, "blas"):  # implicit has its own thread pool
            model = AlternatingLeastSquares(
                settings.dim,
                settings.l2,
                iterations=settings.epochs,
                num_threads=torch.get_num_threads(),
                random_state=settings.seed,
            )
            model.fit(csr_matrix(confidences), show_progress=False)
        users, items = model.user_factors, model.item_factors
        sample = slice(None, None, len(positives.items) // 10_000 + 1)
        mean_score = (
            (users[positives.get_row_indices()[sample]] * items[positives.items[sample]])
            .sum(1)
            .mean()
        )
        users *= _MEAN_POSITIVE_SCORE / max(mean_score, 0.01)
        tie_break = np.float32(1e-4) * np.log1p(popularity)
        return Scorer(users=users, items=items, prior=tie_break, popularity=popularity)
