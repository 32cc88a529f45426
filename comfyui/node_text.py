"""Shows on the running node what Tacit did there, since few users watch the console."""

import contextlib
import time
from collections.abc import Iterator

from ..log import collected_warnings
from ..vae.budget import size_text
from ..vae.job import Job
from . import host


def show(text: str, is_table: bool = False) -> None:
    """`nodes/web/node_text.js` draws it, and widens the node further for a table."""
    host.tell_browser("tacit.text", text=text, is_table=is_table)


class Outcome:
    job: Job | None = None
    """Set it if the engine does the work."""


@contextlib.contextmanager
def showing() -> Iterator[Outcome]:
    """After the block, shows what ran, how long it took and every warning."""
    outcome, started = Outcome(), time.perf_counter()
    try:
        with collected_warnings() as warnings:
            yield outcome
    except BaseException:
        show("Tacit did not finish.")  # The last run's text would stay.
        raise
    seconds = f"{time.perf_counter() - started:.2f} s"
    if job := outcome.job:
        lines = [f"Tacit {job.direction.verb}d {job}.", f"{seconds}, planned peak {size_text(job.plan.peak_bytes)}."]
    else:
        lines = [f"Not on Tacit's engine. {seconds}."]
    show("\n".join([*lines, *warnings]))
