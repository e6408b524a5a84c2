"""The Hopper kernel's tile choice against recorded H100 timings, and its code as nvcc built it."""

import re
import subprocess

import pytest
import tiles_hopper
from layers import TRUNKS

from fastseg.extension import native
from fastseg.kernels import hopper, hopper_tiles


@pytest.mark.parametrize("trunk", TRUNKS)
def test_within_a_tenth_of_the_best_tiles(trunk):
    unseen = [layer for layer in TRUNKS[trunk] if layer not in tiles_hopper.SEEN]
    assert tiles_hopper.excess(TRUNKS[trunk]) < 0.1
    assert not unseen or tiles_hopper.excess(unseen) < 0.1
    assert tiles_hopper.excess(TRUNKS[trunk], int8=True) < 0.05


def test_a_long_sum_on_few_tiles_is_split_and_a_large_layer_is_not():
    def splits(side):
        layer = hopper.Layer(1, (side, side), 24, (hopper.Term(64),))
        return hopper_tiles.ranked(layer, tiles_hopper.H100)[0].splits

    assert (splits(16), splits(256)) == (8, 1)


def test_the_built_kernels_suit_their_tiles():
    tools = pytest.importorskip("triton").knobs.nvidia
    if "built without" in native.gpu_problem(0):
        pytest.skip("built without CUDA")
    usage = subprocess.check_output([tools.cuobjdump.path, "-res-usage", native.__file__], text=True)
    found = re.findall(r"hopper4convILi(\d)ELi(\d+)E([fi])\w*:\s+REG:(\d+) STACK:(\d+)", usage)
    kernels = {
        (int(blocks), int(channels), sums): (int(used), int(stack))
        for blocks, channels, sums, used, stack in found
    }
    built = [(shape, "f") for shape in hopper_tiles.SHAPES] + [(s, "i") for s in hopper_tiles.INT8_SHAPES]
    for shape, sums in built:
        tile, (registers, spilled) = hopper.Tile(*shape, 1, 0), kernels[shape[1], shape[2], sums]
        warps_on_a_quarter = -(-tile.most_residents * (4 * tile.groups + 2) // 4)
        assert spilled == 0
        assert warps_on_a_quarter * 32 * (registers + -registers % 8) <= 16384
