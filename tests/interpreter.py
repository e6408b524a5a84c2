"""Makes Triton's interpreter fail on any access outside a kernel's own tensors."""

import numpy as np
import torch


def holds(tensor, addresses):
    """Whether all the addresses are elements of the tensor, which may be a rectangle of a larger one."""
    rest = (addresses.astype(np.int64) - tensor.data_ptr()) // tensor.itemsize
    axes = (
        [(tensor.numel(), 1)] if tensor.is_contiguous() else zip(tensor.shape, tensor.stride(), strict=True)
    )
    for size, stride in axes:
        if size != 1:
            rest -= (rest // stride).clip(0, size - 1) * stride
    return not rest.any()


def guard_memory(monkeypatch):
    from triton.runtime import interpreter

    from fastseg.kernels.launch import Launch

    tensors, patched = [], {}
    launch = Launch.__call__

    def guarded_launch(self):
        tensors[:] = [x for x in self.leaves if isinstance(x, torch.Tensor)]
        patched.clear()
        with np.errstate(all="ignore"):
            launch(self)

    def guarded(name, mask_at):
        access = getattr(interpreter.InterpreterBuilder, name)

        def checked(self, pointers, *args, **kwargs):
            used = pointers.data[np.broadcast_to(args[mask_at].data, pointers.data.shape).astype(bool)]
            if used.size:
                near = (x for x in tensors if holds(x, used[:1]))
                assert any(holds(x, used) for x in near), f"{name} is out of bounds"
            return access(self, pointers, *args, **kwargs)

        monkeypatch.setattr(interpreter.InterpreterBuilder, name, checked)

    monkeypatch.setattr(Launch, "__call__", guarded_launch)
    guarded("create_masked_load", 0)
    guarded("create_masked_store", 1)

    # The interpreter patches its language anew for every call of a function, which takes most of its time.
    patch_language = interpreter._patch_lang

    def once_in_a_launch(function):
        if function.__module__ not in patched:
            patched[function.__module__] = patch_language(function)
        return patched[function.__module__]

    monkeypatch.setattr(interpreter, "_patch_lang", once_in_a_launch)

    # Triton 3.6 takes a loop bound with int(array), which NumPy 2.4 refuses for an array of one element.
    patch_tensor = interpreter._patch_lang_tensor

    def with_loop_bounds(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", with_loop_bounds)
