import math

from dclmdb_ext.evaluation.search import CoordinateSearch, GridSearch, SearchSpace, run_search


def test_coordinate_search_improves_each_parameter_within_its_budget():
    def compute_score(parameters):
        return -abs(math.log(parameters["lr"] / 0.2)) + (parameters["dim"] == 8)

    space = SearchSpace({"dim": [128, 8]}, {"lr": (0.025, 0.4)})
    result = run_search(CoordinateSearch(space, {"lr": 0.1, "dim": 128}), compute_score, 4)
    candidates = [(trial.candidate["dim"], trial.candidate["lr"]) for trial in result.trials]
    assert candidates == [(128, 0.1), (8, 0.1), (8, 0.05), (8, 0.2)]
    assert result.best.candidate == {"dim": 8, "lr": 0.2}


def test_unbounded_coordinate_search_terminates_without_duplicate_trials():
    space = SearchSpace({"a": [1, 2, 3]}, {"size": (2, 200)})
    strategy = CoordinateSearch(space, {"a": 2, "size": 20})
    result = run_search(strategy, lambda x: x["a"] - abs(math.log(x["size"] / 50)))
    candidates = [tuple(trial.candidate.values()) for trial in result.trials]
    assert len(set(candidates)) == len(candidates)
    assert result.best.candidate["a"] == 3 and 45 <= result.best.candidate["size"] <= 55


def test_earliest_best_trial_is_selected_and_improvements_are_reported():
    improvements = []
    scores = {"a": -math.inf, "b": 2, "c": 1, "d": 2}
    result = run_search(GridSearch(scores), scores.get, on_improvement=improvements.append)
    assert [trial.candidate for trial in improvements] == ["a", "b"]
    assert result.best == ("b", 2)


def test_expired_timeout_allows_one_trial():
    assert len(run_search(GridSearch([1, 2]), float, timeout=0).trials) == 1
