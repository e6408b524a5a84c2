"""The Triton kernels' tile choice, against the timings of an H100."""

import pytest
import tiles_triton as bench
from layers import TRUNKS

from fastseg.kernels import tiles

kernels = pytest.mark.parametrize("kernel", bench.SHIPPED, ids=lambda kernel: kernel.name)


@kernels
def test_the_tables_are_those_of_the_fitted_trunks(kernel):
    assert bench.SHIPPED[kernel] == kernel.fit(bench.FITTED)


@kernels
@pytest.mark.parametrize("trunk", TRUNKS)
def test_tiles_are_within_a_tenth_of_the_best(trunk, kernel):
    assert kernel.excess(TRUNKS[trunk], bench.SHIPPED[kernel]) < 0.1
    if trunk in bench.HELD_OUT:
        assert kernel.excess(bench.unseen(TRUNKS[trunk]), bench.SHIPPED[kernel]) < 0.1


def test_descriptors_win_the_layers_that_they_take():
    assert bench.longest_sum_that_tma_wins() == tiles.MAX_TMA_PRODUCTS
    for layers in TRUNKS.values():
        assert bench.tma_over_pointers(bench.contested(layers)) < 0
