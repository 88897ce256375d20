"""Work on daemon threads. An executor's threads would make Ctrl-C wait for a lock or a hung program."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def in_background(function: Callable[[], Result]) -> Future[Result]:
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def prefetched(
    function: Callable[[Item], Result], items: Iterator[Item], ahead: int, discard: Callable[[Item], None]
) -> Generator[Result, None, None]:
    """`map(function, items)`, with so many results being computed at once, ahead of their use.

    Taking an item may block. If the generator is closed early, `discard` gets each item that was taken in vain.
    """

    def take(previous: Future[Item | None] | None) -> Item | None:
        if previous and previous.result() is None:  # waiting for it keeps the items in order
            return None
        return next(items, None)

    def apply(taken: Future[Item | None]) -> Result | None:
        item = taken.result()
        return None if item is None else function(item)

    def discard_taken(taken: Future[Item | None]) -> None:
        if not taken.exception() and (item := taken.result()) is not None:
            discard(item)

    pending: deque[tuple[Future[Item | None], Future[Result | None]]] = deque()
    last_taken = None
    try:
        while True:
            while len(pending) <= ahead:
                last_taken = in_background(partial(take, last_taken))
                pending.append((last_taken, in_background(partial(apply, last_taken))))
            result = pending[0][1].result()
            if result is None:
                return
            pending.popleft()
            yield result
    finally:
        for taken, _ in pending:
            taken.add_done_callback(discard_taken)
