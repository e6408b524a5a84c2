"""One sum shared by several blocks, in one launch and with the same result on every run.

Each block writes its part. Whichever finishes last adds all the parts, in order.
"""

import triton
import triton.language as tl


@triton.jit
def arrives_last(counter: tl.tensor, blocks: tl.tensor) -> tl.tensor:
    """Call after writing this block's part. `counter` starts at zero, and is left so for the next launch."""
    tl.debug_barrier()  # one thread signals, so the others' writes must be ordered before it
    last = tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu") == blocks - 1
    tl.store(counter, 0, last)
    return last


@triton.jit
def read_part(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Goes past the L1 cache, which does not see other multiprocessors' writes."""
    return tl.load(pointers, mask, 0.0, cache_modifier=".cg")
