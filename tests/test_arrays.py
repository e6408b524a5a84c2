"""Other libraries' arrays. Without a GPU, host memory and a stand-in driver take its place."""

import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import ROOT, needs_gpu, picture, tiny_fcn

import fastseg
from fastseg import InputError, arrays

IMAGE = picture(12, 14)
DEEP = IMAGE.astype(np.uint16) * 256 + 7
PRIMARY = [0x1000, 0x2000]  # the context of each GPU
SECOND = 0x3000


class Exported:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def described(array, **fields):
    """Host memory, as a GPU array describes its own."""
    return SimpleNamespace(__cuda_array_interface__=array.__array_interface__ | fields, owner=array)


def test_every_kind_of_array_gives_the_same_mask():
    fast = fastseg.compile(tiny_fcn())
    expected, frozen = fast.segment(IMAGE), np.frombuffer(IMAGE.tobytes(), np.uint8).reshape(IMAGE.shape)
    for same in (frozen, np.asfortranarray(IMAGE), Exported(IMAGE)):
        np.testing.assert_array_equal(fast.segment(same), expected, strict=True)
    for reversed_view in (IMAGE[..., ::-1], Exported(IMAGE[..., ::-1])):
        np.testing.assert_array_equal(fast.segment(reversed_view, order="bgr"), expected)
    assert torch.equal(fast.segment(torch.from_numpy(IMAGE)), torch.from_numpy(expected))
    np.testing.assert_array_equal(fast.segment(np.stack([255 - IMAGE, IMAGE]))[1], expected)


@pytest.fixture
def machine(monkeypatch):
    """Two GPUs. Arrays are on the second, and `log` has what the streams do."""
    state = SimpleNamespace(log=[], context=PRIMARY[1], status=0, active=[1, 1], retained=0)

    def put(reference, value):
        reference._obj.value = value
        return 0

    def retain(reference, index):
        assert state.active[index], "this would start a context"
        state.retained += 1
        return put(reference, PRIMARY[index])

    def stream(name, device):
        name = f"{name} on {device.index}"
        return SimpleNamespace(
            name=name, wait_stream=lambda other: state.log.append(f"{name} waits for {other.name}")
        )

    def as_tensor(view, device):
        """Refuses what torch does."""
        fields = view.__cuda_array_interface__
        assert not fields["data"][1] and min(fields["strides"] or [0]) >= 0
        state.log.append(f"read on {device.index}")
        return torch.from_numpy(np.asarray(SimpleNamespace(__array_interface__=fields)))

    driver = SimpleNamespace(
        cuPointerGetAttribute=lambda to, key, _: state.status or put(to, {1: state.context, 9: 1}[key]),
        cuDevicePrimaryCtxGetState=lambda index, _, to: put(to, state.active[index]),
        cuDevicePrimaryCtxRetain=retain,
        cuDevicePrimaryCtxRelease_v2=lambda _: setattr(state, "retained", state.retained - 1),
    )
    monkeypatch.setattr(arrays, "_driver", lambda: driver)
    monkeypatch.setattr(torch, "as_tensor", as_tensor)
    for name, value in {
        "is_initialized": lambda: True,
        "device_count": lambda: 2,
        "current_stream": lambda device: stream("current", device),
        "default_stream": lambda device: stream("default", device),
        "ExternalStream": stream,
    }.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.delitem(sys.modules, "pycuda.driver", raising=False)
    return state


LAYOUTS = {
    "packed": lambda: IMAGE.copy(),
    "padded rows": lambda: IMAGE.copy()[1:, 2:9],
    "planar": lambda: IMAGE.transpose(2, 0, 1).copy().transpose(1, 2, 0),
    "reversed": lambda: IMAGE.copy()[::-2, :, ::-1],
    "reversed 16 bits": lambda: DEEP.copy()[:, ::-1],
    "big-endian": lambda: DEEP.astype(">u2"),
    "odd pitch": lambda: np.ndarray((5, 4, 3), np.uint16, IMAGE.copy(), strides=(25, 6, 2)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_array_of_any_layout_is_copied(layout, machine):
    array = LAYOUTS[layout]()
    expected = array.astype(array.dtype.newbyteorder("="))
    tensor = arrays.as_tensor(described(array, data=(array.ctypes.data, True)))
    array[:] = 0
    np.testing.assert_array_equal(tensor.numpy(), expected, strict=True)


@pytest.mark.parametrize(("stream", "name"), [(None, "default"), (1, "default"), (2, 2), (4096, 4096)])
def test_reading_waits_for_the_producer_on_its_own_gpu(stream, name, machine):
    arrays.as_tensor(described(IMAGE, stream=stream))
    assert machine.log == [f"current on 1 waits for {name} on 1", "read on 1"]


@pytest.mark.parametrize(("version", "expected"), [(2, ["DLPack", "copy", "wait"]), (3, ["read on 1"])])
def test_dlpack_is_used_unless_the_interface_has_a_stream(version, expected, machine, monkeypatch):
    array, log = described(IMAGE, version=version), machine.log
    array.__dlpack__, array.__dlpack_device__ = None, lambda: (2, 1)
    copy = SimpleNamespace(is_cuda=True, device=torch.device("cuda", 1))
    view = SimpleNamespace(clone=lambda: log.append("copy") or copy)
    stream = SimpleNamespace(wait_stream=lambda _: None, synchronize=lambda: log.append("wait"))
    monkeypatch.setattr(torch, "from_dlpack", lambda _: log.append("DLPack") or view)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: stream)
    arrays.as_tensor(array)
    assert log == expected


def test_memory_must_be_of_the_primary_context_or_of_a_pool(machine):
    machine.active[0] = 0
    for machine.context in (PRIMARY[1], None):
        arrays.as_tensor(described(IMAGE))
    machine.context = SECOND
    with pytest.raises(InputError, match=r"^the array belongs to a second CUDA context.*autoprimaryctx"):
        arrays.as_tensor(described(IMAGE))
    assert machine.retained == 0


def test_a_second_context_of_pycuda_is_named_whatever_the_image(machine, monkeypatch):
    context = SimpleNamespace(handle=PRIMARY[0])
    pycuda = SimpleNamespace(Context=SimpleNamespace(get_current=lambda: context))
    monkeypatch.setitem(sys.modules, "pycuda.driver", pycuda)
    arrays.as_tensor(IMAGE)
    context.handle = SECOND
    with pytest.raises(InputError, match=r"pycuda has made a second CUDA context.*pycuda\.autoinit"):
        arrays.as_tensor(IMAGE)


def test_arrays_that_cannot_be_read(machine):
    machine.status = 1
    assert arrays.as_tensor(described(IMAGE[:0], data=(0, False))).shape == (0, 14, 3)
    with pytest.raises(InputError, match="not in GPU memory"):
        arrays.as_tensor(described(IMAGE))
    with pytest.raises(InputError, match="cannot be read"):
        arrays.as_tensor(described(IMAGE, typestr="<U1"))


@needs_gpu
@pytest.mark.parametrize("protocol", ["dlpack", "interface"])
@pytest.mark.parametrize("gpu", sorted({0, max(torch.cuda.device_count() - 1, 0)}))
def test_a_frame_is_read_after_its_producer_and_before_its_reuse(gpu, protocol):
    fast = fastseg.compile(tiny_fcn(), IMAGE, device="cuda:0", precision="fp16")
    expected, image = fast.segment(IMAGE), torch.from_numpy(IMAGE).to(gpu)
    frame, producer = torch.zeros_like(image), torch.cuda.Stream(gpu)
    torch.cuda.synchronize(gpu)
    with torch.cuda.stream(producer):
        torch.cuda._sleep(200_000_000)
        frame.copy_(image)

    def export(**options):
        with torch.cuda.stream(producer):
            return frame.__dlpack__(**options)

    fields = {"version": 3, "stream": producer.cuda_stream, "data": (frame.data_ptr(), True)}
    mask = fast.segment(
        SimpleNamespace(__dlpack__=export, __dlpack_device__=frame.__dlpack_device__)
        if protocol == "dlpack"
        else SimpleNamespace(__cuda_array_interface__=frame.__cuda_array_interface__ | fields)
    )
    with torch.cuda.stream(producer):
        frame.zero_()
    assert mask.device == frame.device
    np.testing.assert_array_equal(mask.cpu(), expected)


@needs_gpu
def test_cupy():
    cupy, fast = pytest.importorskip("cupy"), fastseg.compile(tiny_fcn())
    with cupy.cuda.Stream(non_blocking=True):
        mask = fast.segment(cupy.asarray(IMAGE)[..., ::-1], order="bgr")
        np.testing.assert_array_equal(cupy.from_dlpack(mask).get(), fast.segment(IMAGE))


def python_with_pycuda(*arguments):
    """In a process of its own, because a context outlives a test."""
    pytest.importorskip("pycuda")
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.run([sys.executable, *arguments], env=variables, capture_output=True, text=True)


PYCUDA = """
import fastseg, support
fast, image = fastseg.compile(support.tiny_fcn()), support.picture(12, 14)
import pycuda.{}, pycuda.gpuarray
mask = fast.segment(pycuda.gpuarray.to_gpu(image))
print(mask.is_cuda, (mask.cpu().numpy() == fast.segment(image)).all())
"""


@needs_gpu
def test_pycuda_shares_the_context_or_is_refused():
    assert python_with_pycuda("-c", PYCUDA.format("autoprimaryctx")).stdout == "True True\n"
    assert (
        "InputError: pycuda has made a second" in python_with_pycuda("-c", PYCUDA.format("autoinit")).stderr
    )


@needs_gpu
def test_the_pycuda_example():
    done = python_with_pycuda(ROOT / "examples" / "pycuda_frames.py")
    assert done.returncode == 0, done.stderr
    shares = [int(line.split()[-2].rstrip("%")) for line in done.stdout.splitlines()]
    assert len(shares) == 120 and 10 < min(shares) <= max(shares) < 60
