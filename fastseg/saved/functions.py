"""The PyTorch functions that a file may name: those that only compute tensors from tensors.

Left out on purpose are those that touch files or print, that take strides, storage or unchecked indices,
that give uninitialised memory, or that belong to another library.
"""

import operator
from typing import Any

import torch

_ELEMENTWISE = """
    abs absolute acos acosh add addcdiv addcmul angle asin asinh atan atan2 atanh bitwise_and bitwise_not
    bitwise_or bitwise_xor __and__ __or__ __xor__ __iand__ __ior__ ceil celu clamp clamp_max clamp_min clip
    complex copysign cos cosh div divide elu eq erf erfc erfinv exp exp2 expm1 floor floor_divide fmax fmin
    fmod frac ge gelu glu greater gt hardshrink hardsigmoid hardswish hardtanh hypot imag isfinite isinf isnan
    le leaky_relu lerp less log log10 log1p log2 log_sigmoid logaddexp logical_and logical_not logical_or
    logical_xor logit lt masked_fill maximum minimum mish mul multiply nan_to_num ne neg polar pow prelu real
    reciprocal relu relu6 remainder round rrelu rsqrt rsub selu sgn sigmoid sign silu sin sinh softplus
    softshrink special_expit sqrt square sub subtract tan tanh threshold true_divide trunc where xlogy
"""
_REDUCING = """
    all amax amin aminmax any argmax argmin argsort cdist cosine_similarity count_nonzero cummax cummin
    cumprod cumsum diff linalg_norm linalg_vector_norm log_softmax logsumexp max mean median min norm prod
    softmax sort std std_mean sum topk var var_mean
"""
_LAYERS = """
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d adaptive_max_pool2d
    adaptive_max_pool3d addmm affine_grid_generator alpha_dropout avg_pool1d avg_pool2d avg_pool3d baddbmm
    batch_norm bmm col2im conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d dropout
    einsum embedding feature_alpha_dropout feature_dropout fft_fft fft_fft2 fft_fftn fft_fftshift fft_ifft
    fft_ifft2 fft_ifftn fft_ifftshift fft_irfft fft_irfft2 fft_irfftn fft_rfft fft_rfft2 fft_rfftn
    grid_sampler group_norm im2col instance_norm layer_norm linear matmul max_pool1d max_pool2d
    max_pool2d_with_indices max_pool3d max_unpool2d mm outer rms_norm scaled_dot_product_attention tensordot
"""
_ARRANGING = """
    alias broadcast_tensors broadcast_to cat channel_shuffle chunk clone concat concatenate constant_pad_nd
    contiguous copy detach diagonal expand expand_as flatten flip gather hstack index index_add index_put
    index_select meshgrid moveaxis movedim mT narrow numpy_T one_hot pad permute pixel_shuffle pixel_unshuffle
    reflection_pad2d repeat repeat_interleave replication_pad2d reshape reshape_as roll rot90 scatter
    scatter_add select select_scatter slice slice_scatter split split_with_sizes squeeze stack swapaxes t
    tensor_split tile to _to_copy transpose tril triu type_as unbind unflatten unfold unsqueeze view view_as
    view_as_complex view_as_real vstack
"""
_MAKING = """
    arange eye fill full full_like linspace new_full new_ones new_zeros ones ones_like rand_like randn_like
    scalar_tensor zero zeros zeros_like
"""
# Only in the overload that works out its own size. The others trust a size and a scale to agree.
_RESIZING = """
    upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_nearest1d upsample_nearest2d
    upsample_nearest3d upsample_trilinear3d _upsample_bicubic2d_aa _upsample_bilinear2d_aa
    _upsample_nearest_exact2d
"""
_PLAIN = (_ELEMENTWISE + _REDUCING + _LAYERS + _ARRANGING + _MAKING).split()
# The reference gives an in-place op a copy.
NAMES = frozenset([*_PLAIN, *(f"{name}_" for name in _PLAIN), *_RESIZING.split()])


def name_of(function: Any) -> str:
    return "getitem" if function is operator.getitem else str(function)


def function_named(name: str) -> Any:
    """Raises ValueError for any that a file may not name."""
    if name == "getitem":
        return operator.getitem
    match name.split("."):
        case ["aten", op, overload] if op in NAMES and (overload == "vec" or "upsample" not in op):
            overloads = getattr(torch.ops.aten, op, None)
            if overloads is not None and overload in overloads.overloads():
                function = getattr(overloads, overload)
                if _only_computes(function._schema):
                    return function
    raise ValueError(f"it calls {name[:80]}, which is not among the functions that a saved model may call")


def _only_computes(schema: Any) -> bool:
    """The same names also cover functions with an `out` argument, and TorchScript's on lists and strings."""
    gives_tensors = {str(result.type) for result in schema.returns} in ({"Tensor"}, {"List[Tensor]"})
    return gives_tensors and not any(
        arg.is_write and (i or arg.is_out) for i, arg in enumerate(schema.arguments)
    )
