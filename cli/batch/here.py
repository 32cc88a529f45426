"""Does a batch's items in this process, and reads each while the one before it runs."""

from collections.abc import Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from .items import Item, Outcome, Worker, Written, attempt


def outcomes_here(
    worker: Worker, items: Sequence[Item], checks_first: bool
) -> Generator[tuple[Item, Outcome], None, None]:
    if checks_first:
        for item in items:
            yield item, attempt(worker.check, item)
    ahead: dict[int, Future[Any]] = {}

    def do(index: int) -> Written:
        content = ahead.pop(index).result() if index in ahead else worker.read(items[index], len(items) > 1)
        if index + 1 < len(items) and worker.may_read_beside(content):
            ahead[index + 1] = reader.submit(worker.read, items[index + 1], True)
        return worker.write(items[index], content)

    with ThreadPoolExecutor(1, "tacit-reader") as reader:
        for index, item in enumerate(items):
            yield item, attempt(do, index)
