"""Keeps a search's worker waiting for the next search, since starting one takes longer than a short search does."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from collectors.collector import Collector, Settings
from collectors.device import Target

MAX_IDLE_S = 20


class IdleCollector(NamedTuple):
    collector: Collector
    retirement: threading.Timer


# By process too, since a forked child must not talk to its parent's worker.
_idle: dict[tuple[int, Target], IdleCollector] = {}


@contextmanager
def pooled_collector(target: Target, settings: Settings) -> Iterator[Collector]:
    """A new collector, with the target's idle worker if there is one."""
    key = (os.getpid(), target)
    collector = Collector(target, settings)
    if idle := _idle.pop(key, None):
        idle.retirement.cancel()
        collector.take_worker(idle.collector)
    try:
        yield collector
        collector.unload()
    except BaseException:
        collector.close()
        raise
    idle = IdleCollector(collector, threading.Timer(MAX_IDLE_S, _retire, [key]))
    idle.retirement.daemon = True
    if _idle.setdefault(key, idle) is idle:
        idle.retirement.start()
    else:  # another thread has just left its own
        collector.close()


def _retire(key: tuple[int, Target]) -> None:
    if idle := _idle.pop(key, None):
        idle.collector.close()
