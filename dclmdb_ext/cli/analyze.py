"""Plot a log's popularity distribution, and correlate top ratings with popularity over time."""

from argparse import Namespace
from collections.abc import Sequence

from dclmdb_ext.cli.flags import Parser
from dclmdb_ext.cli.shell import run_command
from dclmdb_ext.config.data import ReadingSettings


def _run_analysis(flags: Namespace) -> None:
    from dclmdb_ext.data.loading import read_interactions
    from dclmdb_ext.experiments.popularity_analysis import analyze_popularity
    from dclmdb_ext.experiments.popularity_analysis_files import ANALYSIS_FILES, save_analysis
    from dclmdb_ext.reporting.terminal import format_table
    from dclmdb_ext.runs.output_directory import lock_output_directory, track_outputs

    with (
        lock_output_directory(flags.out, "analyze") as directory,
        track_outputs(directory, ANALYSIS_FILES, flags.overwrite, flags.data),
    ):
        log = read_interactions(flags.data, **flags.settings)
        analysis = analyze_popularity(log, flags.stages, flags.items, flags.min_rating)
        save_analysis(analysis, directory)
    counts = analysis.interaction_counts
    head = counts.iloc[: max(len(counts) // 10, 1)]
    print(f"the most popular {len(head):,} of {len(counts):,} items", end=" ")
    print(f"have {head.sum() / len(log):.1%} of the {len(log):,} interactions")
    stage_count = len(analysis.top_rating_shares)
    print(f"{stage_count} stages; a top rating is {analysis.min_top_rating:g} or more")
    correlations = analysis.compute_correlations()
    rows = [[str(i), f"{counts[i]:,}", f"{r:.3f}"] for i, r in correlations.items()]
    print(format_table([["item", "interactions", "r"], *rows]))
    print(f"saved to {directory}")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs `dclmdb analyze` with the arguments `argv`, and returns its exit code."""
    parser = Parser("analyze", __doc__, reading=ReadingSettings)
    parser.add_output_directory("results")
    parser.add_argument(
        "--data", required=True, help="a log with ratings and times, or a data set's name"
    )
    parser.add_argument(
        "--stages", type=int, default=10, help="the number of time periods (default: 10)"
    )
    parser.add_argument(
        "--items", type=int, default=10, help="the number of popular items to track (default: 10)"
    )
    parser.add_argument(
        "--min-rating", type=float, help="the lowest top rating (default: the top of the scale)"
    )
    return run_command(parser, _run_analysis, argv)
