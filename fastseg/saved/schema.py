"""The format: every record that a file may hold, with its fields and what each may be.

Files outlive the classes, so a name here never changes its meaning. A new field needs a default that keeps
the meaning of the files without it.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from fastseg.ir import Formula, Graph, Node, Shape, ops
from fastseg.plan.planner import MAX_SIDE
from fastseg.preprocess import Preprocess
from fastseg.probe import Opening, Sides, SizeRule
from fastseg.quantise.record import LARGEST_SCALE, SMALLEST_SCALE, Calibration
from fastseg.saved.contents import Form, Model, Path, Saved
from fastseg.saved.nests import KINDS, Nest
from fastseg.signature import Fixed, Output, Slot

Test: TypeAlias = Callable[[Any], bool]

_DTYPES = [
    torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float16, torch.bfloat16,
    torch.float32, torch.float64, torch.complex64, torch.complex128,
]  # fmt: skip
_FORMATS = [torch.strided, torch.contiguous_format, torch.channels_last, torch.preserve_format]
# What JSON has no word for. The device stands for whichever the model runs on.
CONSTANTS: dict[str, Any] = {
    **{str(value).removeprefix("torch."): value for value in (*_DTYPES, *_FORMATS)},
    **{name: float(name) for name in ("inf", "-inf", "nan")},
    "cpu": torch.device("cpu"),
}


def a(*kinds: type) -> Test:
    return lambda value: type(value) in kinds


def among(*choices: Any) -> Test:
    return lambda value: any(type(value) is type(choice) and value == choice for choice in choices)


def whole(least: int, most: int = MAX_SIDE) -> Test:
    return lambda value: type(value) is int and least <= value <= most


def between(least: float, most: float) -> Test:
    return lambda value: type(value) is float and least <= value <= most


def either(*tests: Test) -> Test:
    return lambda value: any(test(value) for test in tests)


def optional(test: Test) -> Test:
    return either(among(None), test)


def several(test: Test, least: int = 0, most: int = 2**16) -> Test:
    return lambda value: type(value) is tuple and least <= len(value) <= most and all(map(test, value))


def pair(test: Test) -> Test:
    return several(test, 2, 2)


def floats(rank: int) -> Test:
    return lambda x: isinstance(x, Tensor) and (x.dtype, x.ndim) == (torch.float32, rank) and x.numel() > 0


def _argument(value: Any) -> bool:
    return several(_argument)(value) or isinstance(value, Tensor) or _PLAIN_ARGUMENT(value)


_PLAIN_ARGUMENT = optional(
    a(bool, int, float, str, Formula, ops.Argument, ops.Earlier, *map(type, CONSTANTS.values()))
)
FLAG, TEXT, NUMBER = a(bool), a(str), a(int, float)
SIZE = a(int, Formula)  # `checks` sees its value
PAIR, FACTORS = pair(SIZE), optional(pair(a(int, float, Formula)))
LAYER = {"weight": floats(4), "bias": floats(1), "stride": PAIR, "padding": PAIR}
WINDOW = {"window": PAIR, "stride": PAIR, "padding": PAIR}
ACTIVATIONS = (
    "relu", "clamp", "leaky_relu", "hardsigmoid", "hardswish", "sigmoid", "silu", "tanh", "elu", "gelu",
    "gelu_tanh", "mish",
)  # fmt: skip
FUNCTIONS = (
    "input", "sum", "product", "floordiv", "truediv", "mod", "pow", "min", "max", "floor", "ceil", "trunc",
    "round", "float", "eq", "ne", "lt", "le", "not", "all", "any", "slice_start",
)  # fmt: skip

Table: TypeAlias = dict[str, tuple[type, dict[str, Test]]]
OPS: Table = {
    "input": (ops.Input, {"dtype": among(torch.float32), "index": whole(0)}),
    "constant": (ops.Constant, {"value": floats(4)}),
    "conv": (ops.Conv, {**LAYER, "dilation": PAIR, "groups": whole(1)}),
    "deconv": (ops.Deconv, LAYER),
    "max_pool": (ops.MaxPool, {**WINDOW, "dilation": PAIR}),
    "avg_pool": (ops.AvgPool, {**WINDOW, "count_padding": FLAG, "ceil_mode": FLAG}),
    "winners": (ops.Winners, WINDOW),
    "unpool": (ops.Unpool, {"pool": a(ops.Winners), "size": PAIR}),
    "mean": (ops.Mean, {}),
    "resize": (
        ops.Resize,
        {
            "mode": among("bilinear", "nearest", "nearest-exact"),
            "size": PAIR,
            "align_corners": FLAG,
            "scale_factor": FACTORS,
            "origin": PAIR,
        },
    ),
    "resample": (
        ops.Resample,
        {
            "mode": among("area", "bicubic", "bilinear"),
            "align_corners": FLAG,
            "scale_factor": FACTORS,
            "antialias": FLAG,
        },
    ),
    "extend": (ops.Extend, {"mode": among("reflect", "replicate", "circular"), "padding": PAIR}),
    "crop": (ops.Crop, {"origin": PAIR}),
    "concat": (ops.Concat, {}),
    "channels": (ops.Channels, {"start": SIZE}),
    "group_norm": (ops.GroupNorm, {"groups": whole(1), "eps": NUMBER}),
    "across_channels": (
        ops.AcrossChannels,
        {"kind": among("softmax", "log_softmax", "layer_norm"), "eps": NUMBER},
    ),
    "reshape": (ops.Reshape, {}),
    "add": (ops.Add, {}),
    "mul": (ops.Mul, {}),
    "activation": (ops.Activation, {"kind": among(*ACTIVATIONS), "numbers": pair(a(float))}),
    "argmax": (ops.Mask, {"classes": SIZE, "size": PAIR}),
    "foreign": (ops.Foreign, {"calls": several(a(ops.Call), 1), "reason": TEXT, "capturable": FLAG}),
}

RECORDS: Table = {
    **OPS,
    "call": (
        ops.Call,
        {
            "function": lambda value: value is operator.getitem or isinstance(value, torch._ops.OpOverload),
            "args": several(_argument),
            "kwargs": several(lambda item: pair(_argument)(item) and TEXT(item[0])),
        },
    ),
    "argument": (ops.Argument, {"index": whole(0), "shape": either(a(Shape), several(SIZE, 0, 16))}),
    "earlier": (ops.Earlier, {"index": whole(0)}),
    "formula": (
        Formula,
        {"function": among(*FUNCTIONS), "args": several(optional(a(bool, int, float, Formula)), 1, 256)},
    ),
    "shape": (Shape, dict.fromkeys("nchw", SIZE)),
    "node": (
        Node,
        {
            "op": a(*(kind for kind, _ in OPS.values())),
            "inputs": several(a(Node)),
            "shape": a(Shape),
            "name": TEXT,
        },
    ),
    "graph": (Graph, {"outputs": several(a(Node), 1)}),
    "slot": (Slot, {"rank": whole(0, 4)}),
    "fixed": (Fixed, {"value": optional(a(bool, int, float, str)), "kind": TEXT}),
    "output": (Output, {"shape": several(SIZE, 0, 16), "dtype": among(None, torch.int64)}),
    "nest": (
        Nest,
        {
            "kind": among(*KINDS),
            "items": several(optional(a(Nest, Slot, Fixed, Output))),
            "keys": several(a(str, int)),
        },
    ),
    "path": (
        Path,
        {
            "graph": a(Graph),
            "guards": several(a(bool, Formula)),
            "results": a(Nest, Output),
            "example": several(lambda shape: type(shape) is Shape and all(map(whole(1, 2**31), shape)), 1),
            "ending": among(None, "sigmoid", "softmax", "log_softmax"),
        },
    ),
    "sides": (Sides, {"taken": lambda text: TEXT(text) and len(text) <= 2**12, "period": whole(1)}),
    "size_rule": (SizeRule, {"heights": a(Sides), "widths": a(Sides), "too_small": pair(whole(0, 2**31))}),
    "form": (Form, {"arguments": a(Nest), "paths": several(a(Path), 1, 64), "sizes": optional(a(SizeRule))}),
    "opening": (
        Opening,
        {
            "grey": FLAG,
            "full_scale": among(None, 1, 255),
            "size": optional(pair(whole(1))),
            "channels": optional(whole(1)),
        },
    ),
    "model": (Model, {"forms": several(a(Form), 1, 64), "opening": a(Opening), "keyword": optional(TEXT)}),
    "preprocess": (
        Preprocess,
        {
            "size": optional(pair(a(int))),
            "mean": several(NUMBER),
            "std": several(NUMBER),
            "scale": NUMBER,
            "order": TEXT,
            "antialias": FLAG,
        },
    ),
    "calibration": (
        Calibration,
        {
            "agreement": between(0, 1),
            "frames": whole(1),
            "held_out": whole(1),
            "kept_wide": whole(0),
            "scales": several(
                lambda item: (
                    pair(bool)(item) and TEXT(item[0]) and between(SMALLEST_SCALE, LARGEST_SCALE)(item[1])
                )
            ),
        },
    ),
    "saved": (
        Saved,
        {
            "model": a(Model),
            "preprocess": a(Preprocess),
            "classes": optional(several(TEXT, 0, 2**20)),
            "palette": several(several(whole(0, 255), 3, 3), 1, 2**20),
            "calibration": optional(a(Calibration)),
        },
    ),
}
