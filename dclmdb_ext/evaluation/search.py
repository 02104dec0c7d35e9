"""The hyperparameter search loop, with grid search and coordinate search."""

import collections
import math
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

Parameters = dict[str, Any]

# Coordinate search stops refining a parameter once its step is this close to a factor of 1.
_MIN_RELATIVE_STEP = 0.02


class SearchSpace(NamedTuple):
    choices: Mapping[str, Sequence[Any]] = {}
    ranges: Mapping[str, tuple[float, float]] = {}  # positive bounds, searched on a log scale


class Trial[C](NamedTuple):
    candidate: C
    score: float


class SearchResult[C](NamedTuple):
    trials: list[Trial[C]]

    @property
    def best(self) -> Trial[C]:
        """The trial with the highest score; the earliest one wins a tie."""
        return max(self.trials, key=lambda trial: trial.score)


class SearchStrategy[C](Protocol):
    def propose_candidate(self) -> C | None:
        """Returns the next candidate to evaluate, or None if there is none left."""

    def record_score(self, score: float) -> None:
        """Receives the score of the latest candidate."""


def run_search[C](
    strategy: SearchStrategy[C],
    objective: Callable[[C], float],
    max_trials: float = math.inf,
    timeout: float = math.inf,
    on_improvement: Callable[[Trial[C]], None] | None = None,
) -> SearchResult[C]:
    """Evaluates the candidates that `strategy` proposes, to maximise `objective`.

    Args:
        strategy: The source of candidates.
        objective: Returns a candidate's validation score, or -inf if its training failed.
        max_trials: The maximum number of calls of `objective`.
        timeout: The number of seconds after which no further trial starts.
        on_improvement: Called right after each trial that is the best so far, so that the caller
            can keep that trial's model and release the others.

    Returns:
        All trials, in order.
    """
    trials: list[Trial[C]] = []
    deadline, best_score = time.monotonic() + timeout, -math.inf
    while len(trials) < max_trials and (not trials or time.monotonic() < deadline):
        if (candidate := strategy.propose_candidate()) is None:
            break
        trials.append(trial := Trial(candidate, objective(candidate)))
        strategy.record_score(trial.score)
        if len(trials) == 1 or trial.score > best_score:
            best_score = trial.score
            if on_improvement:
                on_improvement(trial)
    return SearchResult(trials)


class GridSearch[C]:
    """Proposes each of `candidates` in order."""

    def __init__(self, candidates: Iterable[C]) -> None:
        self._candidates = iter(candidates)

    def propose_candidate(self) -> C | None:
        return next(self._candidates, None)

    def record_score(self, score: float) -> None:
        pass


class CoordinateSearch:
    """Starts at `initial`, and changes one parameter of the best candidate at a time.

    It tries every value in `space.choices` first. For `space.ranges`, a multiplicative step that
    improves the score is repeated; one that does not is reversed, and then halved in log space.
    """

    def __init__(self, space: SearchSpace, initial: Mapping[str, Any]) -> None:
        self._space = space
        self._best = {name: initial[name] for name in (*space.choices, *space.ranges)}
        self._evaluated = [self._best]
        self._scores: list[float] = []
        self._candidates = self._generate_candidates()

    def propose_candidate(self) -> Parameters | None:
        return next(self._candidates, None)

    def record_score(self, score: float) -> None:
        self._scores.append(score)

    def _generate_candidates(self) -> Iterator[Parameters]:
        yield self._best
        for name, values in self._space.choices.items():
            for value in values:
                yield from self._try_value(name, value)
        steps = collections.deque(
            (name, (low / high) ** 0.25, True) for name, (low, high) in self._space.ranges.items()
        )
        while steps:
            name, factor, may_reverse = steps.popleft()
            low, high = self._space.ranges[name]
            value = min(max(self._best[name] * factor, low), high)
            value = round(value) if isinstance(self._best[name], int) else float(f"{value:.3g}")
            has_improved = yield from self._try_value(name, value)
            if abs(factor - 1) > _MIN_RELATIVE_STEP:
                if not has_improved:
                    factor = 1 / factor if may_reverse else factor**-0.5
                steps.append((name, factor, not (has_improved or may_reverse)))

    def _try_value(self, name: str, value: Any) -> Generator[Parameters, None, bool]:
        """Yields the best candidate with `name` set to `value`, unless it was already evaluated.

        Returns whether that candidate is now the best.
        """
        if (candidate := self._best | {name: value}) in self._evaluated:
            return False
        self._evaluated.append(candidate)
        yield candidate
        if has_improved := self._scores[-1] > max(self._scores[:-1]):
            self._best = candidate
        return has_improved
