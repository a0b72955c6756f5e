"""Prefetching the items of an iterator in a background thread."""

import threading

import pytest

from carrot.engine.concurrency import prefetch


def test_prefetch_produces_next_item_before_it_is_consumed():
    second_item_requested = threading.Event()

    def iter_items():
        yield 0
        second_item_requested.set()
        yield 1

    iterator = prefetch(iter_items())
    assert next(iterator) == 0 and second_item_requested.wait(10)
    assert list(iterator) == [1]


def yield_then_raise():
    yield 1
    raise ValueError


def test_prefetch_defers_error_until_item_is_consumed():
    iterator = prefetch(yield_then_raise())
    assert next(iterator) == 1
    with pytest.raises(ValueError):
        next(iterator)


def test_prefetch_closed_early_discards_error():
    iterator = prefetch(yield_then_raise())
    assert next(iterator) == 1
    iterator.close()
