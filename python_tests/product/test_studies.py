"""The commands `compare`, `tune` and `analyze`."""

import collections
import json
import re
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import scipy.stats
from processes import read_metrics, run_command
from samples import write_log

from dclmdb_ext import analyze, compare, train, tune
from dclmdb_ext.experiments import code_digest
from dclmdb_ext.experiments.comparison import ComparisonRow
from dclmdb_ext.experiments.comparison_statistics import apply_holm_correction, build_records
from dclmdb_ext.experiments.popularity_analysis import analyze_popularity
from dclmdb_ext.experiments.run_cache import RunCache, RunResult
from dclmdb_ext.methods import METHODS, find_method


@pytest.fixture
def data_flags(tmp_path):
    return ["--data", str(write_log(tmp_path / "log.csv")), "--out", str(tmp_path)]


@pytest.fixture
def flags(data_flags):
    settings = "--dim 8 --epochs 3 --no-progress --seeds 2"
    methods = "--methods bpr bpr-pnsm dclmdb:beta=0.01 cause"
    return [*data_flags, *settings.split(), *methods.split()]


@pytest.fixture
def _skip_charts(monkeypatch):
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)


@pytest.fixture
def package_copy(tmp_path, monkeypatch):
    """A source tree that the cache hashes instead of the real package."""
    root = tmp_path / "clone"
    for name in ("package/methods/ranker.py", "csrc/cpu/kernel.cpp", "package/lib/cpu.so"):
        (root / name).parent.mkdir(parents=True)
        (root / name).write_text("1")
    monkeypatch.setattr(code_digest, "PACKAGE_DIRECTORY", root / "package")
    monkeypatch.setattr(code_digest, "find_build_directory", lambda: root / "package/lib")
    return root


def read_table(directory):
    return pd.read_csv(directory / "table.csv").set_index("method")


def count_cached_runs(directory):
    return len(list((directory / "cells").iterdir()))


def test_interrupted_comparison_resumes_from_its_cache(flags, tmp_path, monkeypatch, capsys):
    runs, train_and_test = [], RunCache._train_and_test

    def interrupt_fourth_run(cache, method, settings):
        runs.append(settings)
        if len(runs) == 4:
            raise KeyboardInterrupt
        return train_and_test(cache, method, settings)

    monkeypatch.setattr(RunCache, "_train_and_test", interrupt_fourth_run)
    flags += ["--split", "intervened", "--l2-factors", "1", "1000"]
    assert (compare.main(flags), compare.main(flags)) == (130, 0)
    assert len(runs) == 4 * 3 + 1
    table = read_table(tmp_path)
    assert (table["l2"] < 1).all()  # validation rejected the L2 factor of 1000
    assert table["imp@20"]["cause"] == pytest.approx(
        table["recall@20"]["cause"] / table["recall@20"]["bpr"] - 1
    )
    assert {settings.beta for settings in runs if settings.method == "dclmdb"} == {0.01}
    expected = f"{table['ndcg@50']['bpr']:.4f}"
    assert expected in capsys.readouterr().out
    assert all(expected in (tmp_path / name).read_text() for name in ("table.md", "table.tex"))
    assert all((tmp_path / f"{name}.png").stat().st_size for name in ("iou", "iou_ablations"))


def test_share_study_skips_cause_at_share_zero(flags, tmp_path):
    assert compare.main([*flags, "--shares", "0", "0.2", "--seeds", "1", "--trials", "1"]) == 0
    assert [len(read_table(tmp_path / f"share-{share}")) for share in (0, 0.2)] == [3, 4]
    assert (tmp_path / "intervened_share.png").stat().st_size


def test_holm_correction_matches_reference_values():
    assert apply_holm_correction([0.04, 0.01, 0.03, 0.6]) == pytest.approx([0.09, 0.04, 0.09, 0.6])


def build_rows(recalls_by_label, is_known):
    rows = []
    for label, recalls in recalls_by_label.items():
        means = {"all": collections.defaultdict(np.array(recalls).mean)}
        names = ["recall@20", "ndcg@20", "recall@20 at dial 0"]
        per_user = dict.fromkeys(names, np.array(recalls)) | {"is_known": np.array(is_known)}
        result = RunResult({}, 0, 0, means, means, {}, 1, {}, per_user)
        rows.append(ComparisonRow(label, "mf", [result], "all"))
    return rows


def test_paired_tests_compare_with_best_other_row_and_control():
    recalls = {
        "bpr": [0.1, 0.2, 0.0, 0.1],
        "bpr-pnsm": [0.3, 0.3, 0.2, 0.4],
        "x": [0.5, 0.4, 0.5, 0.6],
    }
    records = build_records(build_rows(recalls, [1] * 4), [20])
    assert [record["rival"] for record in records] == ["x", "x", "bpr-pnsm"]
    pairs = [("bpr", "bpr-pnsm"), ("bpr", "x"), ("bpr-pnsm", "x")]
    p_values = [scipy.stats.ttest_rel(recalls[a], recalls[b]).pvalue for a, b in pairs]
    actual = [records[0]["p_control"], records[0]["p_rival"], records[2]["p_rival"]]
    assert actual == pytest.approx(apply_holm_correction(p_values), rel=1e-4)
    assert records[1]["p_control"] is None
    low, gain, high = (records[2][f"recall@20 gain{suffix}"] for suffix in (" low", "", " high"))
    assert 0.2 <= low < gain == pytest.approx(0.4) and gain < high <= 0.5


def test_known_users_have_separate_significance_test():
    recalls = {"popular": [0.1, 0.2, 0.1] + [0.9] * 30, "x": [0.5, 0.62, 0.51] + [0.3] * 30}
    records = build_records(build_rows(recalls, [1] * 3 + [0] * 30), [20])
    assert [(x["wins"], x["known wins"]) for x in records] == [(True, False), (False, True)]


@pytest.mark.usefixtures("_skip_charts")
def test_known_and_new_users_are_reported_separately(flags, tmp_path, capsys):
    # The log is ordered by user, so its last 20% contains cold-start users. Some rows of the first
    # users are moved to the end, so that the test set also has known users.
    log = pd.read_csv(tmp_path / "log.csv")
    log["time"] = np.where((log.index < 130) & (log.index % 4 == 0), len(log), log.index)
    log.to_csv(tmp_path / "log.csv", index=False)
    is_test = log["time"] >= log["time"].quantile(0.8)
    known_count = log["user"][is_test].drop_duplicates().isin(log["user"][~is_test]).sum()
    assert compare.main([*flags, *"--methods popular bpr --split time --trials 1".split()]) == 0

    row = read_table(tmp_path).loc["bpr"]
    assert row["known users"] == known_count < row["new users"]
    total = sum(row[f"{group} users"] * row[f"{group} ndcg@20"] for group in ("known", "new"))
    assert total / (row["known users"] + row["new users"]) == pytest.approx(row["ndcg@20"])
    texts = [(tmp_path / name).read_text() for name in ("table.md", "table.tex")]
    for text in (capsys.readouterr().out, *texts):
        assert f"{known_count} are known and {row['new users']} are new" in text
        assert all(f"{row[f'{group} ndcg@20']:.4f}" in text for group in ("known", "new"))


@pytest.mark.usefixtures("_skip_charts")
def test_k_sets_cutoffs_of_every_table(data_flags, tmp_path, capsys):
    flags = data_flags + "--methods popular itemknn --seeds 1".split()
    assert compare.main(flags) == 0
    assert "known" not in capsys.readouterr().out
    assert compare.main([*flags, "--k", "10"]) == 0
    assert count_cached_runs(tmp_path) == 2
    texts = [(tmp_path / f"table.{suffix}").read_text() for suffix in ("md", "tex", "csv")]
    for text in (capsys.readouterr().out, *texts):
        assert set(re.findall(r"@(\d+)", text)) == {"10"}

    assert compare.main([*flags, "--k", "7", "10"]) == 0
    data = ["--data", tmp_path / "log.csv", "--out", tmp_path / "run"]
    assert run_command(train, *data, *"--method itemknn --goal both --k 7".split()) == 0
    row, expected = read_table(tmp_path).loc["itemknn"], read_metrics(tmp_path / "run")["test"]
    assert row["ndcg@7 low"] < row["ndcg@7"] == pytest.approx(expected["ndcg@7"])
    assert compare.main([*flags, "--k", "0"]) == 2


@pytest.mark.usefixtures("_skip_charts")
def test_compared_methods_share_goal_and_keep_default_backbone(flags, tmp_path):
    assert compare.main([*flags, *"--methods blend simgcl --seeds 1 --trials 1".split()]) == 0
    table = read_table(tmp_path)
    assert [json.loads(row)["goal"] for row in table["settings"]] == ["both", "both"]
    assert table["backbone"].tolist() == ["mf", "lightgcn"]


@pytest.mark.usefixtures("_skip_charts")
def test_comparison_accepts_randomised_training_and_test_files(flags, tmp_path, capsys):
    log = pd.read_csv(tmp_path / "log.csv").drop(columns="time")
    for name, rows in {"log": log.index % 5 > 1, "intervened": log.index % 5 == 1}.items():
        log[rows].to_csv(tmp_path / f"{name}.csv")
    log[::5].to_csv(tmp_path / "test.csv")
    flags += [f"--{name}={tmp_path / name}.csv" for name in ("intervened", "test")]
    assert compare.main([*flags, *"--methods cause --seeds 1 --trials 3".split()]) == 0
    stderr = capsys.readouterr().err
    assert f"{len(log[::5])} test interactions" in stderr
    assert re.findall(r"tie ([\d.]+)", stderr) == ["0.01", "10.0", "100.0"]


def test_compared_methods_have_equal_budget_and_selected_dial(flags, tmp_path, capsys):
    flags += "--split intervened --seeds 1 --trials 3 --beta 0.1".split()
    flags += "--methods bpr dclmdb:pnsm_pool=5 softmax popular".split()
    assert compare.main(flags) == 0
    assert "Each row had 3 trials" in capsys.readouterr().out
    table = read_table(tmp_path)
    assert table["trials"].tolist() == [3, 3, 3, 1]
    assert all(json.loads(row)["dial"] == "auto" for row in table["settings"])
    assert ((table["dial"] == 0) == (table["ndcg@20"] == table["ndcg@20 at dial 0"])).all()
    assert (table["ndcg@20 low"] < table["ndcg@20"]).all()
    assert (tmp_path / "coverage.png").stat().st_size
    latex = (tmp_path / "table.tex").read_text()
    for text in (r"pnsm\_pool", r"\toprule", rf"\bfseries {table['hr@20'].max():.4f}"):
        assert text in latex
    if shutil.which("pdflatex"):
        page = r"\documentclass{article}\usepackage{booktabs}"
        page += r"\begin{document}\input{table}\end{document}"
        subprocess.run(
            ["pdflatex", "-halt-on-error", page], cwd=tmp_path, check=True, capture_output=True
        )
    assert compare.main([*flags, "--candidates", "9", "--methods", "bpr"]) == 2


@pytest.mark.usefixtures("_skip_charts")
def test_any_change_to_package_invalidates_cached_runs(data_flags, tmp_path, package_copy):
    flags = data_flags + "--methods popular --seeds 1".split()
    assert compare.main(flags) == compare.main(flags) == 0
    assert count_cached_runs(tmp_path) == 1
    for change_count, path in enumerate(sorted(package_copy.rglob("*.*")), 1):
        path.write_text("2")
        assert compare.main(flags) == 0
        assert count_cached_runs(tmp_path) == 1 + change_count
    assert change_count == 3


@pytest.mark.usefixtures("_skip_charts")
def test_corrupted_cached_run_is_retrained(data_flags, tmp_path):
    flags = data_flags + "--methods popular --seeds 1".split()
    assert compare.main(flags) == 0
    expected = read_table(tmp_path)["ndcg@20"]
    next((tmp_path / "cells").iterdir()).write_bytes(b"damaged")
    assert compare.main(flags) == 0
    assert read_table(tmp_path)["ndcg@20"].equals(expected)


@pytest.mark.usefixtures("_skip_charts")
def test_changed_notebook_helper_invalidates_cached_runs(flags, tmp_path):
    source = """
from dclmdb_ext.methods import Method, register
def get_sign():
    return SIGN
@register
class Mine(Method):
    def loss(self, batch, rows):
        positive, negatives = rows[0].scores()
        return (negatives - get_sign() * positive[:, None]).sigmoid().sum()
"""
    for sign in (1, 1, -1):
        exec(source, {"SIGN": sign, "__name__": "notebook"})
        assert compare.main([*flags, *"--methods Mine --seeds 1 --trials 1".split()]) == 0
    assert count_cached_runs(tmp_path) == 2


def test_plugin_digest_covers_local_imports_of_custom_base(tmp_path, monkeypatch):
    (tmp_path / "helpers").mkdir()
    sources = {
        "custom_base.py": "from dclmdb_ext.methods.bpr import BPR\nimport helpers.loss\n"
        "class Custom(BPR): pass",
        "helpers/loss.py": "def get_scale():\n    from . import constants",
        "helpers/constants.py": "SCALE = 1",
        "unrelated.py": "",
    }
    for name, source in sources.items():
        (tmp_path / name).write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    blend = METHODS["blend"]
    settings = blend.build_settings({"base": find_method("custom_base:Custom").name})
    digests = [code_digest.compute_plugin_digest(blend, settings)]
    for name, source in sources.items():
        (tmp_path / name).write_text(source + "\nCHANGED = True")
        digests.append(code_digest.compute_plugin_digest(blend, settings))
    for name in ("custom_base", "helpers", "helpers.loss"):
        del sys.modules[name]
    assert len(set(digests)) == 4 and digests[-1] == digests[-2]


def test_stage_shares_match_reference_values():
    log = pd.DataFrame(
        {"item": list("aabaaabba"), "rating": [5, 1, 5, 5, 5, 2, 5, 5, 1], "time": range(9)}
    )
    analysis = analyze_popularity(log.sample(frac=1, random_state=0), 3, 1, None)
    assert analysis.top_rating_shares["a"].tolist() == pytest.approx([1 / 2, 1, 0])
    assert analysis.interaction_shares["a"].tolist() == pytest.approx([2 / 3, 1, 1 / 3])
    assert analysis.compute_correlations()["a"] == pytest.approx(1)


def test_analyze_saves_its_charts_and_requires_times(data_flags, tmp_path, capsys):
    flags = [*data_flags, "--stages", "4", "--items", "3"]
    assert analyze.main(flags) == 0
    assert len(pd.read_csv(tmp_path / "stages.csv")) == 12
    chart_names = {path.stem for path in tmp_path.glob("*.png")}
    assert chart_names == {"stages", "correlations", "popularity"}
    assert analyze.main([*flags, "--time-column", "none"]) == 2
    assert "--time-column" in capsys.readouterr().err


@pytest.fixture
def tune_flags(tmp_path):
    log = write_log(tmp_path / "my log.csv")
    return ["--data", log, "--out", tmp_path, *"--dim 8 --epochs 4 --lr=0.03".split()]


def test_tune_resumes_and_prints_command_that_trains_best_trial(tune_flags, tmp_path, capsys):
    flags = [*tune_flags, "--method=dclmdb"]
    assert run_command(tune, *flags, "--trials", 2) == run_command(tune, *flags, "--trials", 5) == 0
    output = capsys.readouterr()
    assert re.findall(r"trial (\d+):", output.err) == list("12345")
    assert " lr " not in output.err
    assert run_command(tune, *flags, "--trials", 99, "--minutes", 1e-9) == 0
    assert capsys.readouterr().err.count("trial ") <= 1
    assert run_command(tune, *flags, "--seed", 1) == run_command(tune, *flags, "--dim", 4) == 2
    assert "dim=8, not 4" in capsys.readouterr().err

    best_flags = shlex.split(output.out.splitlines()[-1])[3:]
    assert run_command(train, *best_flags, "--out", tmp_path / "best") == 0
    best_score = read_metrics(tmp_path / "best")["validation_score"]
    assert f"the best validation score is {best_score:.4f}" in output.err


def test_tune_resumes_after_being_killed_during_any_write(tune_flags, tmp_path, capsys):
    flags = [*tune_flags, *"--method bpr --epochs 1 --trials 2".split()]
    assert run_command(tune, *flags) == 0
    first_trial = re.search("trial 1: .*", capsys.readouterr().err)[0]
    journal = tmp_path / "trials.log"
    lines = journal.read_bytes().splitlines(keepends=True)
    for index, line in enumerate(lines):
        intact = b"".join(lines[:index])
        finished_count = intact.count(b'"state":1')
        # After a power failure, the unflushed end of a file can read as zeros.
        journal.write_bytes(intact + [line[:5], line[:-1], bytes(64)][index % 3])
        (tmp_path / "trials.log.lock").symlink_to("missing")
        assert run_command(tune, *flags) == 0
        stderr = capsys.readouterr().err
        assert re.findall(r"trial (\d+):", stderr) == list("12")[finished_count:]
        assert finished_count or first_trial in stderr
    assert finished_count == 1


def test_tune_restarts_after_code_changes(tune_flags, package_copy, capsys):
    flags = [*tune_flags, *"--method bpr --epochs 1 --trials 1".split()]
    for source, expected_trial_count in (("1", 1), ("1", 0), ("2", 1), ("1", 0)):
        (package_copy / "package/methods/ranker.py").write_text(source)
        assert run_command(tune, *flags) == 0
        stderr = capsys.readouterr().err
        assert stderr.count("trial 1:") == expected_trial_count
        assert ("the code has changed" in stderr) == (source == "2")
