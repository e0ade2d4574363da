"""Threads with bounded memory."""

import itertools
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import cachetools

CPU_COUNT = os.process_cpu_count() or 1


def cache_once[**Arguments, Result](function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`functools.cache`, where concurrent first calls wait for one result instead of each computing it."""
    return cachetools.cached({}, condition=threading.Condition())(function)


def map_concurrently[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], worker_count: int = CPU_COUNT
) -> Iterator[Result]:
    """`map` in order, on `worker_count` threads, reading at most twice that many `items` ahead."""
    iterator = iter(items)
    first_items = list(itertools.islice(iterator, 2))
    if len(first_items) < 2 or worker_count < 2:  # a thread would only add latency
        yield from map(function, itertools.chain(first_items, iterator))
        return
    executor = ThreadPoolExecutor(worker_count)
    try:
        yield from executor.map(function, itertools.chain(first_items, iterator), buffersize=2 * worker_count)
    finally:
        executor.shutdown(cancel_futures=True)


class MemoryBudget:
    """A weighted semaphore. A reservation above `capacity` waits until it is the only one."""

    def __init__(self, capacity: int) -> None:
        self.capacity = self._available = capacity
        self._condition = threading.Condition()
        self._queue_lock = threading.Lock()  # keeps small reservations from starving a large one

    @contextmanager
    def reserve(self, byte_count: int) -> Iterator[None]:
        byte_count = min(byte_count, self.capacity)
        with self._queue_lock, self._condition:
            self._condition.wait_for(lambda: self._available >= byte_count)
            self._available -= byte_count
        try:
            yield
        finally:
            with self._condition:
                self._available += byte_count
                self._condition.notify()
