"""Trains the sequence parts of `blend`: the recurrent model, and a ranker for the next click."""

import dataclasses
import logging
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dclmdb_ext.config.fitting import FitSettings
from dclmdb_ext.data.dataset import Dataset
from dclmdb_ext.methods import METHODS, Fitted, Job
from dclmdb_ext.methods.blend.next_click import (
    assemble_next_click_scorer,
    attach_next_click_scorer,
    build_next_click_data,
    compute_next_click_ndcg,
    has_informative_order,
)
from dclmdb_ext.methods.blend.ranking_data import has_usable_times, split_at_earlier_cutoff
from dclmdb_ext.methods.blend.side_components import RankerTrainer
from dclmdb_ext.model.scorer import Scorer
from dclmdb_ext.model.vector_index import SearchBackend
from dclmdb_ext.ops.session import use_seed
from dclmdb_ext.ranking.next_click import NextClickScorer
from dclmdb_ext.ranking.ranker import Ranker
from dclmdb_ext.ranking.two_stage import TwoStageScorer

logger = logging.getLogger(__name__)

_TEST_USER_SHARE = 0.2  # the fraction of validation users on which the two rankers are compared


class RecurrentState(NamedTuple):
    """The recurrent model's refit state. A refit reuses the settings, to keep the weight shapes."""

    settings: FitSettings
    fitted: Fitted  # the sequence model's fit result, with its scorer removed


class SequenceState(NamedTuple):
    """The state that the first fit passes to the refit."""

    recurrent: RecurrentState
    ranker: Ranker | None  # for requests with events; None if the model has one ranker


@dataclasses.dataclass
class SequenceTrainer:
    """Adds the sequence components to a scorer of `dataset`.

    The returned `SequenceState` is None if no component is added.
    """

    dataset: Dataset
    job: Job
    backend: SearchBackend
    seed: int

    def add_components(self, scorer: TwoStageScorer) -> tuple[TwoStageScorer, SequenceState | None]:
        """Add sequence components. A leave-one-out split needs only the next-event ranker."""
        if not has_informative_order(self.dataset, self.backend):
            return scorer, None
        next_click, recurrent = self._fit_scorer(scorer, self.dataset, None)
        return next_click, SequenceState(recurrent, None)

    def add_ranker(
        self,
        scorer: TwoStageScorer,
        fit_period_scorer: Callable[[Dataset], TwoStageScorer],
        train_ranker: RankerTrainer,
    ) -> tuple[TwoStageScorer, SequenceState | None]:
        """Train a second ranker on mid-session events, and keep it if it validates better.

        Args:
            scorer: The trained scorer for requests without events.
            fit_period_scorer: Fits a scorer like `scorer` on an earlier part of the log.
            train_ranker: Trains a ranker.
        """
        dataset, rng = self.dataset, np.random.default_rng(self.seed)
        if dataset.split_kind == "last" or not dataset.validation_is_later:
            # At inference, events are later than the training data.
            dataset = split_at_earlier_cutoff(dataset, rng)
        if not (
            dataset.is_trainable
            and has_usable_times(dataset)
            and has_informative_order(dataset, self.backend)
        ):
            return scorer, None
        period_scorer = scorer
        if dataset is not self.dataset:
            period_scorer = dataclasses.replace(fit_period_scorer(dataset), ranker=scorer.ranker)
        next_click, recurrent = self._fit_scorer(period_scorer, dataset, None)

        assert dataset.validation
        users = rng.permutation(np.flatnonzero(dataset.validation.ground_truth.count_per_user()))
        test_users, training_users = np.split(users, [int(len(users) * _TEST_USER_SHARE)])
        data = build_next_click_data(next_click, dataset, training_users, self.backend, rng)
        ranker = train_ranker(data, next_click.features)
        next_click = dataclasses.replace(next_click, ranker=ranker)
        ndcg, period_ndcg = (
            compute_next_click_ndcg(x, dataset, test_users, self.backend)
            for x in (next_click, period_scorer)
        )
        logger.debug("next-click NDCG@10 is %.4f with order and %.4f without", ndcg, period_ndcg)
        if ndcg <= period_ndcg:
            return scorer, None
        state = SequenceState(recurrent, ranker)
        if dataset is self.dataset:
            return attach_next_click_scorer(scorer, next_click), state
        return self.refit(scorer, state), state

    def refit(self, scorer: TwoStageScorer, state: SequenceState) -> TwoStageScorer:
        """Add the components that the first fit selected, and warm-start the recurrent model."""
        next_click, _ = self._fit_scorer(scorer, self.dataset, state.recurrent)
        if state.ranker is None:
            return next_click
        next_click = dataclasses.replace(next_click, ranker=state.ranker)
        return attach_next_click_scorer(scorer, next_click)

    def _fit_scorer(
        self, scorer: TwoStageScorer, dataset: Dataset, earlier: RecurrentState | None
    ) -> tuple[NextClickScorer, RecurrentState]:
        method_type, job = METHODS["recurrent"], self.job
        if earlier:
            settings, job = earlier.settings, job.create_stage("recurrent-refit", earlier.fitted)
        else:
            settings = method_type.build_settings({"seed": self.seed})
            settings = dataset.resolve_defaults(method_type, settings)
            job = job.create_stage("recurrent", None)
        with use_seed(self.seed, job.device):
            method = method_type(settings, dataset, job.device)
        fitted = method.fit(job)
        assert isinstance(fitted.scorer, Scorer)
        state = RecurrentState(settings, dataclasses.replace(fitted, scorer=None))  # type: ignore[arg-type]
        return assemble_next_click_scorer(scorer, dataset, fitted.scorer), state
