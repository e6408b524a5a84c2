"""Regions on TensorRT's real parser and builder, and on a stand-in for its runtime."""

import contextlib
import re
import sys
from dataclasses import replace
from functools import partialmethod
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from miniatures import MiniPAN
from support import H100, Net, assert_best_class, eager, error, expected_scores, picture, tiny_fcn
from test_cuda_engine import cuda  # noqa: F401
from test_regions import TRANSFORMERS
from torch import nn

import fastseg
from fastseg import CompiledModel, FallbackWarning, Preprocess, UnsupportedError
from fastseg.backends.tensorrt import library, store
from fastseg.backends.tensorrt.export import Part
from fastseg.bench import peers, pictures, untrained
from fastseg.bench.work import Work
from fastseg.cli import doctor
from fastseg.ir import Shape
from fastseg.runner import Options
from fastseg.target import Target, Trust

for needed in ("onnx", "onnxruntime", "onnxscript", "tensorrt_rtx"):
    pytest.importorskip(needed)

import onnx  # noqa: E402
import tensorrt_stand_in as stand_in  # noqa: E402

pytestmark = [
    pytest.mark.skipif(torch.cuda.is_available(), reason="the stand-in reads host memory"),
    pytest.mark.filterwarnings("ignore::fastseg.FallbackWarning"),
]
CARD = replace(H100, tensorrt_problem=None)


EXPORTED = {}


def exported_once(part, path, export=Part.onnx):
    """An export takes half a second, and many tests have the same region."""
    key = store.path_of(part, None).name
    if key not in EXPORTED:
        with export(part) as made:
            EXPORTED[key] = onnx.load(made)
    onnx.save(EXPORTED[key], path)
    return contextlib.nullcontext(str(path))


@pytest.fixture
def trt(cuda, gpu, monkeypatch, tmp_path):  # noqa: F811
    module = stand_in.StandIn()
    monkeypatch.setitem(sys.modules, "tensorrt", module)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    # TensorRT keeps its first logger, so that one must outlive every test.
    monkeypatch.setattr(library._library(), "trt", module)
    monkeypatch.setattr(Part, "onnx", partialmethod(exported_once, tmp_path / "model.onnx"))
    module.cuda, module.files = cuda, lambda: sorted(tmp_path.rglob("*.engine"))
    return module


def compiled(model, precision="fp32", backend="auto", strict=False, target=CARD):
    return CompiledModel(model, Options(target, precision, backend, strict), Preprocess(), None)


def backends(fast, x):
    return [task.backend.name for task in fast.engine(x).plan.tasks]


def two_regions():
    """The first has two outputs, and one of those is read by the second."""

    def forward(net, x):
        a = x.cumsum(3)
        return net.convs(a).atan2(x.flip(2)), a

    return Net(forward, convs=nn.Sequential(nn.Conv2d(3, 3, 1), nn.ReLU(), nn.Conv2d(3, 3, 1)))


def types_of(model, *op_types):
    graph = onnx.shape_inference.infer_shapes(model).graph
    kinds = {value.name: value.type.tensor_type.elem_type for value in (*graph.value_info, *graph.output)}
    names = {kinds[node.output[0]] for node in graph.node if node.op_type in op_types}
    return set(map(onnx.TensorProto.DataType.Name, names))


PRECISIONS = [("auto", "FLOAT16", 1e-2), ("fp32", "FLOAT", 1e-4)]


@pytest.mark.parametrize(("precision", "kind", "tolerance"), PRECISIONS)
@pytest.mark.parametrize("trained", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_a_whole_pan_is_built_and_right(trained, precision, kind, tolerance, trt, request):
    pan = request.getfixturevalue("street") if trained else MiniPAN()
    trt.really_builds, image = True, picture(128, 128)
    fast = compiled(pan, precision, "tensorrt", strict=True)
    assert_best_class(fast.segment(image), expected_scores(pan, image), tolerance)
    assert backends(fast, image) == ["cuda", "tensorrt", "cuda"]
    assert "fallbacks: none" in fast.explain(image)
    (model,) = trt.built
    assert types_of(model, "Conv") == {kind}
    assert "replay" in trt.cuda.calls


@pytest.mark.parametrize(("precision", "kind", "tolerance"), PRECISIONS)
def test_a_segformer_block_is_one_engine(precision, kind, tolerance, trt):
    transformers = pytest.importorskip("transformers")
    config = transformers.SegformerConfig(
        num_encoder_blocks=1, depths=[1], hidden_sizes=[16], num_attention_heads=[2], sr_ratios=[2],
        decoder_hidden_size=8, num_labels=5, initializer_range=0.2,
    )  # fmt: skip
    model, x = transformers.SegformerForSemanticSegmentation(config).eval(), torch.randn(1, 3, 16, 24)
    trt.really_builds, fast = True, compiled(model, precision)
    with pytest.warns(FallbackWarning, match="TensorRT: .*no kernel for") as caught:
        assert error(fast(x).logits, eager(model, x).logits) < tolerance
    assert len(caught) == 1
    assert backends(fast, x).count("tensorrt") == 1 and "torch" not in backends(fast, x)
    assert types_of(*trt.built, "MatMul", "Gemm", "Conv") == {kind}
    assert types_of(*trt.built, "LayerNormalization") == {"FLOAT"}


def test_regions_share_a_workspace_and_keep_off_the_default_stream(trt):
    model, x = two_regions(), torch.randn(2, 3, 4, 5)
    fast = compiled(model)
    for actual, expected in zip(fast(x), eager(model, x), strict=True):
        assert error(actual, expected) < 1e-5
    assert backends(fast, x) == ["tensorrt", "triton", "triton", "tensorrt"]
    first, second = trt.contexts
    assert first.workspace == second.workspace
    assert set(first.streams) == {trt.cuda.stream.cuda_stream}
    arena = fast.engine(x)._arena.data_ptr()
    assert [(first.addresses[name] - arena) % 256 for name in ("output_0", "output_1")] == [0, 0]

    default, trt.cuda.stream.cuda_stream = trt.cuda.stream, 0
    trt.cuda.calls.clear()
    fast.engine(x).launches[0]()
    (_, side, waited_for), back = trt.cuda.calls
    assert (waited_for, back, first.streams[-1]) == (default, ("wait", default, side), side.cuda_stream)


def test_slices_of_a_concatenation_go_through_buffers_of_their_own(trt):
    model = Net(lambda _, x: torch.cat([y := F.avg_pool2d(x, 2), y.cumsum(3)], 1))
    fast, x = compiled(model), torch.randn(2, 8, 4, 6)
    assert error(fast(x), eager(model, x)) < 1e-5
    assert backends(fast, x) == ["cuda", "tensorrt"]
    assert len(fast.engine(x).plan.slices) == 2


def test_what_does_not_fit_fp16_stays_wide_or_runs_again(trt):
    def forward(net, x):
        return ((x.transpose(2, 3) + net.far).softmax(3) + x.mT.pow(2).mean(3, True).rsqrt()).exp().mT * x

    model = Net(forward, far=nn.Buffer(torch.tensor([0, -1e9, 0, 0])))
    fast, x = compiled(model, "auto"), 1000 * torch.randn(1, 3, 4, 4)
    assert error(fast(x), eager(model, x)) < 3e-3
    assert len(trt.built) == 1
    model = Net(lambda _, x: x.exp())
    fast, x = compiled(model, "auto"), torch.full((1, 3, 2, 2), 12.0)
    assert [error(fast(y), y.exp()) < 1e-3 for y in (x, x / 12)] == [True, True]


def test_the_cache_tells_engines_apart_and_survives_damage(trt, monkeypatch):
    model, x = Net(lambda net, x: net.dense(x), dense=nn.Linear(5, 2)), torch.randn(1, 3, 4, 5)

    def builds(x=x, **options):
        before = len(trt.built)
        fast = compiled(model, **options)
        assert error(fast(x), eager(model, x)) < 3e-3
        assert "tensorrt" in backends(fast, x)
        return len(trt.built) - before

    assert [builds(), builds()] == [1, 0]
    (path,) = trt.files()
    whole = path.read_bytes()
    path.write_bytes(whole[:-1])
    assert [builds(), builds()] == [1, 0]
    store.save(path, b"an engine that does not load")
    assert builds() == 1

    model.dense.bias.data[0] += 1
    assert builds() == 1
    (other,) = set(trt.files()) - {path}
    other.write_bytes(whole)  # it loads, and is wrong
    assert [builds(), builds()] == [1, 0]

    part = compiled(model).engine(x).launches[0]._part
    paths = {
        store.path_of(part, CARD.card),
        store.path_of(part, replace(CARD.card, name="another")),
        store.path_of(replace(part, dtype=torch.float16), CARD.card),
        store.path_of(compiled(model).engine(x[:, :, :2]).launches[0]._part, CARD.card),
    }
    monkeypatch.setattr(trt, "__version__", "11.1.0")
    assert len(paths | {store.path_of(part, CARD.card)}) == 5


def test_a_cache_that_cannot_be_written_costs_only_a_log_line(trt, tmp_path, caplog):
    (tmp_path / "fastseg").touch()
    x = torch.randn(1, 3, 4, 5)
    assert error(compiled(Net(lambda _, x: x.cumsum(3)))(x), x.cumsum(3)) < 1e-5
    assert "cannot be kept" in caplog.text


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: F.max_unpool1d(*F.max_pool1d(x[0], 2, return_indices=True), 2)[None], "TensorRT has no"),
        (torch.lgamma, "aten.lgamma.default, and TensorRT cannot get it as ONNX"),
        (lambda x: x.det()[..., None, None], "aten.*det.*, and TensorRT cannot parse it"),
    ],
)
def test_only_what_tensorrt_cannot_read_goes_to_pytorch(function, cause, trt):
    model, x = Net(lambda _, x: function(x.cumsum(3))), torch.rand(1, 3, 4, 4) + torch.eye(4)
    fast = compiled(model)
    with pytest.warns(FallbackWarning) as caught:
        assert error(fast(x), eager(model, x)) < 1e-5
    assert backends(fast, x) == ["tensorrt", "torch"]
    assert re.search(f"PyTorch: .*{cause}", str(caught[-1].message))
    assert re.search(f"fallback to PyTorch: .*{cause}", fast.explain(x))


def no_cuda(*_):
    raise TypeError("pybind11::init(): factory function returned nullptr")


def off_by_a_little(context, stream, execute=stand_in.Context.execute_async_v3):
    execute(context, stream)
    context.array(context.engine.ports[-1])[0, -1, -1, 0] += 0.1
    return True


FAULTS = {
    "could not start CUDA": (stand_in.StandIn, "Builder", no_cuda),
    "could not build it": (stand_in.Builder, "build_serialized_network", lambda *_: None),
    "could not load its engine": (stand_in.Runtime, "deserialize_cuda_engine", lambda *_: None),
    "could not make a context": (stand_in.Engine, "create_execution_context", lambda *_: None),
    "could not take a buffer": (stand_in.Context, "set_tensor_address", lambda *_: False),
    "could not run it": (stand_in.Context, "execute_async_v3", lambda *_: False),
    "is wrong on this card, by 0.1": (stand_in.Context, "execute_async_v3", off_by_a_little),
    "is wrong on this card, by nan": (stand_in.Context, "execute_async_v3", lambda *_: True),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_pytorch_takes_over_and_says_why(fault, trt, monkeypatch):
    monkeypatch.setattr(*FAULTS[fault])
    x, target = torch.randn(1, 3, 4, 5), replace(CARD, trust=Trust())
    fast = compiled(Net(lambda _, x: x.cumsum(3)), target=target)
    assert error(fast(x), x.cumsum(3)) < 1e-5
    assert backends(fast, x) == ["torch"]
    assert f"no kernel for aten.cumsum.default, and TensorRT {fault}" in fast.explain(x)
    assert not trt.files() and not target.trust.failed


def test_a_wrong_region_does_not_cost_the_others_tensorrt(trt, monkeypatch):
    def first_is_wrong(context, stream, execute=stand_in.Context.execute_async_v3):
        return (off_by_a_little if context is trt.contexts[0] else execute)(context, stream)

    monkeypatch.setattr(stand_in.Context, "execute_async_v3", first_is_wrong)
    model = Net(lambda net, x: net.convs(x.cumsum(3)).cumsum(3), convs=two_regions().convs)
    fast, x = compiled(model), torch.randn(1, 3, 4, 5)
    assert error(fast(x), eager(model, x)) < 1e-5
    assert backends(fast, x) == ["torch", "triton", "triton", "tensorrt"]
    assert len(trt.built) == 2


def test_a_region_that_cannot_be_captured_goes_to_pytorch(trt, monkeypatch):
    def capture(launch, real=fastseg.engine.cuda.capture):
        if any(task.backend.name == "tensorrt" for task in launch.__self__.plan.tasks):
            raise RuntimeError("operation not permitted when stream is capturing")
        return real(launch)

    monkeypatch.setattr(fastseg.engine.cuda, "capture", capture)
    fast, x = compiled(Net(lambda _, x: x.cumsum(3))), torch.randn(1, 3, 4, 5)
    assert error(fast(x), x.cumsum(3)) < 1e-5
    assert "TensorRT could not run in a CUDA graph" in fast.explain(x)


def test_strict_refuses_any_fallback(trt):
    x = torch.randn(1, 3, 4, 4)
    with pytest.raises(UnsupportedError, match="fall back to TensorRT: cumsum"):
        compiled(Net(lambda _, x: x.cumsum(3)), strict=True)(x)
    smooth = Net(lambda _, x: F.interpolate(x, 2, mode="bilinear", antialias=True))
    with pytest.raises(UnsupportedError, match=r"PyTorch: .*TensorRT has no antialiased resize"):
        compiled(smooth, backend="tensorrt", strict=True)(x)


def test_the_tensorrt_backend_names_what_is_missing(trt, monkeypatch):
    with pytest.raises(UnsupportedError, match="cannot run on cpu: TensorRT needs a GPU"):
        fastseg.compile(tiny_fcn(), backend="tensorrt")
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    with pytest.raises(UnsupportedError, match="tensorrt is not installed"):
        compiled(
            tiny_fcn(),
            backend="tensorrt",
            target=replace(CARD, tensorrt_problem=fastseg.target._tensorrt_problem()),
        )
    monkeypatch.setitem(sys.modules, "tensorrt", SimpleNamespace(__version__="8.6.1"))
    with pytest.raises(library.Failure, match=r"8\.6\.1 is not supported"):
        library._library.__wrapped__()


def test_the_peer_and_doctor_run_the_tensorrt_backend(trt, monkeypatch):
    monkeypatch.setattr(Target, "of", lambda _: CARD)
    work = Work(untrained.enliven(tiny_fcn()), Preprocess(), pictures.frames(Shape(1, 3, 16, 24)))
    (setup,) = peers.setups("tensorrt", torch.device("cuda"))
    assert work.expected().check(setup.start(work, torch.float16)(), torch.float16)[1]
    assert types_of(*trt.built, "Conv") == {"FLOAT16"}
    assert doctor._trial(CARD, "tensorrt") is None
    monkeypatch.setattr(trt, "Builder", no_cuda)
    monkeypatch.setattr(trt, "__version__", "11.1.0")
    assert "could not start CUDA" in doctor._trial(CARD, "tensorrt")


def every_op(net, x):
    y = F.max_pool2d(F.hardswish(net.conv(F.pad(x, (1, 2, 2, 1), "reflect"))), 3, 2, 1, ceil_mode=True)
    y = F.silu(net.norm(F.avg_pool2d(y, 2, 1, 1, count_include_pad=False)))
    y = net.up(y * y.mean((2, 3), keepdim=True).sigmoid())[:, 1:, 1:-1, 2:]
    parts = [
        F.interpolate(y, (9, 7), mode=mode) for mode in ("nearest", "nearest-exact", "bilinear", "bicubic")
    ]
    parts.append(F.interpolate(F.adaptive_avg_pool2d(y, 2), (9, 7), mode="bilinear", align_corners=True))
    return torch.cat([F.mish(F.elu(F.gelu(part))) for part in parts], 1).softmax(1)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("precision", "kind", "tolerance"), PRECISIONS)
def test_our_own_ops_are_built_and_right(precision, kind, tolerance, trt):
    layers = {
        "conv": nn.Conv2d(3, 6, 3, groups=3),
        "norm": nn.GroupNorm(2, 6),
        "up": nn.ConvTranspose2d(6, 4, 4, 2),
    }
    model, x = Net(every_op, **layers), torch.randn(2, 3, 10, 12)
    trt.really_builds = True
    assert error(compiled(model, precision, "tensorrt", strict=True)(x), eager(model, x)) < tolerance


@pytest.mark.exhaustive
def test_a_swin_backbone_is_built_and_right(trt):
    model, x = TRANSFORMERS["swin"](pytest.importorskip("transformers")).eval(), torch.randn(1, 3, 40, 56)
    trt.really_builds, fast = True, compiled(model, "auto", "tensorrt", strict=True)
    assert error(fast(x).logits, eager(model, x).logits) < 1e-2
