"""A batch's options, and its course from the list of items to the exit status."""

import argparse
import contextlib
import json
import sys
from collections.abc import Callable, Sequence

from ...atomic import check_writable, remove_abandoned
from ...errors import TacitError
from .here import outcomes_here
from .items import Item, Worker
from .on_ray import add_ray_arguments, check_ray_arguments, outcomes_on_ray
from .record import Record

_NAMES_TO_SHOW = 20


def add_batch_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--keep-going", action="store_true", help="after a bad input, do the others; the status is 1")
    parser.add_argument(
        "--skip-existing", action="store_true",
        help="leave out the inputs whose output is there; add it to the same command to resume",
    )  # fmt: skip
    parser.add_argument("--json", action="store_true", help="print what became of each input as JSON")
    add_ray_arguments(parser)


def _run(
    args: argparse.Namespace, items: Sequence[Item], make_worker: Callable[[argparse.Namespace], Worker], record: Record
) -> None:
    record.expect(items)
    due = []
    for item in items:
        if args.skip_existing and item.existing:
            record.skipped(item)
        else:
            due.append(item)
    if due:
        check_writable(due[0].folder, "Choose another output.")
        checks_first = not args.keep_going
        if args.ray is None:
            outcomes = outcomes_here(make_worker(args), due, checks_first)
        else:
            outcomes = outcomes_on_ray(make_worker, args, due, checks_first)
        with contextlib.closing(outcomes):
            for item, outcome in outcomes:
                record.add(item, outcome)
                if outcome.error and (outcome.is_fatal or not args.keep_going):
                    raise outcome.error
                if outcome.error:
                    record.tell_failure(item, outcome.error)
    remove_abandoned(items[0].folder)
    if failed := record.inputs("failed"):
        more = [f"and {len(failed) - _NAMES_TO_SHOW} more, named above"] * (len(failed) > _NAMES_TO_SHOW)
        raise TacitError("\n  ".join([f"{record.tally()}:", *failed[:_NAMES_TO_SHOW], *more]))
    if len(items) > 1 or not due:
        print(f"{record.tally()}.")


def run_batch(
    args: argparse.Namespace,
    list_items: Callable[[argparse.Namespace], Sequence[Item]],
    make_worker: Callable[[argparse.Namespace], Worker],
) -> int:
    record, failure = Record(getattr(args, "verbose", False)), None
    try:
        # Nothing else may get into the JSON.
        with contextlib.redirect_stdout(sys.stderr if args.json else sys.stdout):
            check_ray_arguments(args)
            _run(args, list_items(args), make_worker, record)
    except BaseException as error:
        failure = error
        raise
    finally:
        if args.json:
            print(json.dumps(record.summary(failure), indent=2))
    return 0
