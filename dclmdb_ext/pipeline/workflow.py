"""The order of fitting, refitting and testing, which every command shares."""

import logging

from dclmdb_ext.config.runtime import RuntimeSettings
from dclmdb_ext.data.dataset import Dataset, HeldOut
from dclmdb_ext.data.split import Split
from dclmdb_ext.data.splitting import Part
from dclmdb_ext.evaluation.evaluator import Evaluator
from dclmdb_ext.methods import Job
from dclmdb_ext.pipeline.method_run import LAST_TRAINING_PART, MethodRun

logger = logging.getLogger(__name__)


class FitWorkflow:
    """Fits method runs on successive split parts, never evaluating on a part used in training.

    Attributes:
        dataset: The data of the latest fit.
        test_part: The test part, once `refit_for_test` has run.
        tested_part: The last part that is trained on before the test.
        final_part: The last part that the saved model is trained on.
    """

    dataset: Dataset
    test_part: HeldOut | None = None

    def __init__(self, split: Split, job: Job, refit: bool, log_refits: bool = False) -> None:
        self.split, self._job, self._log_refits = split, job, log_refits
        self._part = LAST_TRAINING_PART

        def find_last_part(limit: Part) -> Part:
            parts = (part for part in Part if refit and part <= limit and split.sizes[part])
            return max([LAST_TRAINING_PART, *parts])

        # A temporal or user-supplied test part comes after all the other parts.
        is_test_last = split.test_is_given or split.is_temporal
        self.tested_part = find_last_part(Part.VALIDATION if is_test_last else LAST_TRAINING_PART)
        self.final_part = find_last_part(Part.VALIDATION if split.test_is_given else Part.TEST)

    def fit_runs(self, *runs: MethodRun, dataset: Dataset | None = None) -> Evaluator | None:
        """Fit on the training part, and return the evaluator of the validation part, if any.

        `dataset` is that part, if the caller has already built it.
        """
        self.dataset = dataset or self.split.build_dataset(LAST_TRAINING_PART, validated=True)
        for run in runs:
            run.fit(self.dataset)
        held_out = self.dataset.validation
        return held_out and Evaluator(self.dataset, held_out, self._evaluation_runtime)

    def fit_on_final_parts(self, run: MethodRun) -> None:
        """Train on the final parts in one fit, for a run with no hyperparameters to select."""
        self.dataset, self._part = self.split.build_dataset(self.final_part), self.final_part
        run.fit(self.dataset, self.final_part)

    def refit_for_test(self, *runs: MethodRun) -> Evaluator | None:
        """Refit on all parts before the test part, and return the test evaluator, if any."""
        self._refit_runs(runs, self.tested_part, "the test")
        held_out = self.split.build_held_out(Part.TEST, self._part, self.dataset.history)
        self.test_part = held_out
        return held_out and Evaluator(self.dataset, held_out, self._evaluation_runtime)

    def refit_on_final_parts(self, run: MethodRun) -> None:
        """Refit on all parts up to `final_part`, to produce the saved model."""
        self._refit_runs((run,), self.final_part, "the saved model")

    def _refit_runs(self, runs: tuple[MethodRun, ...], part: Part, purpose: str) -> None:
        if part <= self._part:
            return
        if self._log_refits:
            logger.info("Learning again with the %s part, for %s.", part.name.lower(), purpose)
        for run in runs:
            run.validator = None  # releases the previous dataset, which the validator references
        del self.dataset
        self.dataset, self._part = self.split.build_dataset(part), part
        for run in runs:
            run.refit(self.dataset, part)

    @property
    def _evaluation_runtime(self) -> RuntimeSettings:
        return self._job.runtime.replace(device=str(self._job.device))
