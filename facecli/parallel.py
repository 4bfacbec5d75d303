"""Thread pool mapping over a stream of items, in input order and with bounded memory."""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum
from itertools import chain, groupby, islice
from typing import cast

# A batch of results is yielded once it has been collected for this long, so that output and
# progress keep moving while the consumer's per-batch cost (a search, a commit) stays small.
BATCH_TIMEOUT_SECONDS = 0.25
MAX_BATCH_SIZE = 64
DEFAULT_PREFETCH_COUNT = 32
# `map_batches` runs the first stage on several items before the second, for about this long, so
# that each network's weights stay in the CPU cache. That saves about 5% of the time on LFW.
TIME_SLICE_SECONDS = 0.04
MAX_CHUNK_SIZE = 4  # bounds the work that is left to one thread at the end of the input


class Flush(Enum):
    """A marker in a stream of items: the next read may block, so yield all pending results."""

    FLUSH = 1


FLUSH = Flush.FLUSH


@dataclass(frozen=True, slots=True)
class Precomputed[Result]:
    """An item whose result is already known, such as a cache hit. It keeps its position."""

    result: Result


def count_usable_cores() -> int:
    return os.process_cpu_count() or 1


def run_in_thread[Result](function: Callable[[], Result]) -> Future[Result]:
    """Call `function` on a new thread, and return the future of its result."""
    executor = ThreadPoolExecutor(1)
    future = executor.submit(function)
    executor.shutdown(wait=False)
    return future


def map_ordered[Item, Result](
    function: Callable[[Item], Result],
    items: Iterable[Item | Flush],
    job_count: int,
    *,
    prefetch_count: int = DEFAULT_PREFETCH_COUNT,
) -> Iterator[Result]:
    """Yield `function(item)` for each item, in input order.

    Args:
        function: Runs on worker threads. Its exception is raised in place of its result.
        items: Read lazily, on the caller's thread. At each `FLUSH`, and before an exception from
            `items` propagates, all earlier results are yielded.
        job_count: The number of worker threads.
        prefetch_count: How many items are read ahead for each thread; this bounds memory.
    """
    buffer_size = prefetch_count * (job_count + 1)
    with _open_executor(job_count) as executor:
        for segment in _split_at_flushes(items):
            yield from _map_segment(executor, function, segment, buffer_size)


def map_batches[Item, Started, Result](
    start: Callable[[Item], Started],
    finish: Callable[[Started], Result],
    items: Iterable[Item | Precomputed[Result] | Flush],
    job_count: int,
) -> Iterator[list[Result]]:
    """Like `map_ordered` for `finish(start(item))`, but yield the results in non-empty lists.

    Args:
        start: The first stage, such as detection.
        finish: The second stage, such as embedding.
        items: As for `map_ordered`. A `Precomputed` item skips both stages.
        job_count: The number of worker threads.
    """
    buffer_size = DEFAULT_PREFETCH_COUNT * (job_count + 1) // MAX_CHUNK_SIZE
    with _open_executor(job_count) as executor:
        for segment in _split_at_flushes(items):
            processor = _ChunkProcessor(start, finish)
            chunks = processor.split_into_chunks(segment)
            results = _map_segment(executor, processor.process_chunk, chunks, buffer_size)
            yield from _merge_into_batches(results)


class _ChunkProcessor[Item, Started, Result]:
    """Runs two stages on chunks of items, whose size follows the first stage's speed."""

    def __init__(
        self, start: Callable[[Item], Started], finish: Callable[[Started], Result]
    ) -> None:
        self._start = start
        self._finish = finish
        self._chunk_size = 1

    def split_into_chunks(
        self, items: Iterable[Item | Precomputed[Result]]
    ) -> Iterator[list[Item | Precomputed[Result]]]:
        """Yield consecutive chunks. `Precomputed` items do not count toward the chunk size."""
        chunk: list[Item | Precomputed[Result]] = []
        work_count = 0
        for item in items:
            chunk.append(item)
            work_count += not isinstance(item, Precomputed)
            if work_count >= self._chunk_size or len(chunk) >= MAX_BATCH_SIZE:
                yield chunk
                chunk, work_count = [], 0
        if chunk:
            yield chunk

    def process_chunk(self, chunk: list[Item | Precomputed[Result]]) -> list[Result]:
        start_time = time.monotonic()
        started = [self._start(item) for item in chunk if not isinstance(item, Precomputed)]
        if started and (elapsed_seconds := time.monotonic() - start_time):
            count_per_slice = round(len(started) * TIME_SLICE_SECONDS / elapsed_seconds)
            self._chunk_size = min(max(count_per_slice, 1), MAX_CHUNK_SIZE)
        finished = map(self._finish, started)
        return [item.result if isinstance(item, Precomputed) else next(finished) for item in chunk]


@contextmanager
def _open_executor(job_count: int) -> Iterator[ThreadPoolExecutor]:
    """Provide an executor whose exit does not wait for its tasks, so that Ctrl-C is prompt."""
    executor = ThreadPoolExecutor(job_count)
    try:
        yield executor
    finally:
        executor.shutdown(wait=False, cancel_futures=True)


def _split_at_flushes[Item](items: Iterable[Item | Flush]) -> Iterator[Iterator[Item]]:
    """Yield the runs of items between `FLUSH` markers.

    An exception from `items` ends the current run, and is raised after that run is consumed.
    """
    errors: list[Exception] = []

    def read_items() -> Iterator[Item | Flush]:
        try:
            yield from items
        except Exception as error:
            errors.append(error)

    for is_flush, run in groupby(read_items(), lambda item: item is FLUSH):
        if not is_flush:
            yield cast("Iterator[Item]", run)
    if errors:
        raise errors[0]


def _map_segment[Item, Result](
    executor: ThreadPoolExecutor,
    function: Callable[[Item], Result],
    items: Iterator[Item],
    buffer_size: int,
) -> Iterator[Result]:
    """Map on `executor`; a single item runs on the caller's thread, which has less latency."""
    head = list(islice(items, 2))
    if len(head) < 2:
        return map(function, head)
    return executor.map(function, chain(head, items), buffersize=buffer_size)


def _merge_into_batches[Result](chunks: Iterable[list[Result]]) -> Iterator[list[Result]]:
    batch: list[Result] = []
    deadline = time.monotonic() + BATCH_TIMEOUT_SECONDS
    try:
        for chunk in chunks:
            batch += chunk
            if len(batch) >= MAX_BATCH_SIZE or time.monotonic() > deadline:
                yield batch
                batch, deadline = [], time.monotonic() + BATCH_TIMEOUT_SECONDS
    except Exception:
        if batch:  # the results before a failed chunk are still valid
            yield batch
        raise
    if batch:
        yield batch
