"""Learning-rate schedules and early stopping, as functions of the validation scores so far."""

import math
from collections.abc import Sequence

from dclmdb_ext.config.fitting import EpochSettings

EpochRecords = list[dict[str, float]]


class Schedule:
    """Decays the learning rate linearly to zero."""

    def __init__(self, settings: EpochSettings) -> None:
        self._settings, self.epochs = settings, settings.epochs

    def prepare_refit(self, records: EpochRecords) -> None:
        """Shortens the schedule so that its learning rates sum to about those of a first fit.

        Args:
            records: The first fit's records, up to its best epoch.
        """
        self.epochs = math.ceil(len(records) * (2 - len(records) / self.epochs))

    def compute_learning_rates(
        self, epoch: int, step_count: int, scores: Sequence[float]
    ) -> list[float]:
        """Computes the learning rates of one epoch.

        Args:
            epoch: The epoch, counting from 0.
            step_count: The number of steps per epoch.
            scores: The validation scores so far.

        Returns:
            One learning rate per step.
        """
        total, start = self.epochs * step_count, epoch * step_count
        steps = range(start, start + step_count)
        return [self._settings.lr * (total - step) / total for step in steps]

    def should_stop(self, scores: Sequence[float]) -> bool:
        """Returns whether the last `patience` validation scores brought no improvement."""
        return len(scores) - 1 - scores.index(max(scores)) >= self._settings.patience


class PlateauSchedule(Schedule):
    """Divides the learning rate by 10 after `patience` validations without improvement.

    At the minimum learning rate, training stops after `_FINAL_PATIENCE` more such validations.
    """

    _MIN_LR, _FINAL_PATIENCE = 1e-4, 3
    _refit_learning_rates: Sequence[float] = ()

    def prepare_refit(self, records: EpochRecords) -> None:
        self.epochs = len(records)
        self._refit_learning_rates = [record["lr"] for record in records]

    def _replay_scores(self, scores: Sequence[float]) -> tuple[float, int]:
        """Returns the current learning rate and the number of validations without improvement."""
        lr, best, stale_count = self._settings.lr, -math.inf, 0
        for score in scores:
            best, stale_count = (score, 0) if score > best else (best, stale_count + 1)
            if stale_count >= self._settings.patience and lr > self._MIN_LR:
                lr, stale_count = max(round(lr / 10, 12), self._MIN_LR), 0
        return lr, stale_count

    def compute_learning_rates(
        self, epoch: int, step_count: int, scores: Sequence[float]
    ) -> list[float]:
        if self._refit_learning_rates:
            return [self._refit_learning_rates[epoch]] * step_count
        lr, _ = self._replay_scores(scores)
        return [lr] * step_count

    def should_stop(self, scores: Sequence[float]) -> bool:
        lr, stale_count = self._replay_scores(scores)
        return lr <= self._MIN_LR and stale_count >= self._FINAL_PATIENCE
