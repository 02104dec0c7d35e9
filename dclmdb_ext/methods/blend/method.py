"""The settings of `blend`, and the order of its training steps."""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from dclmdb_ext.config.declare import SettingGroup
from dclmdb_ext.config.fitting import MAX_DIM
from dclmdb_ext.data.contexts import build_held_out_contexts, group_targets_by_context
from dclmdb_ext.data.dataset import Dataset
from dclmdb_ext.data.impressions import has_impressions, mark_random_rows
from dclmdb_ext.data.recency import choose_half_lives, compute_ages
from dclmdb_ext.data.segments import CONTEXT
from dclmdb_ext.evaluation.evaluator import sample_users
from dclmdb_ext.features.activity import ActivityFeatures
from dclmdb_ext.features.embedding import EmbeddingFeatures
from dclmdb_ext.features.item_statistics import ItemStatistics
from dclmdb_ext.features.neighbours import ItemNeighbours, NeighbourFeatures
from dclmdb_ext.features.repeats import RepeatFeatures
from dclmdb_ext.methods import METHODS, BaseMethod, Fitted, Job, find_method, register, setting
from dclmdb_ext.methods.blend.random_exposure import train_on_random_rows
from dclmdb_ext.methods.blend.ranker_training import create_initial_ranker, train_mlp_ranker
from dclmdb_ext.methods.blend.ranking_data import (
    RankingDataset,
    build_ranking_dataset,
    build_validation_queries,
    find_eligible_users,
    gather_ranking_data,
    has_usable_times,
    iterate_earlier_cutoffs,
)
from dclmdb_ext.methods.blend.retrieval_params import RetrievalParams, select_retrieval_params
from dclmdb_ext.methods.blend.segment_selection import select_segment_columns
from dclmdb_ext.methods.blend.sequence_training import SequenceState, SequenceTrainer
from dclmdb_ext.methods.blend.short_histories import build_short_history_data
from dclmdb_ext.methods.blend.side_components import (
    SideConfig,
    attach_side_components,
    describe_side_config,
    get_side_config,
    select_columns,
    select_side_config,
)
from dclmdb_ext.methods.families.fold_in import add_default_encoder
from dclmdb_ext.model.components import Feature, FeatureSet, Retriever
from dclmdb_ext.model.scorer import Scorer
from dclmdb_ext.model.vector_index import SearchBackend
from dclmdb_ext.ops.session import use_seed
from dclmdb_ext.ranking.next_click import NextClickScorer
from dclmdb_ext.ranking.ranker import Ranker
from dclmdb_ext.ranking.two_stage import TwoStageScorer, collect_features
from dclmdb_ext.retrieval.sources import (
    EmbeddingRetriever,
    NeighbourRetriever,
    RepeatRetriever,
    TrendRetriever,
)
from dclmdb_ext.runtime.errors import InputError

logger = logging.getLogger(__name__)

_MAX_RANKER_USERS = 32768
# Each earlier cutoff retrains the base method, so cutoff i is used only if the validation user
# count is below limit i.
_CUTOFF_USER_LIMITS = (8192, 4096, 200, 200)


class _RefitState(NamedTuple):
    base: Fitted  # the base method's result, with its scorer removed
    half_lives: np.ndarray | None
    params: RetrievalParams
    ranker: Ranker  # trained on the evaluation users as well
    sequence: SequenceState | None  # None if the order of events is not used


@register
class Blend(BaseMethod["Blend.Settings"]):
    """The two-stage method. A subclass sets `extra_components` or overrides `train_ranker`."""

    name = "blend"
    default_goal = "cheap"
    # A factor applies only if the base method has that setting.
    search_factors = {"lr": 4, "temperature": 2, "l2": 5}
    # Subclasses of Retriever, FeatureSet or both, each with a class method `fit(dataset)`.
    extra_components: ClassVar[Sequence[Any]] = ()

    class Settings(BaseMethod.Settings):
        base: str = setting(
            "softmax", "the method whose vectors it starts from, and whose settings it takes"
        )
        dim: int = setting(
            None,
            "the length of a vector (default: 128, or 256 on a large log with a small catalogue)",
            least=1,
            most=MAX_DIM,
        )
        sequence: bool = setting(
            True, "learn from the order of events, where validation shows that it helps"
        )

    @classmethod
    def _find_base(cls, values: Mapping[str, Any]) -> type[BaseMethod]:
        if issubclass(base := find_method(values.get("base", cls.Settings().base)), Blend):
            raise InputError(
                f"`base` must be a method that learns vectors, such as softmax, not {base.name!r}"
            )
        return base

    @classmethod
    def get_setting_groups(cls, given: Mapping[str, Any] | None) -> list[type[SettingGroup]]:
        return [cls.Settings, *cls._find_base(given or {}).get_setting_groups(given)]

    @classmethod
    def build_settings(cls, given: Mapping[str, Any]) -> Any:
        settings, base = super().build_settings(given), cls._find_base(given)
        if "dim" not in (base_names := base.get_setting_names(given)):
            raise InputError(f"`base` must be a method that learns vectors, got {base.name!r}")
        base.build_settings({name: x for name, x in given.items() if name in base_names})
        return settings.replace(base=base.name)

    @classmethod
    def defaults(cls, settings: Any, train: Any) -> dict[str, Any]:
        """Scale the default `dim`, as a larger `dim` needs more data and adds latency per item."""
        is_dense = train.nnz >= 500_000 and train.shape[1] <= 16_384 and train.shape[0] <= 500_000
        return {"dim": 256 if is_dense else 128}

    @classmethod
    def resolve_defaults(cls, settings: Any, train: Any) -> Any:
        """Resolve the defaults. The base method stops early only if `validate_every` is given."""
        resolved = METHODS[settings.base].resolve_defaults(
            super().resolve_defaults(settings, train), train
        )
        is_default = getattr(settings, "validate_every", 0) is None
        return resolved.replace(validate_every=resolved.epochs) if is_default else resolved

    @classmethod
    def needs_validation(cls, settings: Any) -> bool:
        return True

    @classmethod
    def supports_sharding(cls, settings: Any) -> bool:
        return not cls.extra_components and METHODS[settings.base].supports_sharding(settings)

    def train_ranker(
        self, datasets: Sequence[RankingDataset], features: Sequence[Feature], job: Job
    ) -> Ranker:
        """Return a ranker over `features`, trained on the queries of `datasets`."""
        return train_mlp_ranker(datasets, features, self.settings.seed, job.device)

    def _train_shared_ranker(
        self, datasets: Sequence[RankingDataset], features: Sequence[Feature], job: Job
    ) -> Ranker:
        """Train one ranker on a bounded number of queries, gathered from all distributed ranks."""
        gathered = gather_ranking_data(datasets, group := self.split.process_group)
        return group.run_on_primary(lambda: self.train_ranker(gathered, features, job))

    def _select_shared_side(
        self,
        offered: SideConfig,
        datasets: Sequence[RankingDataset],
        features: Sequence[Feature],
        job: Job,
    ) -> SideConfig:
        """Select which `offered` side features to use, on the queries of all distributed ranks."""
        if offered == SideConfig():
            return offered
        gathered = gather_ranking_data(datasets, group := self.split.process_group)
        train_ranker, backend = functools.partial(self.train_ranker, job=job), _create_backend(job)
        return group.run_on_primary(
            lambda: select_side_config(offered, gathered, features, train_ranker, backend)
        )

    def fit(self, job: Job) -> Fitted:
        if job.earlier is None:
            return self._run_first_fit(job)
        state: _RefitState = job.earlier.refit_state
        fitted = self._fit_base(self.split, dataclasses.replace(job, earlier=state.base))
        scorer, _ = self._assemble_scorer(
            self.split, fitted, state.half_lives, state.params, _create_backend(job)
        )
        if state.sequence:
            scorer = self._create_sequence_trainer(job).refit(scorer, state.sequence)
        scorer, notes = self._debias_ranker(
            dataclasses.replace(scorer, ranker=state.ranker), state, job
        )
        for note in notes:
            logger.info("%s", note)
        return dataclasses.replace(fitted, scorer=scorer)

    def _debias_ranker(
        self, scorer: TwoStageScorer, state: _RefitState, job: Job
    ) -> tuple[TwoStageScorer, list[str]]:
        """Retrain the ranker on the randomised impressions in this fit's data, if there are any."""
        if not mark_random_rows(self.split.event_log).any():
            return scorer, []
        if isinstance(scorer, NextClickScorer):
            return scorer, ["on a leave-one-out split, the random rows do not train the ranker"]
        backend, rng = _create_backend(job), np.random.default_rng(self.settings.seed)

        def create_assembler(dataset: Dataset) -> Callable[[Dataset], TwoStageScorer]:
            stage = f"random{len(dataset.event_log.items)}"
            fitted = self._fit_base(dataset, job.create_stage(stage, state.base))
            return lambda fold: self._assemble_scorer(
                fold, fitted, state.half_lives, state.params, backend
            )[0]

        train_ranker = functools.partial(self.train_ranker, job=job)
        return train_on_random_rows(
            scorer, self.split, create_assembler, train_ranker, backend, rng
        )

    def _run_first_fit(self, job: Job) -> Fitted:
        dataset, rng, backend = (
            self.split,
            np.random.default_rng(self.settings.seed),
            _create_backend(job),
        )
        fitted, half_lives, notes = self._fit_base(dataset, job), None, []
        group = dataset.process_group
        if group.size > 1 and group.is_true_on_any(has_impressions(dataset)):
            notes.append("the ranker does not use the impressions, which need a single process")
        if has_usable_times(dataset):
            ages = compute_ages(dataset.sampled_times)
            half_lives = choose_half_lives(ages, 7)[:6].astype(np.float32)
            del ages
        elif dataset.history.positives.times is not None:
            notes.append(
                "most training rows have nearly one time, as in a bulk import; recency is not used"
            )
        scorer, params = self._assemble_scorer(dataset, fitted, half_lives, None, backend)
        uses_order = self.settings.sequence and not dataset.is_intervened
        sequence, is_leave_one_out = None, dataset.split_kind == "leave-one-out"
        if is_leave_one_out and uses_order:
            scorer, sequence = self._create_sequence_trainer(job).add_components(scorer)

        eligible_count, (users, first_users) = (
            group.compute_sum(len(find_eligible_users(dataset))),
            _split_ranker_users(dataset, rng),
        )
        base_state = dataclasses.replace(fitted, scorer=None, parameters={})  # type: ignore[arg-type]
        cutoff_count = sum(eligible_count < limit for limit in _CUTOFF_USER_LIMITS) * (
            dataset.validation_is_later and not is_leave_one_out
        )
        earlier = [
            data
            for index, cutoff in enumerate(
                itertools.islice(iterate_earlier_cutoffs(dataset, rng), cutoff_count)
            )
            for data in self._build_cutoff_data(
                cutoff, half_lives, params, job.create_stage(f"cut{index}", base_state)
            )
        ]
        latest = _build_validation_data(dataset, scorer, users, backend, rng)
        if latest and not (is_leave_one_out or dataset.is_intervened):
            count = sum(len(data.users) for data in earlier + latest)
            latest += build_short_history_data(dataset, scorer, users, count, backend, rng)

        train_ranker, offered = functools.partial(self._train_shared_ranker, job=job), params.side
        side = self._select_shared_side(offered, earlier + latest, scorer.features, job)
        notes += describe_side_config(dataset, offered, side)
        if side != offered:
            features, params = scorer.features, params._replace(side=side)
            scorer = attach_side_components(scorer, dataset, side)
            earlier, latest = (
                select_columns(x, features, scorer.features) for x in (earlier, latest)
            )

        first_data = earlier + [data.select_users(first_users) for data in latest]
        ranker = final_ranker = train_ranker(first_data, scorer.features)
        if self.settings.refit and not group.is_true_on_all(np.isin(users, first_users).all()):
            final_ranker = train_ranker(earlier + latest, scorer.features)
        query_count = group.compute_sum(sum(len(data.users) for data in earlier + latest))
        notes.append(f"the ranker learnt from {query_count:,} held-out queries")
        scorer = dataclasses.replace(scorer, ranker=ranker)
        state = _RefitState(base_state, half_lives, params, final_ranker, sequence)
        if uses_order and half_lives is not None and not is_leave_one_out:
            stage = job.create_stage("visits", base_state)
            scorer, sequence = self._create_sequence_trainer(job).add_ranker(
                scorer,
                lambda x: self._fit_earlier_scorer(x, half_lives, params, stage),
                train_ranker,
            )
        if not self.settings.refit or dataset.validation is None:  # no refit follows, so debias now
            scorer, random_notes = self._debias_ranker(scorer, state, job)
            notes += random_notes
        if sequence:
            notes.append("the order of events is informative, so lists follow the last click")
        return dataclasses.replace(
            fitted,
            scorer=scorer,
            notes=(*fitted.notes, *notes),
            excluded_validation_users=first_users,
            refit_state=state._replace(sequence=sequence),
        )

    def _create_sequence_trainer(self, job: Job) -> SequenceTrainer:
        return SequenceTrainer(self.split, job, _create_backend(job), self.settings.seed)

    def _fit_earlier_scorer(
        self, dataset: Dataset, half_lives: np.ndarray | None, params: RetrievalParams, job: Job
    ) -> TwoStageScorer:
        fitted = self._fit_base(dataset, job)
        return self._assemble_scorer(dataset, fitted, half_lives, params, _create_backend(job))[0]

    def _build_cutoff_data(
        self, dataset: Dataset, half_lives: np.ndarray | None, params: RetrievalParams, job: Job
    ) -> list[RankingDataset]:
        backend, users = (
            _create_backend(job),
            sample_users(
                find_eligible_users(dataset), _CUTOFF_USER_LIMITS[0], dataset.process_group
            ),
        )
        scorer = self._fit_earlier_scorer(dataset, half_lives, params, job)
        return _build_validation_data(
            dataset, scorer, users, backend, np.random.default_rng(self.settings.seed)
        )

    def _fit_base(self, dataset: Dataset, job: Job) -> Fitted:
        method_type, values = METHODS[self.settings.base], self.settings.to_dict()
        settings = method_type.build_settings(
            {name: values[name] for name in method_type.get_setting_names(values)}
        )
        with use_seed(settings.seed, self.device):
            method = method_type(settings, dataset, self.device)
        fitted = method.fit(job)
        return dataclasses.replace(
            fitted, scorer=add_default_encoder(fitted.scorer, dataset, job.runtime)
        )

    def _assemble_scorer(
        self,
        dataset: Dataset,
        fitted: Fitted,
        half_lives: np.ndarray | None,
        params: RetrievalParams | None,
        backend: SearchBackend,
    ) -> tuple[TwoStageScorer, RetrievalParams]:
        """Return a scorer with the initial ranker, and its retrieval parameters.

        If `params` is None, the parameters are selected on validation data.
        """
        if not isinstance(base := fitted.scorer, Scorer):
            raise InputError(
                f"`base` must be a method that learns vectors, got {self.settings.base!r}"
            )
        has_repeats = dataset.preprocessing.repeats or not dataset.preprocessing.excludes_views
        statistics = ItemStatistics.from_dataset(dataset, half_lives, has_repeats)
        neighbours = ItemNeighbours.from_positives(
            dataset.history.positives, dataset.shape[1], backend, group=dataset.process_group
        )
        if params is None:
            rng = np.random.default_rng(self.settings.seed)
            segment_columns = select_segment_columns(dataset, statistics, backend, rng)
            params = select_retrieval_params(dataset, base, statistics, backend)._replace(
                side=SideConfig.from_dataset(dataset, segment_columns)
            )
        components = [
            *([RepeatRetriever(statistics)] if has_repeats else []),
            EmbeddingRetriever(base, statistics, params.popularity_weight),
            NeighbourRetriever(neighbours, statistics),
            TrendRetriever(statistics, params.trend_index),
            EmbeddingFeatures(base, statistics),
            NeighbourFeatures(neighbours, statistics),
            statistics,
            ActivityFeatures(statistics),
            *([RepeatFeatures(statistics, dataset.earlier_occurrences)] if has_repeats else []),
            *(component.fit(dataset) for component in self.extra_components),
        ]
        feature_sets = tuple(x for x in components if isinstance(x, FeatureSet))
        scorer = TwoStageScorer(
            base=base,
            statistics=statistics,
            retrievers=tuple(x for x in components if isinstance(x, Retriever)),
            feature_sets=feature_sets,
            ranker=create_initial_ranker(collect_features(feature_sets)),
            trend_index=params.trend_index,
            popularity_correction=params.popularity_correction,
        )
        scorer = attach_side_components(scorer, dataset, params.side)
        return scorer, params._replace(side=get_side_config(scorer))


def _create_backend(job: Job) -> SearchBackend:
    return SearchBackend(job.runtime.replace(device=str(job.device)))


def _build_validation_data(
    dataset: Dataset,
    scorer: TwoStageScorer,
    users: np.ndarray,
    backend: SearchBackend,
    rng: np.random.Generator,
) -> list[RankingDataset]:
    if not len(users):
        return []
    assert dataset.validation
    targets, contexts = dataset.validation.ground_truth.take_users(users), None
    if any(column.source == CONTEXT for column in get_side_config(scorer).segment_columns):
        users, targets = group_targets_by_context(dataset.validation, users)
        first_items = targets.items[targets.indptr[:-1]]
        contexts = build_held_out_contexts(dataset, dataset.validation, users, first_items)
    queries = build_validation_queries(dataset, users, backend, scorer.statistics.has_repeats)
    queries.contexts = contexts
    return [build_ranking_dataset(scorer, queries, users, targets, rng)]


def _split_ranker_users(
    dataset: Dataset, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the training users of the final ranker and of the first ranker.

    The first ranker's users are excluded from evaluation. They include a proportional share of new
    users, so that the remaining users are an unbiased sample.
    """
    eligible = rng.permutation(find_eligible_users(dataset))
    count, final_count = (
        dataset.process_group.compute_quota(x, _MAX_RANKER_USERS)
        for x in (len(eligible) * 2 // 3, len(eligible))
    )
    held_out = (
        np.flatnonzero(dataset.validation.ground_truth.count_per_user())
        if dataset.validation
        else eligible
    )
    new_users = rng.permutation(np.setdiff1d(held_out, eligible))
    first_users = np.append(
        eligible[:count], new_users[: len(new_users) * count // max(len(eligible), 1)]
    )
    return np.sort(eligible[:final_count]), np.sort(first_users)
