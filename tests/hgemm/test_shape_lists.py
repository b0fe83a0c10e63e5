"""The test and validation shapes are what the generator draws, so nobody chose them."""

import random

import pytest

from hgemm.shapes import draw_shapes, read_shapes


def test_the_shipped_lists_are_the_drawn_ones_and_share_nothing():
    suites = read_shapes(["grid", "llm"])
    drawn = draw_shapes(100, random.Random(7), 2**36, suites)
    assert (read_shapes(["test"]), read_shapes(["validation"])) == (sorted(drawn[:50]), sorted(drawn[50:]))
    assert len(read_shapes(["test", "validation", "grid", "llm"])) == 100 + len(suites)


def test_a_volume_that_no_shape_meets_is_refused():
    with pytest.raises(ValueError, match="raise it"):
        draw_shapes(2, random.Random(0), 1000)
