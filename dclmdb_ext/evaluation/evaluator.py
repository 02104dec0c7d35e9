"""Evaluates a scorer on a held-out split part by ranking all items.

No other module in this package calls a scorer.
"""

import collections
import functools
from collections.abc import Mapping, Sequence

import numpy as np

from dclmdb_ext.config.runtime import RuntimeSettings
from dclmdb_ext.data.contexts import build_held_out_contexts
from dclmdb_ext.data.dataset import Dataset, HeldOut
from dclmdb_ext.data.history import UserHistory
from dclmdb_ext.evaluation.list_evaluator import ListEvaluator
from dclmdb_ext.evaluation.result import EvaluationResult
from dclmdb_ext.model.base_scorer import BaseScorer, Dial
from dclmdb_ext.model.queries import QueryBatch
from dclmdb_ext.model.vector_index import SearchBackend
from dclmdb_ext.ranking.blocks import rank_in_blocks
from dclmdb_ext.runtime.process_group import SINGLE_PROCESS, ProcessGroup

_SWEEP_OFFSETS = (-1, -0.6, -0.3, 0, 0.3, 0.6, 1)
_CURVE_METRICS = ("recall", "ndcg", "balanced_recall", "coverage", "mean_popularity")


class Evaluator(ListEvaluator):
    """Ranks all items for held-out users, as a model trained on `dataset` would serve them."""

    def __init__(self, dataset: Dataset, held_out: HeldOut, runtime: RuntimeSettings) -> None:
        super().__init__(held_out, dataset.history.positives, dataset.process_group)
        self._history, self._runtime = (
            UserHistory(dataset.history.positives, held_out.excluded_items),
            runtime,
        )
        self._event_log = dataset.event_log
        self._build_contexts = functools.partial(build_held_out_contexts, dataset, held_out)
        # In a temporal split, a user with no training positive gets the cold-start list.
        self._is_cold_user = ~self.is_known & dataset.is_temporal

    def create_backend(self) -> SearchBackend:
        """Returns a backend for `rank_items`. It keeps the vector indexes of one scorer."""
        return SearchBackend(self._runtime)

    def rank_items(
        self,
        scorer: BaseScorer,
        backend: SearchBackend,
        users: np.ndarray,
        dials: Sequence[Dial],
        k: int,
    ) -> np.ndarray:
        """Computes the top k items at several dials in one pass.

        Args:
            scorer: The trained scorer.
            backend: The result of `create_backend()`.
            users: User indices.
            dials: The popularity penalties.
            k: The list length, which is capped at the number of items.

        Returns:
            Item indices of shape [dials, users, k], padded with -1.
        """
        k, is_cold = min(k, scorer.item_count), self._is_cold_user[users]
        lists = np.empty((len(dials), len(users), k), np.int32)
        if not is_cold.all():
            biases = np.stack([scorer.compute_bias(dial) for dial in dials])
            queries = QueryBatch.from_users(
                backend, users[~is_cold], self._history, self._event_log
            )
            queries.contexts = self._build_contexts(users[~is_cold])
            lists[:, ~is_cold] = rank_in_blocks(scorer, queries, k, biases).items
        if is_cold.any():
            lists[:, is_cold] = self._rank_for_cold_users(scorer, users[is_cold], k)
        return lists

    def _rank_for_cold_users(self, scorer: BaseScorer, users: np.ndarray, k: int) -> np.ndarray:
        prior, names = scorer.compute_cold_user_scores(), scorer.context_names
        if not names or (contexts := self._build_contexts(users)) is None:
            return self.rank_by_item_scores(prior, users, k)
        lists, groups = np.empty((len(users), k), np.int32), collections.defaultdict(list)
        for row, context in enumerate(contexts):
            groups[tuple(context.get(name, "") for name in names)].append(row)
        for rows in groups.values():
            scores = sum(scorer.compute_cold_user_terms(contexts[rows[0]]).values(), prior)
            lists[rows] = self.rank_by_item_scores(scores, users[rows], k)
        return lists

    def evaluate_scorer(
        self,
        scorer: BaseScorer,
        dial: Dial,
        users: np.ndarray,
        cutoffs: Sequence[int],
        with_iou: bool = True,
    ) -> EvaluationResult:
        """Computes every metric of a scorer at one dial.

        Args:
            scorer: The trained scorer.
            dial: The popularity penalty.
            users: A sorted subset of `self.users`.
            cutoffs: The list lengths.
            with_iou: Whether to compute the overlap with the most popular items.

        Returns:
            The per-user and aggregate metrics.
        """
        backend = self.create_backend()

        def get_lists(batch: np.ndarray) -> np.ndarray:
            return self.rank_items(scorer, backend, batch, [dial], max(cutoffs))[0]

        return self.evaluate_lists(get_lists, users, cutoffs, with_iou)

    def sweep_dials(
        self,
        scorer: BaseScorer,
        dials: Sequence[Dial],
        users: np.ndarray,
        cutoffs: Sequence[int] = (20,),
    ) -> dict[float, EvaluationResult]:
        """Computes every metric but IOU at each of several dials.

        Args:
            scorer: The trained scorer.
            dials: The popularity penalties.
            users: A sorted subset of `self.users`, small enough to rank at once.
            cutoffs: The list lengths.

        Returns:
            The metrics, keyed by each dial's gamma.
        """

        def evaluate_dial(lists: np.ndarray) -> EvaluationResult:
            return self.evaluate_lists(
                lambda batch: lists[users.searchsorted(batch)], users, cutoffs, with_iou=False
            )

        all_lists = self.rank_items(scorer, self.create_backend(), users, dials, max(cutoffs))
        return {x.gamma: evaluate_dial(lists) for x, lists in zip(dials, all_lists, strict=True)}


def build_dial_curve(
    sweep: Mapping[float, EvaluationResult], average: str = "held-out", k: int = 20
) -> list[dict[str, float]]:
    """Converts a dial sweep to the points of an accuracy-popularity curve.

    Args:
        sweep: The metrics at each dial.
        average: "held-out" or "all".
        k: The cutoff.

    Returns:
        One point per dial, with "dial" and each metric's name without its cutoff.
    """
    summaries = {dial: result.compute_summary(average) for dial, result in sweep.items()}
    return [
        {"dial": dial} | {name: metrics[f"{name}@{k}"] or 0.0 for name in _CURVE_METRICS}
        for dial, metrics in summaries.items()
    ]


def sample_users(
    users: np.ndarray, max_count: int, group: ProcessGroup = SINGLE_PROCESS
) -> np.ndarray:
    """Samples at most `max_count` of `users` across all ranks, and returns this rank's share.

    The seed is fixed, so all models share the sample.
    """
    if len(users) <= (max_count := group.compute_quota(len(users), max_count)):
        return users
    return np.sort(np.random.default_rng(0).permutation(users)[:max_count])


def build_dial_sweep(dial: Dial) -> list[Dial]:
    """Returns seven dials in ascending order, centred on `dial`."""
    return [
        dial._replace(gamma=round(dial.gamma + offset, 6)) if offset else dial
        for offset in _SWEEP_OFFSETS
    ]
