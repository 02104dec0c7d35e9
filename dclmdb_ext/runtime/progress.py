"""A progress bar on stderr."""

import contextlib
from collections.abc import Callable, Iterator

from rich import progress
from rich.console import Console


@contextlib.contextmanager
def show_progress(title: str, total: int, visible: bool) -> Iterator[Callable[[int, str], None]]:
    """Shows a progress bar while the context is open.

    Args:
        title: The text before the bar.
        total: The number of units of work.
        visible: If False, nothing is shown.

    Yields:
        A function that takes the number of completed units and a status text.
    """
    if not visible:
        yield lambda completed, status: None
        return
    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(20),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.fields[status]}", markup=False),
        console=Console(stderr=True),
        redirect_stdout=False,
        refresh_per_second=2,  # rendering competes with the kernels for a core
    ) as bar:
        task = bar.add_task(title, total=total, status="")
        yield lambda completed, status: bar.update(task, completed=completed, status=status)
