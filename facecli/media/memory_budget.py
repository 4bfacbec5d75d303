"""One memory budget for the images of all threads. An image that does not fit waits for others."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

MEMORY_BUDGET_BYTES = 1_600_000_000
# A reservation exceeds the budget after this long without a release, so that it cannot deadlock.
RESERVATION_TIMEOUT_SECONDS = 30

_condition = threading.Condition()
_reserved_bytes_by_thread: Counter[int] = Counter()
_waiting_threads: set[int] = set()


@contextmanager
def reserve_memory(byte_count: int) -> Iterator[None]:
    """Hold `byte_count` bytes of the budget, blocking until other threads have released enough."""
    thread_id = threading.get_ident()
    with _condition:
        _waiting_threads.add(thread_id)
        try:
            while _should_wait(byte_count) and _condition.wait(RESERVATION_TIMEOUT_SECONDS):
                pass
        finally:
            _waiting_threads.remove(thread_id)
        _reserved_bytes_by_thread[thread_id] += byte_count
    try:
        yield
    finally:
        with _condition:
            _reserved_bytes_by_thread[thread_id] -= byte_count
            _condition.notify_all()


def can_allocate(byte_count: int) -> bool:
    try:
        np.empty(byte_count, np.uint8)
    except MemoryError:
        return False
    return True


def _should_wait(byte_count: int) -> bool:
    """Wait only if the budget is exceeded and a thread that is not waiting can release memory."""
    return _reserved_bytes_by_thread.total() + byte_count > MEMORY_BUDGET_BYTES and any(
        reserved_bytes and thread_id not in _waiting_threads
        for thread_id, reserved_bytes in _reserved_bytes_by_thread.items()
    )
