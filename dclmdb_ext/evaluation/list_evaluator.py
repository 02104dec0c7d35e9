"""Computes all metrics of ranked lists, independently of the model that produced them."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dclmdb_ext.data.dataset import HeldOut
from dclmdb_ext.data.interactions import InteractionMatrix, count_occurrences
from dclmdb_ext.data.splitting import compute_inverse_popularity_weights
from dclmdb_ext.evaluation import diversity
from dclmdb_ext.evaluation.metrics import (
    ACCURACY_METRICS,
    Hits,
    Metrics,
    compute_exposure_metrics,
    compute_iou,
    find_ranks,
)
from dclmdb_ext.evaluation.result import EvaluationResult
from dclmdb_ext.retrieval.popularity import select_top_unexcluded
from dclmdb_ext.runtime.process_group import SINGLE_PROCESS, ProcessGroup

MAX_BATCH_ENTRIES = 2**21  # the number of list entries in memory at once


class ListEvaluator:
    """Evaluates lists on a held-out split part, using statistics of the training data.

    Attributes:
        users: The indices of the users with a held-out item.
        is_known: Whether each user has a training positive, with shape [all users].
        popularity: The number of training positives of each item, with shape [items].
        item_weights: The weights for balanced recall, or None without training data.
        process_group: The ranks. Each evaluates its own users, and all get the combined metrics.
    """

    def __init__(
        self,
        held_out: HeldOut,
        train: InteractionMatrix | None,
        group: ProcessGroup = SINGLE_PROCESS,
    ) -> None:
        """If `train` is None, IOU, diversity and balanced recall are omitted."""
        self.held_out, self.ground_truth = held_out, held_out.ground_truth
        self.process_group = group
        user_count, item_count = self.ground_truth.user_count, held_out.item_count
        self.users = np.flatnonzero(self.ground_truth.count_per_user())
        self._train, self.is_known = train, np.ones(user_count, bool)
        self.popularity, self.item_weights = np.zeros(item_count, np.float32), None
        if train is not None:
            self.is_known = train.pad_users(user_count).count_per_user() > 0
            self.popularity = group.compute_sum(train.count_per_item(item_count)).astype(np.float32)
            held_out_counts = group.compute_sum(self.ground_truth.count_per_item(item_count))
            total_counts = self.popularity + held_out_counts
            self.item_weights = compute_inverse_popularity_weights(total_counts)

    @functools.cached_property
    def _item_users(self) -> Any:
        assert self._train is not None
        return diversity.build_item_user_matrix(
            self._train, self.held_out.item_count, self.process_group
        )

    def evaluate_lists(
        self,
        get_lists: Callable[[np.ndarray], np.ndarray],
        users: np.ndarray,
        cutoffs: Sequence[int],
        with_iou: bool = True,
    ) -> EvaluationResult:
        """Computes every metric, in batches of users.

        Args:
            get_lists: Maps a batch of user indices to item indices of shape
                [batch, at most max(cutoffs)], padded with -1.
            users: A sorted subset of `self.users`, non-empty on at least one rank.
            cutoffs: The list lengths.
            with_iou: Whether to compute the overlap with the most popular items, and diversity.

        Returns:
            The metrics, with names such as "ndcg@20".
        """
        item_count, max_k = self.held_out.item_count, min(max(cutoffs), self.held_out.item_count)
        user_values, item_group_recalls = (
            collections.defaultdict(list),
            collections.defaultdict(list),
        )
        exposure_counts, hit_counts = np.zeros((2, len(cutoffs), item_count), np.int64)
        relevant_counts = np.zeros(item_count, np.int64)
        item_groups = {"known": self.popularity > 0, "new": self.popularity == 0}
        batch_size = max(MAX_BATCH_ENTRIES // max_k, 1)
        process_group = self.process_group
        is_known = process_group.concatenate(self.is_known[users])
        sampled_lists, stride = [], (len(is_known) - 1) // diversity.MAX_LIST_COUNT + 1
        for start in range(0, len(users), batch_size):
            batch = users[start : start + batch_size]
            lists, ground_truth = get_lists(batch), self.ground_truth.take_users(batch)
            ranks = find_ranks(lists, ground_truth)
            has_iou = with_iou and self.item_weights is not None
            popular = self.rank_by_item_scores(self.popularity, batch, max_k) if has_iou else None
            if has_iou:
                sample = lists[-start % stride :: stride, :max_k]
                sampled_lists.append(
                    np.pad(sample, [(0, 0), (0, max_k - sample.shape[1])], constant_values=-1)
                )
            relevant_counts += ground_truth.count_per_item(item_count)
            for index, k in enumerate(cutoffs):
                hits, top_k = Hits(ranks, ground_truth, k, self.item_weights), lists[:, :k]
                for name, compute_metric in ACCURACY_METRICS.items():
                    if (values := compute_metric(hits)) is not None:
                        user_values[f"{name}@{k}"].append(values)
                if popular is not None:
                    user_values[f"iou@{k}"].append(compute_iou(top_k, popular[:, :k]))
                for group, mask in item_groups.items():
                    recalls = hits.compute_subset_recall(mask)
                    item_group_recalls[f"{group}_item_recall@{k}"].append(recalls)
                exposure_counts[index] += count_occurrences(top_k[top_k >= 0], item_count)
                hit_counts[index] += count_occurrences(hits.items, item_count)

        exposure_counts, hit_counts, relevant_counts = map(
            process_group.compute_sum, (exposure_counts, hit_counts, relevant_counts)
        )
        sampled_lists = [x for batches in process_group.all_gather(sampled_lists) for x in batches]
        aggregates: Metrics = {
            "users": len(is_known),
            "known_users": int(is_known.sum()),
            "new_users": int((~is_known).sum()),
            "cold_share": float(relevant_counts[item_groups["new"]].sum() / relevant_counts.sum()),
        }
        for index, k in enumerate(cutoffs):
            exposure = compute_exposure_metrics(
                exposure_counts[index], hit_counts[index], relevant_counts, self.popularity
            )
            aggregates |= {f"{name}@{k}": value for name, value in exposure.items()}
            if sampled_lists:
                aggregates[f"diversity@{k}"] = diversity.compute_intra_list_diversity(
                    np.concatenate(sampled_lists)[:, :k], self._item_users
                )
        for name, recalls in self._gather_batches(item_group_recalls).items():
            aggregates[name] = float(recalls.mean()) if len(recalls) else None
        user_count, held_out_count = map(
            process_group.compute_sum, (len(self.is_known), len(self.users))
        )
        population_size = user_count * len(is_known) / held_out_count
        per_user = self._gather_batches(user_values)
        return EvaluationResult(per_user, aggregates, is_known, population_size)

    def _gather_batches(self, batches: dict[str, list[np.ndarray]]) -> dict[str, np.ndarray]:
        """Concatenates each key's `batches` over all ranks. A rank without users has no keys."""
        by_rank = list(filter(None, self.process_group.all_gather(batches)))
        return {
            name: np.concatenate([x for own in by_rank for x in own[name]]) for name in by_rank[0]
        }

    def rank_by_item_scores(self, scores: np.ndarray, users: np.ndarray, k: int) -> np.ndarray:
        """Returns each user's top k non-excluded items by `scores`, with shape [users, k]."""
        _, items = select_top_unexcluded(scores, self.held_out.excluded_items.take_users(users), k)
        return items
