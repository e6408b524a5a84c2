"""Other libraries' arrays as tensors. One that is on a GPU stays there."""

import ctypes
import functools
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastseg.errors import InputError, one_line

DLPACK_CPU = 1
LEGACY_DEFAULT_STREAM = 1
POINTER_CONTEXT, POINTER_DEVICE = 1, 9  # of CUpointer_attribute
SHARE_THE_CONTEXT = "import pycuda.autoprimaryctx instead of pycuda.autoinit, or use retain_primary_context()"


def as_tensor(array: Any) -> Tensor:
    """Another library's GPU array is copied on its GPU, so that the library may reuse it at once."""
    if torch.cuda.is_initialized():
        refuse_second_context()
    if isinstance(array, Tensor):
        return array
    try:
        if isinstance(array, np.ndarray):  # torch takes neither negative strides nor read-only memory
            return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))
        has_dlpack = hasattr(array, "__dlpack__")
        if has_dlpack and array.__dlpack_device__()[0] == DLPACK_CPU:
            return as_tensor(np.from_dlpack(array))
        interface = getattr(array, "__cuda_array_interface__", None)
        # Negative strides through DLPack abort torch 2.11. The interface has a stream from version 3 on.
        if interface and (interface["version"] >= 3 or not has_dlpack):
            return _finished(_from_interface(interface))
        if has_dlpack:  # torch has the producer order its work before the current stream
            return _finished(torch.from_dlpack(array).clone())
    except InputError:
        raise
    except (AttributeError, BufferError, KeyError, OSError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"the array cannot be read: {one_line(error)}") from error
    raise InputError(
        f"an image must be an array, a tensor, a PIL image or a path, not {type(array).__name__}"
    )


def bytes_of(tensor: Tensor) -> memoryview:
    """Of its elements in order, for a hash. A contiguous tensor on the host is not copied."""
    plain = tensor.detach().cpu().contiguous()
    return plain.view(-1).view(torch.uint8).numpy().data if plain.numel() else memoryview(b"")


def refuse_second_context() -> None:
    """Streams and kernels belong to one context, so torch and pycuda would each break the other's."""
    driver = sys.modules.get("pycuda.driver")
    context = driver.Context.get_current() if driver else None
    if context is not None and not _is_primary(context.handle):
        raise InputError(f"pycuda has made a second CUDA context beside torch's; {SHARE_THE_CONTEXT}")


@dataclass
class _Bytes:
    __cuda_array_interface__: dict[str, Any]


def _from_interface(interface: dict[str, Any]) -> Tensor:
    """A copy. torch alone ignores the stream, and refuses read-only memory and negative or odd strides."""
    shape, kind, (address, _) = interface["shape"], np.dtype(interface["typestr"]), interface["data"]
    dtype = torch.from_numpy(np.empty(0, kind.newbyteorder("="))).dtype
    if 0 in shape:  # it has no address
        return torch.empty(shape, dtype=dtype)
    device = _device_of(address)
    _wait_for(interface.get("stream"), device)
    # The bytes of an element are one more axis, which runs backwards if they are in the other order.
    shape, strides, backwards = (*shape, kind.itemsize), interface.get("strides"), []
    if strides:
        backwards = [axis for axis, stride in enumerate(strides) if stride < 0]
        address += sum(strides[axis] * (shape[axis] - 1) for axis in backwards)
        strides = (*map(abs, strides), 1)
    view = _Bytes({"shape": shape, "strides": strides, "typestr": "|u1", "data": (address, False)})
    copy = torch.as_tensor(view, device=device).flip(backwards + [-1] * (not kind.isnative))
    return copy.reshape(-1).view(dtype).view(shape[:-1])


def _wait_for(stream: int | None, device: torch.device) -> None:
    """pycuda names no stream even with work queued. The default stream waits for all its blocking ones."""
    if stream and stream != LEGACY_DEFAULT_STREAM:
        producer: torch.cuda.Stream = torch.cuda.ExternalStream(stream, device)
    else:
        producer = torch.cuda.default_stream(device)
    torch.cuda.current_stream(device).wait_stream(producer)


def _finished(copy: Tensor) -> Tensor:
    """Neither protocol can tell every producer when its memory is free again."""
    if copy.is_cuda:
        torch.cuda.current_stream(copy.device).synchronize()
    return copy


def _device_of(address: int) -> torch.device:
    context, index = ctypes.c_void_p(), ctypes.c_int()
    for value, attribute in [(context, POINTER_CONTEXT), (index, POINTER_DEVICE)]:
        if status := _driver().cuPointerGetAttribute(
            ctypes.byref(value), attribute, ctypes.c_uint64(address)
        ):
            raise InputError(f"the array is not in GPU memory, or has been freed (CUDA error {status})")
    if context.value and not _is_primary(context.value):  # memory from a pool has no context
        raise InputError(f"the array belongs to a second CUDA context beside torch's; {SHARE_THE_CONTEXT}")
    return torch.device("cuda", index.value)


def _is_primary(context: int) -> bool:
    return any(_primary_context(index) == context for index in range(torch.cuda.device_count()))


def _primary_context(index: int) -> int | None:
    """The one that torch uses on a GPU. None if it has not started, because asking would start it."""
    flags, active, context = ctypes.c_uint(), ctypes.c_int(), ctypes.c_void_p()
    _driver().cuDevicePrimaryCtxGetState(index, ctypes.byref(flags), ctypes.byref(active))
    if active.value and not _driver().cuDevicePrimaryCtxRetain(ctypes.byref(context), index):
        _driver().cuDevicePrimaryCtxRelease_v2(index)
    return context.value


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
