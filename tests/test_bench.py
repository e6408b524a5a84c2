"""`fastseg bench` and bench/. No test depends on how long anything takes, or builds with Inductor."""

import contextlib
import importlib.util
import json
import subprocess
import sys
import types
from dataclasses import replace
from functools import partial
from unittest import mock
from xml.etree import ElementTree

import numpy as np
import parts
import pytest
import run
import suite
import targets
import torch
import torch.nn.functional as F
from PIL import Image
from support import CPU, Net, needs_gpu, tiny_fcn
from torch import nn

import fastseg
from fastseg import CompiledModel, Preprocess
from fastseg.bench import exported, graphs, memory, peers, pictures, profile, timing
from fastseg.bench.work import Expected, Work
from fastseg.cli import bench, main
from fastseg.ir import Node, Shape, Step, ops
from fastseg.models import loading
from fastseg.plan import Layout

TINY = ["bench", "--model", "support:tiny_fcn", "--size", "24x32", "--device", "cpu", "--seconds", "0.01"]
MIB = 2**20


def needs(*modules):
    for module in modules:
        pytest.importorskip(module, reason=f"needs {module}, of the `bench` extra")


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    """A full collection takes longer than all else that these small models need."""
    monkeypatch.setattr("gc.collect", lambda *_: None)
    monkeypatch.setattr("atexit.register", lambda function, *_, **__: function)


@pytest.fixture
def command(capsys):
    def rows(*arguments, status=0):
        assert main([*TINY, "--json", *arguments]) == status
        result = json.loads(capsys.readouterr().out)
        return result, {row["name"]: row for row in result["contenders"]}

    return rows


def conv(classes=5, channels=3, stride=1):
    return nn.Conv2d(channels, classes, 3, stride, 1, bias=False)


def with_attribute():
    model = Net(lambda m, x: m.a(x * m.factor), a=conv())
    model.factor = torch.tensor([1.0, -1.0, 2.0]).view(3, 1, 1)
    return model


MODELS = {
    "padded": (lambda: Net(lambda m, x: m.a(x) + F.pixel_shuffle(m.b(x), 4), a=conv(), b=conv(80, 3, 4)), {}),
    "coarse": (lambda: conv(stride=4), {"order": "bgr", "mean": (9, 99, 199), "std": 60, "scale": 1}),
    "resized": (conv, {"size": (9, 12), "antialias": True}),
    "dict": (lambda: Net(lambda m, x: {"aux": -m.a(x), "out": m.a(x)}, a=conv()), {}),
    "tuple": (lambda: Net(lambda m, x: (m.a(x), x), a=conv()), {}),
    "sigmoid": (lambda: nn.Sequential(conv(), nn.Sigmoid()), {}),
    "one channel": (lambda: Net(lambda m, x: m.a(x)[:, 0], a=conv(1)), {}),
    "300 classes": (lambda: conv(300), {}),
    "grey": (lambda: conv(channels=1), {"mean": 0.5, "std": 0.2}),
    "attribute": (with_attribute, {}),
    "labels": (lambda: Net(lambda m, x: m.a(x.view(len(x), -1)).sigmoid(), a=nn.Linear(1620, 40)), {}),
    "classifier": (lambda: Net(lambda m, x: m.a(x).mean((2, 3)), a=conv(40)), {}),
}


@pytest.mark.filterwarnings("ignore::fastseg.FallbackWarning")
@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_peers_do_the_work_of_segment(name):
    model, preprocess = MODELS[name][0](), Preprocess(**MODELS[name][1])
    frames = pictures.frames(Shape(2, 1 if name == "grey" else 3, 18, 30))
    frames[1] = 255 - frames[1]
    mask = fastseg.compile(model, device="cpu", backend="torch", preprocess=preprocess).segment(frames)
    work = Work(model, preprocess, frames)
    expected = work.expected()
    assert len(mask.unique()) > 1
    assert (work.shape.hw == (20, 32)) == (name == "padded")
    assert (work.layout == torch.channels_last) == (name != "labels")
    assert expected.mask.dtype == mask.dtype
    assert expected.check(mask, torch.float32)[0] > 0.998
    half = torch.compile(work.module(torch.float16), backend="eager", fullgraph=True)
    assert expected.check(half(frames), torch.float16)[1]
    torch.compiler.reset()


def test_only_ties_may_differ():
    mask, margin = torch.zeros(1000), torch.ones(1000)
    margin[:100] = 1e-3
    expected, other = Expected(mask, margin, 1), (torch.arange(1000) < 100).float()
    assert expected.check(other, torch.float16) == (0.9, True)
    assert expected.check(other, torch.float32) == (0.9, False)
    assert expected.check(other.flip(0), torch.float16) == (0.9, False)


def test_json_is_alone_whatever_prints(tmp_path):
    (tmp_path / "loud.py").write_text(
        "import atexit, ctypes, os, torch\n"
        "def model():\n"
        "    ctypes.CDLL(None).puts(b'from C'), os.system('echo from a child')\n"
        "    atexit.register(print, 'at exit')\n"
        "    return torch.nn.Conv2d(3, 4, 1)\n"
    )
    arguments = [*TINY, "--model", "loud:model", "--peers", "eager,tensorrt", "--batch", "2", "--json"]
    done = subprocess.run(
        [sys.executable, "-m", "fastseg", *arguments],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=True,
    )
    result = json.loads(done.stdout)
    assert all(words in done.stderr for words in ("from C", "from a child", "at exit"))
    assert (result["batch"], result["size"], result["absent"]) == (
        2,
        [24, 32],
        {"tensorrt": "it needs a GPU"},
    )
    own, eager = result["contenders"]
    assert eager["ratio"] == eager["median_ms"] / own["median_ms"]
    assert own["median_ms"] <= own["p90_ms"] <= own["p99_ms"]


@pytest.mark.parametrize("peer", ["onnxruntime", "openvino"])
def test_peers_that_read_onnx_agree(peer, command):
    needs("onnx", "onnxscript")
    if not importlib.util.find_spec(peer):  # importing OpenVINO here would send its usage statistics
        pytest.skip(f"needs {peer}, of the `bench` extra")
    result, rows = command("--peers", peer, "--order", "bgr")
    assert rows[peer]["agreement"] > 0.998
    assert "openvino_telemetry" not in sys.modules
    assert result["classes_in_mask"] > 1


def test_torch_compile_gets_weights_that_it_can_freeze(monkeypatch):
    inputs = []

    def inductor(graph, example, **_):
        inputs.extend(example)
        return graph

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", inductor)
    with torch.no_grad():
        peers.torch_compile(tiny_fcn(), torch.zeros(1, 3, 4, 4), graph=False)
    torch.compiler.reset()
    assert [tuple(x.shape) for x in inputs] == [(1, 3, 4, 4)]


def test_peers_that_fail_or_disagree(monkeypatch, capsys):
    def broken(module, x):
        raise RuntimeError("pages\nof advice") from ValueError("the cause\nand more")

    setups = {
        "eager": [peers.Setup("", lambda module, x: lambda: module(x) + 1)],
        "torch.compile": [peers.Setup("a", broken), peers.Setup("b", partial, last_resort=True)],
        "onnxruntime": [peers.Setup("", partial, ("not_a_module",))],
        "tensorrt": [peers.Setup("", broken)],
    }
    monkeypatch.setattr(peers, "setups", lambda name, *_: setups.get(name, setups["tensorrt"]))
    assert main(TINY) == 0
    lines = capsys.readouterr().out.splitlines()
    assert "WRONG 0.00%" in next(line for line in lines if line.startswith("eager "))
    assert next(line for line in lines if line.startswith("torch.compile  ")).endswith(", b")
    assert "torch.compile (a): not run: the cause" in lines
    assert "onnxruntime: not run: not_a_module is not installed" in lines
    assert "tensorrt: not run: the cause" in lines


def test_the_fastest_right_setup_stands_for_a_peer(monkeypatch, command):
    wrong = peers.Setup("wrong", lambda module, x: lambda: module(x) + 1)
    setups = [wrong, peers.Setup("slow", partial), peers.Setup("fast", partial)]
    monkeypatch.setattr(peers, "setups", lambda *_: [*setups, replace(wrong, last_resort=True)])
    times = [[0.002] * 98 + [0.012] * 2, [0.001], [0.008], [0.004]]
    monkeypatch.setattr("fastseg.bench.comparison.interleaved", lambda *_: times)
    _, rows = command("--peers", "eager", "--batch", "11")
    assert (rows["eager"]["settings"], rows["eager"]["ratio"]) == ("fast", 2)
    assert [rows["fastseg"][key] for key in ("p90_ms", "p99_ms", "fps")] == pytest.approx([2, 12, 5000])


def test_a_wrong_mask_of_our_own_fails(monkeypatch, command):
    segment = CompiledModel.segment
    monkeypatch.setattr(CompiledModel, "segment", lambda *args: segment(*args).roll(2, -1))
    assert not command("--peers", "none", status=1)[1]["fastseg"]["agrees"]


def test_peers_take_our_precision(monkeypatch, command):
    seen = []

    def spy(module, x):
        seen.extend(weight.dtype for weight in module.parameters())
        return partial(module, x)

    monkeypatch.setattr(peers, "setups", lambda *_: [peers.Setup("", spy)])
    assert command("--peers", "eager", "--precision", "fp16")[0]["precision"] == "FP16"
    assert set(seen) == {torch.float16}


def test_an_untrained_model_gets_a_mask_with_classes(monkeypatch, command):
    model = nn.Sequential(conv(16), nn.Conv2d(16, 6, 1))
    model[1].bias.data[0] = 100
    monkeypatch.setattr(bench, "load_model", lambda *_, **__: (model, loading.ModelCard()))
    assert command("--peers", "none")[0]["classes_in_mask"] == 1
    assert command("--peers", "none", "--model", "fcn_resnet50")[0]["classes_in_mask"] > 3


def test_frames_have_as_many_bands_as_the_model_takes(command, monkeypatch):
    monkeypatch.setattr(loading, "_imported", lambda _: conv(channels=4))
    assert command("--peers", "none", "--mean", "0.5", "--std", "0.25")[1]["fastseg"]["agrees"]


@pytest.mark.parametrize("channels", [1, 3])
def test_a_picture_of_the_user(channels, tmp_path):
    Image.fromarray(np.uint16([[0, 65535]]).repeat(50, 1)).save(tmp_path / "deep.png")
    frames = pictures.frames(Shape(2, channels, 4, 10), tmp_path / "deep.png")
    assert frames.shape == (2, 4, 10, channels)
    assert (frames[:, :, 0] == 0).all() and (frames[:, :, -1] == 255).all()


@pytest.mark.parametrize(
    "flag", ["--peers=tvm", "--batch=0", "--seconds=0", "--seconds=nan", "--seconds=inf", "--seconds=x"]
)
def test_mistakes_in_arguments(flag, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", flag])
    assert capsys.readouterr().err.count("\n") == 1


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("a.txt", "must end in"),
        ("no/a.png", "No such file"),
        ("dir.png", "not a file"),
        ("a.png", "matplotlib"),
    ],
)
def test_a_chart_is_checked_before_the_model_loads(name, cause, tmp_path, monkeypatch, capsys):
    (tmp_path / "dir.png").mkdir()
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert main(["bench", "--model", "unknown", "--plot", str(tmp_path / name)]) == 1
    assert cause in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["dir.png"]


def test_a_name_stays_text_in_a_chart(tmp_path, monkeypatch, command):
    needs("matplotlib")
    name = r"$\nope{<a>$"
    monkeypatch.setattr(bench, "load_model", lambda *_, **__: (tiny_fcn(), loading.ModelCard()))
    command("--peers", "eager", "--model", name, "--plot", str(tmp_path / "a.svg"))
    assert {f"{name}, 24x32", "fastseg", "eager"} <= set(
        ElementTree.parse(tmp_path / "a.svg").getroot().itertext()
    )


def test_turns_rotate_and_wait_within_the_time(monkeypatch):
    log, clock = [], [0]

    def step(name, ticks):
        log.append(name)
        clock[0] += ticks / 64

    monkeypatch.setattr(timing, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(timing, "waiter", lambda _: partial(step, "", 1))
    short, long = timing.interleaved([partial(step, "a", 1), partial(step, "B", 63)], CPU.device, 1)
    assert "".join(log) == "aaB" + "Baa" + "aaB" + "Baa" + "aaB"
    assert (short, long) == ([2 / 64] * 5, [1] * 5)


def test_memory_counts_what_torch_does_not_allocate():
    before, passing = (
        memory.in_use(CPU.device),
        memory.during(lambda: np.ones(96 * MIB, np.uint8), CPU.device),
    )
    if before is None or passing is None:
        pytest.skip("needs glibc 2.33 and /proc")
    held = np.ones(64 * MIB, np.uint8)
    assert memory.in_use(CPU.device) - before == pytest.approx(held.nbytes, rel=0.1)
    assert passing == pytest.approx(96 * MIB, rel=0.1)


def test_gpu_memory_leaves_out_only_what_torch_caches(monkeypatch):
    segments = [
        {"device": device, "segment_pool_id": pool, "total_size": 100, "allocated_size": 30}
        for device, pool in [(0, (0, 0)), (0, (0, 1)), (1, (0, 0))]
    ]
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (4000, 5000))
    monkeypatch.setattr(torch.cuda, "memory_snapshot", lambda: segments)
    assert memory.in_use(torch.device("cuda:0")) == 930


def test_profile(monkeypatch, capsys):
    monkeypatch.setattr(profile, "ceilings", lambda *_: (1e9, 1e9))
    monkeypatch.setattr(profile, "_seconds", lambda launch, *_: launch() or 1e-3)
    assert main([*TINY, "--peers", "none", "--profile"]) == 0
    row = next(line for line in capsys.readouterr().out.splitlines() if "conv 3x3" in line)
    # 2 x 27 x 8 operations for each of 24 x 32 pixels, before the pool
    assert row.split()[4:9] == ["1000", "25.0%", "332", "3.0x", "arithmetic"]


@needs_gpu
def test_on_a_gpu(command):
    result, rows = command("--device", "cuda", "--peers", "eager", "--profile", "--tune")
    assert (result["precision"], result["absent"], rows["eager"]["agrees"]) == ("FP16", {}, True)
    assert rows["eager"]["peak_bytes"] >= rows["eager"]["call_bytes"] > 0
    assert sum(launch["share"] for launch in result["profile"]["launches"]) == pytest.approx(1)


def test_tune_reaches_compile(monkeypatch, command):
    spy = mock.Mock(wraps=fastseg.compile)
    monkeypatch.setattr("fastseg.cli.model.compile", spy)
    command("--peers", "none", "--tune")
    assert spy.call_args.kwargs["tune"]


def test_demands():
    x = Node(ops.Input(), (), Shape(2, 4, 5, 5))
    weight, bias = torch.zeros(6, 4, 4, 4), torch.zeros(6)
    shortcut = Step(ops.Add(), x, ops.Conv(weight[..., :1, :1], bias))
    cases = [
        (
            Node(ops.Conv(weight, bias), (x,), Shape(2, 6, 5, 5), "", (shortcut,)),
            2 * 300 * (64 + 4),
            384 + 24,
        ),
        (Node(ops.Deconv(weight, bias, (2, 2), (1, 1)), (x,), Shape(2, 6, 10, 10)), 2 * 1200 * 16, 384),
        (Node(ops.Gate(weight[..., :1, :1], bias), (x,), Shape(2, 6, 1, 1)), 2 * 12 * 4, 24),
        (Node(object(), (x,), x.shape), 0, 0),
    ]
    for node, operations, weights in cases:
        layouts = {value: Layout(tuple(value.shape), torch.float16) for value in (x, node)}
        plan = types.SimpleNamespace(layouts=layouts, dtype=torch.float16)
        assert profile.demands(node, plan) == (operations, 2 * (200 + np.prod(node.shape) + weights))


@pytest.fixture
def cuda(monkeypatch):
    """Stand-ins for torch.cuda, and the calls that reach them."""
    log = []

    @contextlib.contextmanager
    def within(name, *_, **__):
        log.append(name)
        yield
        log.append("end")

    for name, value in {
        "Stream": object,
        "CUDAGraph": lambda: types.SimpleNamespace(replay=partial(log.append, "replay")),
        "synchronize": lambda: None,
        "stream": partial(within, "side stream"),
        "graph": partial(within, "capture"),
        "set_sync_debug_mode": log.append,
    }.items():
        monkeypatch.setattr(torch.cuda, name, value)
    return log


def test_a_graph_is_warmed_captured_and_replayed(cuda):
    replay = graphs.graphed(lambda: cuda.append("call") or len(cuda))
    assert cuda == ["side stream", *["call"] * 3, "error", "call", "default", "end", "capture", "call", "end"]
    assert (replay(), cuda[-1]) == (10, "replay")


def test_a_call_that_waits_is_never_captured(cuda):
    def call():
        if cuda[-1] == "error":
            raise RuntimeError("called a synchronizing CUDA operation")

    with pytest.raises(RuntimeError):
        graphs.graphed(call)
    assert cuda[-1] == "default"


def test_onnx_runtime_writes_to_its_bound_buffer(cuda, monkeypatch):
    needs("onnx", "onnxruntime", "onnxscript")
    session = exported._session
    monkeypatch.setattr(exported, "_session", lambda m, x, *_: session(m, x, "CPUExecutionProvider", {}))
    work = Work(tiny_fcn(), Preprocess(), pictures.frames(Shape(1, 3, 24, 32)))
    call = exported.onnx_runtime_on_gpu(work.module(torch.float32), work.frames, nhwc=True, graph=True)
    assert call().any()
    assert work.expected().check(call(), torch.float32)[0] > 0.998


def result(ratio, agrees=True):
    row = {"median_ms": 1.0, "p90_ms": 1.1, "p99_ms": 9.0, "agreement": 0.5, "agrees": True, "ratio": 1.0}
    rows = [{"name": "fastseg"}, {"name": "eager", "call_bytes": 10}]
    rows.append({"name": "torch.compile", "ratio": ratio, "agrees": agrees})
    return {
        "model": "m", "batch": 1, "size": [8, 8], "precision": "FP16", "machine": {"device": "H100"},
        "classes_in_mask": 2, "activation_bytes": 6, "absent": {}, "contenders": [row | own for own in rows],
    }  # fmt: skip


def results(gpu=True, **measured):
    machine = {"device": "H100", "gpu": gpu, "python": "", "torch": "", "fastseg": ""}
    return {"machine": machine, "parts": measured}


def verdicts(results):
    return [(round(figure["value"], 2), figure["met"]) for figure in targets.figures(results)]


def test_figures_are_judged_against_their_targets():
    cases = {str(case): result(1.5 if case.height == 512 else 6) for case in suite.SUITE}
    found = verdicts(results(suite=cases))
    assert found[:4] == [(1, None), (3, True), (1.5, False), (0.6, False)]
    assert found[10] == (1.5, True)  # an FCN needs less than a PAN
    assert {met for _, met in verdicts(results(gpu=False, suite=cases))} == {None}
    cases[str(suite.SUITE[0])] = result(99, agrees=False)
    assert verdicts(results(suite=cases))[1] == (3.31, None)
    assert "WRONG MASK" in targets.markdown(results(suite=cases))


def test_a_cpu_is_judged_against_onnx_runtime():
    def against(model, size):
        record = result(1.9) | {"model": model, "size": size}
        record["contenders"][2]["name"] = "onnxruntime"
        return record

    cases = [("pan-resnet18", [512, 512]), ("pan-resnet18", [352, 480]), ("fcn-resnet50", [512, 512])]
    measured = {str(case): against(*case) for case in cases}
    assert verdicts(results(gpu=False, cpu=measured)) == [(1.9, False), (1.9, True), (1.9, True)]


def test_differences_are_judged_in_their_units():
    measured = results(
        overheads={"a": {"auto": 0.52, "fp16": 0.515, "replay": 0.5}},
        host={"a": {"numpy": 1.5, "device": 1.0}},
        repeats={"a": {"replays": 10_000, "different": 1}},
        logits={"a": {"fastseg": 1.0, "torch.compile": 1.4}},
    )
    assert verdicts(measured) == [(20, False), (0.97, True), (0.5, True), (1, False), (1.4, True)]


@pytest.mark.parametrize("name", ["suite", "logits", "overheads", "host", "repeats", "interfaces"])
def test_each_part_gives_figures(name, monkeypatch):
    monkeypatch.setattr(suite, "build", lambda _: nn.Sequential(conv(), nn.Conv2d(5, 4, 1)))
    monkeypatch.setattr(parts, "REPLAYS", 3)
    monkeypatch.setattr(peers, "setups", lambda *_: [peers.Setup("a stand-in", partial)])
    args = run.parser().parse_args(["--seconds", "0.01", "--peers", "torch.compile"])
    measured = results(**{name: {"a": parts.PARTS[name].measure(suite.Case("tiny", 16, 24), args)}})
    assert targets.figures(json.loads(json.dumps(measured)))


def test_int8_is_held_to_its_targets_on_the_slowest_cases(monkeypatch):
    monkeypatch.setattr(suite, "build", lambda _: nn.Sequential(nn.Conv2d(3, 128, 1), nn.Conv2d(128, 4, 1)))
    monkeypatch.setattr(peers, "setups", lambda *_: [peers.Setup("a stand-in", partial)])
    args = run.parser().parse_args(["--seconds", "0.01", "--peers", "torch.compile"])
    assert (
        len(verdicts(results(int8={"a": run.PARTS["int8"].measure(suite.Case("tiny", 16, 24), args)}))) == 3
    )
    cases = {str(i): {"ms": {"auto": 1 + i, "int8": 5.0}, "over": {"torch.compile": 3.0}} for i in range(8)}
    judged = [verdict for verdict in verdicts(results(int8=cases)) if verdict[1] is not None]
    assert judged == [(3, True), (1.2, False), (1.4, True), (1.6, True)]


def test_a_run_goes_on_after_a_failure(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(run, "ON_GPU", False)
    monkeypatch.setitem(parts.PARTS, "logits", parts.Part(lambda *_: 1 / 0, [parts.PAN]))
    assert run.main(["--parts", "logits", "repeats", "--cases", "pan*", "--out", str(tmp_path)]) == 1
    text = (tmp_path / "results.md").read_text()
    assert text == capsys.readouterr().out
    assert (
        f"- logits, {parts.PAN}: failed: division by zero\n- repeats, {parts.PAN}: skipped: it needs" in text
    )


def test_results_are_joined_and_redrawn(tmp_path):
    needs("matplotlib")
    files = [tmp_path / f"{i}.json" for i in range(3)]
    for file, ratio in zip(files, (1, 4, 9), strict=True):
        file.write_text(json.dumps(results(gpu=ratio < 9, suite={file.stem: result(ratio)})))
    assert run.main(["--out", str(tmp_path), "--redraw", *map(str, files[:2])]) == 0
    assert verdicts(json.loads((tmp_path / "results.json").read_text()))[1] == (2, None)
    assert len(Image.open(tmp_path / "suite.png").getcolors(2**16)) > 9
    with pytest.raises(fastseg.InputError, match="another device"):
        run.join(files)
