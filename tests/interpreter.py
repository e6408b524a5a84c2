"""Makes Triton's interpreter fail on any access outside a kernel's own tensors."""

import numpy as np
import torch
from torch.utils._pytree import tree_leaves


def guard_memory(monkeypatch):
    from triton.runtime import interpreter

    from fastseg.kernels.launch import Launch

    spans = []
    launch = Launch.__call__

    def guarded_launch(self):
        tensors = [x for x in tree_leaves(self.args) if isinstance(x, torch.Tensor)]
        spans[:] = [(x.data_ptr(), x.data_ptr() + x.nbytes) for x in tensors]
        with np.errstate(all="ignore"):
            launch(self)

    def guarded(name, mask_at):
        access = getattr(interpreter.InterpreterBuilder, name)

        def checked(self, pointers, *args, **kwargs):
            used = pointers.data[np.broadcast_to(args[mask_at].data, pointers.data.shape).astype(bool)]
            if used.size:
                low, high = int(used.min()), int(used.max())
                assert any(start <= low and high < end for start, end in spans), f"{name} is out of bounds"
            return access(self, pointers, *args, **kwargs)

        monkeypatch.setattr(interpreter.InterpreterBuilder, name, checked)

    monkeypatch.setattr(Launch, "__call__", guarded_launch)
    guarded("create_masked_load", 0)
    guarded("create_masked_store", 1)

    # Triton 3.6 takes a loop bound with int(array), which NumPy 2.4 refuses for an array of one element.
    patch_tensor = interpreter._patch_lang_tensor

    def with_loop_bounds(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", with_loop_bounds)
