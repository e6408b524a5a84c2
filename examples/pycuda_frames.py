"""Segments frames that a pycuda kernel draws, and reads each mask in pycuda. Neither leaves the GPU.

Needs a GPU, nvcc on the PATH, and `pip install ".[pycuda]"`.
"""

from pathlib import Path

import numpy as np
import pycuda.driver as cuda
import torch
from pycuda import gpuarray
from pycuda.elementwise import ElementwiseKernel

import fastseg
from fastseg.models.loading import load_model

HEIGHT, WIDTH = 352, 640
SKY = 0
DRAW = """
    const unsigned char sky[] = {150, 190, 240}, ground[] = {90, 90, 90};
    frame[i] = (i < horizon ? sky : ground)[i % 3];
"""


def main() -> None:
    model, _ = load_model(str(Path(__file__).parent / "street" / "pan"))
    fast = fastseg.compile(model, device="cuda:0")
    draw = ElementwiseKernel("unsigned char *frame, int horizon", DRAW)
    frame = gpuarray.empty((HEIGHT, WIDTH, 3), np.uint8)
    for rows in (80, 160, 240):
        draw(frame, np.int32(rows * WIDTH * 3))
        mask = fast.segment(frame)  # waits for `draw`, and gives a tensor on the same GPU
        sky = (mask == SKY).int()
        torch.cuda.current_stream().synchronize()  # pycuda cannot wait for one of torch's streams
        shared = gpuarray.GPUArray(tuple(sky.shape), np.int32, gpudata=sky.data_ptr(), base=sky)
        print(f"{rows} blue rows: {gpuarray.sum(shared).get() / shared.size:.0%} sky")


if __name__ == "__main__":
    cuda.init()
    # torch works in the GPU's primary context. `pycuda.autoinit` would make a second one.
    context = cuda.Device(0).retain_primary_context()
    context.push()
    try:
        main()
    finally:
        context.pop()
