"""Segments frames that a pycuda kernel has written, and reads each mask in pycuda, all on the GPU.

Needs a GPU, nvcc on the PATH, and `pip install ".[pycuda]"`.
"""

from pathlib import Path

import av
import numpy as np
import pycuda.driver as cuda
import torch
from pycuda import gpuarray
from pycuda.elementwise import ElementwiseKernel

import fastseg
from fastseg.models.loading import load_model

STREET = Path(__file__).parent / "street"
ROAD = 3


def main() -> None:
    model, _ = load_model(str(STREET / "pan"))
    fast = fastseg.compile(model, device="cuda:0")
    brighten = ElementwiseKernel("unsigned char *frame", "frame[i] = min(frame[i] + 20, 255)")
    with av.open(STREET / "street.mp4") as video:
        for index, picture in enumerate(video.decode(video=0)):
            frame = gpuarray.to_gpu(picture.to_ndarray(format="rgb24").copy())  # or from a capture card
            brighten(frame)
            mask = fast.segment(frame)  # waits for `brighten`, and gives a tensor on the same GPU
            road = (mask == ROAD).int()
            torch.cuda.current_stream().synchronize()  # pycuda cannot wait for one of torch's streams
            shared = gpuarray.GPUArray(tuple(road.shape), np.int32, gpudata=road.data_ptr(), base=road)
            print(f"frame {index}: {gpuarray.sum(shared).get() / shared.size:.0%} road")


if __name__ == "__main__":
    cuda.init()
    # torch works in the GPU's primary context. `pycuda.autoinit` would make a second one.
    context = cuda.Device(0).retain_primary_context()
    context.push()
    try:
        main()
    finally:
        context.pop()
