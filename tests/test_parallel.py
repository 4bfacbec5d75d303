"""Ordering, streaming, read-ahead and error handling of the thread pool maps."""

from itertools import chain, count

import pytest

from facecli.parallel import FLUSH, Precomputed, map_batches, map_ordered, run_in_thread


def map_in_one_stage(function, items):
    return map_ordered(function, items, 3)


def map_in_two_stages(function, items):
    return chain.from_iterable(map_batches(function, lambda result: result, items, 3))


each_map = pytest.mark.parametrize("map_items", [map_in_one_stage, map_in_two_stages])


@each_map
def test_map_yields_all_results_before_reading_past_a_flush(map_items):
    results = []

    def generate_items():
        for start, stop in [(0, 1), (1, 3), (3, 3), (3, 500)]:
            yield from range(start, stop)
            yield FLUSH
            assert results == list(map(str, range(stop)))

    for result in map_items(str, generate_items()):
        results.append(result)
    assert len(results) == 500


@each_map
def test_map_reads_a_bounded_distance_ahead(map_items):
    items = count()
    results = map_items(str, items)
    assert [next(results) for _ in range(1000)] == list(map(str, range(1000)))
    assert next(items) < 1300


@each_map
def test_map_yields_earlier_results_before_an_error_of_the_input(map_items):
    def generate_items():
        yield from range(300)
        raise OSError("input failed")

    results = []
    with pytest.raises(OSError, match="input failed"):
        for result in map_items(str, generate_items()):
            results.append(result)
    assert results == list(map(str, range(300)))


@each_map
def test_map_raises_the_error_of_the_function(map_items):
    with pytest.raises(ZeroDivisionError):
        list(map_items(lambda item: 1 / (item - 200), range(400)))


def test_map_batches_keeps_precomputed_results_in_order():
    items = [number if number % 7 == 0 else Precomputed(str(-number)) for number in range(1, 400)]
    batches = list(map_batches(lambda number: -number, str, items, 2))
    assert all(batches)
    assert list(chain.from_iterable(batches)) == [str(-number) for number in range(1, 400)]


def test_run_in_thread_returns_the_result_or_the_exception():
    assert run_in_thread(lambda: 7).result() == 7
    assert isinstance(run_in_thread(lambda: 1 / 0).exception(), ZeroDivisionError)
