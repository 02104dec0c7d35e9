"""Formats a comparison's records as plain text, Markdown and LaTeX."""

from collections.abc import Sequence

import pandas as pd

from dclmdb_ext.experiments.comparison import NO_BACKBONE
from dclmdb_ext.experiments.comparison_statistics import SIGNIFICANCE_LEVEL, USER_GROUPS, Record
from dclmdb_ext.reporting.terminal import format_number, format_table

_LABEL_COLUMNS = ("backbone", "method")


class ComparisonFormatter:
    """Lays out the table over all users and, if some are new, a table by user group."""

    def __init__(
        self, records: Sequence[Record], cutoffs: Sequence[int], budget_description: str
    ) -> None:
        self._records, self._cutoffs, self._k = records, cutoffs, cutoffs[0]
        self._budget_description = budget_description
        # These map a column's heading to its key in a record.
        self._accuracy_columns = _map_headings(("Recall", "HR", "NDCG"), cutoffs)
        self._zero_dial_columns = {
            f"{heading}, dial 0": f"{key} at dial 0"
            for heading, key in _map_headings(("Recall", "NDCG"), [self._k]).items()
        }
        self._group_columns = {
            f"{heading}, {group}": f"{group} {key}"
            for group in (USER_GROUPS if records[0]["new users"] else ())
            for heading, key in _map_headings(("Recall", "HR", "NDCG"), [self._k]).items()
        }

    def format_text(self) -> str:
        """Returns the tables and their captions for a terminal."""
        return "\n\n".join(
            format_table([list(table), *table.to_numpy().tolist()], len(_LABEL_COLUMNS))
            + f"\n{caption}"
            for table, caption in self._build_tables()
        )

    def format_markdown(self) -> str:
        """Returns the tables and their captions as Markdown."""
        sections = []
        for table, caption in self._build_tables():
            alignment = ["left" if name in _LABEL_COLUMNS else "right" for name in table]
            escaped = table.replace(r"([|*])", r"\\\1", regex=True)
            text = escaped.to_markdown(index=False, disable_numparse=True, colalign=alignment)
            sections.append(f"{text}\n\n{caption}\n")
        return "\n".join(sections)

    def format_latex(self) -> str:
        """Returns one `tabular` that needs only booktabs, with each backbone's best in bold."""
        k = self._k
        group_columns = {x: key for x, key in self._group_columns.items() if not x.startswith("HR")}
        columns = {name: name for name in _LABEL_COLUMNS} | self._zero_dial_columns
        columns |= {"dial": "dial"} | self._accuracy_columns
        columns |= {f"Coverage@{k}": f"coverage@{k}"} | group_columns
        frame = pd.DataFrame(
            [{heading: x[key] for heading, key in columns.items()} for x in self._records]
        )
        style = frame.style.hide().format(precision=4, escape="latex", na_rep="-")
        style.format("{:g}", "dial")
        for heading, key in ((f"Recall@{k}", "wins"), (f"Recall@{k}, known", "known wins")):
            if heading in frame:
                winners = frame.index[[record[key] for record in self._records]]
                style.format("{:.4f}$^{{*}}$", (winners, heading))
        headings = [*self._zero_dial_columns, *self._accuracy_columns, *group_columns]
        headings = [heading for heading in headings if frame[heading].notna().all()]
        for backbone in set(frame["backbone"]) - {NO_BACKBONE} or {NO_BACKBONE}:
            peers = frame.index[frame["backbone"].isin([backbone, NO_BACKBONE])]
            style.highlight_max((peers, headings), props="bfseries:;")
        comments = "".join(f"% {caption}\n" for _, caption in self._build_tables())
        return comments + style.to_latex(hrules=True, column_format="ll" + "r" * (len(columns) - 2))

    def _build_tables(self) -> list[tuple[pd.DataFrame, str]]:
        caption = (
            f"{self._budget_description} Metrics are on the test part at that dial, unless they "
            f"say dial 0. A star marks the best row if it beats the next in Recall@{self._k} with "
            f"p below {SIGNIFICANCE_LEVEL}."
        )
        tables = [(pd.DataFrame(map(self._format_overall_row, self._records)), caption)]
        if self._group_columns:
            known_count, new_count = (self._records[0][f"{x} users"] for x in USER_GROUPS)
            caption = (
                f"Of {known_count + new_count:,} test users, {known_count:,} are known and "
                f"{new_count:,} are new, with no positive in the training data. Only the known "
                "users measure personalisation."
            )
            tables.append((pd.DataFrame(map(self._format_group_row, self._records)), caption))
        return tables

    def _format_overall_row(self, record: Record) -> dict[str, str]:
        k = self._k
        row = {name: record[name] for name in _LABEL_COLUMNS}
        row |= {
            heading: format_number(record[key]) for heading, key in self._zero_dial_columns.items()
        }
        row["dial"] = f"{record['dial']:g}"
        row |= {
            heading: format_number(record[key]) for heading, key in self._accuracy_columns.items()
        }
        row[f"Recall@{k}"] += "*" * record["wins"]
        if (deviation := record[f"recall@{k} sd"]) is not None:
            row[f"Recall@{k}"] += f" ± {deviation:.4f}"
        low, high = record[f"ndcg@{k} low"], record[f"ndcg@{k} high"]
        row[f"NDCG@{k}, 95%"] = f"{low:.4f} to {high:.4f}"
        for cutoff in self._cutoffs:
            improvement = record[f"imp@{cutoff}"]
            row[f"Imp.@{cutoff}"] = "-" if improvement is None else f"{improvement:+.1%}"
        return row | {
            f"IOU@{k}": format_number(record[f"iou@{k}"]),
            f"coverage@{k}": format_number(record[f"coverage@{k}"]),
            "trials": str(record["trials"]),
            "seconds": f"{record['seconds']:.1f}",
            "p (best other)": _format_p_value(record["p_rival"]),
            "p (bpr-pnsm)": _format_p_value(record["p_control"]),
        }

    def _format_group_row(self, record: Record) -> dict[str, str]:
        row = {name: record[name] for name in _LABEL_COLUMNS}
        row |= {heading: format_number(record[key]) for heading, key in self._group_columns.items()}
        row[f"Recall@{self._k}, known"] += "*" * record["known wins"]
        return row | {"p (best other), known": _format_p_value(record["known p_rival"])}


def _map_headings(names: Sequence[str], cutoffs: Sequence[int]) -> dict[str, str]:
    return {f"{name}@{k}": f"{name.lower()}@{k}" for k in cutoffs for name in names}


def _format_p_value(value: float | None) -> str:
    return "-" if value is None else "<0.001" if value < 0.001 else f"{value:.3f}"
