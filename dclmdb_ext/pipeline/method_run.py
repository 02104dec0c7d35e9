"""Runs one method's first fit, which selects hyperparameters on validation data, and its refits."""

import dataclasses
from collections.abc import Callable

import numpy as np

from dclmdb_ext.config.fitting import FitSettings
from dclmdb_ext.data.dataset import Dataset
from dclmdb_ext.data.sharding import create_empty_shard_error
from dclmdb_ext.data.splitting import Part
from dclmdb_ext.evaluation.evaluator import Evaluator
from dclmdb_ext.evaluation.validation import Validator
from dclmdb_ext.methods import BaseMethod, Fitted, Job
from dclmdb_ext.methods.families.fold_in import add_default_encoder
from dclmdb_ext.model.base_scorer import BaseScorer, Dial
from dclmdb_ext.ops.session import use_full_precision, use_seed
from dclmdb_ext.runtime.errors import InputError

LAST_TRAINING_PART = Part.INTERVENED


class MethodRun:
    """The fits of one method. `scorer` is from the latest fit, on the split parts up to `part`."""

    scorer: BaseScorer
    parameters: dict[str, np.ndarray]
    part: Part
    first_fit: Fitted  # the first fit's result, with its scorer removed

    def __init__(self, method: type[BaseMethod], settings: FitSettings, job: Job) -> None:
        self.method, self.settings, self._job = method, settings, job
        self.dial = Dial(0.0 if settings.dial == "auto" else float(settings.dial or 0))
        self.validation_score: float | None = None
        self.validator: Validator | None = None

    @property
    def needs_validation(self) -> bool:
        return self.settings.dial == "auto" or self.method.needs_validation(self.settings)

    def fit(
        self,
        dataset: Dataset,
        part: Part = LAST_TRAINING_PART,
        on_score: Callable[[float], None] = lambda score: None,
    ) -> None:
        """Run the first fit. Early stopping, hyperparameters and the dial use validation data only.

        Args:
            dataset: The training data, with or without a validation part.
            part: The last part that `dataset` includes.
            on_score: Called with each validation score during training.
        """
        if not len(dataset.history.positives.items):
            if dataset.popularity.any():
                raise create_empty_shard_error("the training part of `data`", dataset.process_group)
            raise InputError("the training part of `data` has 0 positives")
        self.settings = settings = dataset.resolve_defaults(self.method, self.settings)
        if dataset.validation is None:
            self.first_fit = self._fit_method(dataset, part, self._job)
            return
        evaluator = Evaluator(
            dataset, dataset.validation, self._job.runtime.replace(device=str(self._job.device))
        )

        def create_validator(excluded_users: np.ndarray | None = None) -> Validator:
            dial = None if settings.dial == "auto" else self.dial
            return Validator(
                evaluator, settings.validation_users, str(settings.goal), dial, excluded_users
            )

        def validate_scorer(scorer: BaseScorer) -> float:
            on_score(score := training_validator(scorer))
            return score

        training_validator = create_validator()
        self.first_fit = self._fit_method(
            dataset, part, dataclasses.replace(self._job, validate=validate_scorer)
        )
        self.validator = create_validator(self.first_fit.excluded_validation_users)
        self.dial, self.validation_score = self.validator.select_dial(
            self.scorer, self.method.dial_offsets
        )

    def refit(self, dataset: Dataset, part: Part) -> None:
        """Retrain on the split parts up to `part`, with the first fit's hyperparameters."""
        del self.scorer  # frees the previous scorer's memory before the refit
        self._fit_method(dataset, part, dataclasses.replace(self._job, earlier=self.first_fit))

    def _fit_method(self, dataset: Dataset, part: Part, job: Job) -> Fitted:
        stage = "refit" * (job.earlier is not None) + part.name.lower()
        job = dataclasses.replace(
            job, checkpoint=job.checkpoint and job.checkpoint.copy_for_stage(stage)
        )
        with use_full_precision(job.device):
            with use_seed(self.settings.seed, job.device):
                method = self.method(self.settings, dataset, job.device)
            fitted = method.fit(job)
            self.scorer = add_default_encoder(fitted.scorer, dataset, job.runtime)
        self.parameters, self.part = fitted.parameters, part
        return dataclasses.replace(fitted, scorer=None, parameters={})  # type: ignore[arg-type]
