"""What a saved file may hold, and what becomes of one that is damaged or edited."""

import copy
import io
import json
import random
import re
import typing
from dataclasses import fields, replace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from support import CPU, ROOT, Net, assert_best_class, compiled, error
from torch import nn
from torch.utils._pytree import tree_leaves

import fastseg
from fastseg import FastsegError, InputError, ModelError, Preprocess, UnsupportedError, saved
from fastseg.ir import Node, ops, sizes
from fastseg.saved import container, functions, schema
from fastseg.saved.codec import Encoder

pytestmark = pytest.mark.filterwarnings("ignore::fastseg.FallbackWarning")
VERSION_1 = ROOT / "tests" / "data" / "version-1.fastseg"
KNOWN = {name: torch.from_numpy(x) for name, x in np.load(VERSION_1.with_suffix(".npz")).items()}
# What only passes make, after the graph that is saved.
NEVER_TRACED = {
    ops.Gate,
    ops.Identity,
    ops.Normalise,
    ops.Cells,
    ops.Paste,
    ops.Project,
    ops.Pyramid,
    ops.Region,
    ops.Result,
}
NEVER_SET = {
    Node: {"epilogue", "pool", "scale"},
    ops.Conv: {"scales", "keeps_ties"},
    ops.Mask: {"threshold", "upsample"},
    ops.Foreign: {"whole_model"},
}


@pytest.fixture
def parts():
    return container.unpacked(io.BytesIO(VERSION_1.read_bytes()))


def places(value):
    """Each container in a document, with each of its keys."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def records(document, name):
    return [holder for holder, key in places(document) if key == "is" and holder[key] == name]


def written(folder, document, tensors):
    """With the right checksum, as anyone who edits a file can make it."""
    (path := folder / "edited.fastseg").write_bytes(container.packed(document, tensors))
    return path


def test_version_1_gives_its_known_results(target):
    found = saved.read(VERSION_1)
    fast = compiled(found.model, target, preprocess=found.preprocess, strict=False)
    result = fast(KNOWN["x"])
    labels, [foreign, nothing] = result["more"]
    for name, actual in [("out", result["out"]), ("labels", labels), ("foreign", foreign)]:
        assert error(actual, KNOWN[name]) < 1e-5
    assert nothing is None and torch.equal(result["mask"], KNOWN["mask"])
    assert_best_class(fast.segment(KNOWN["image"]), KNOWN["scores"])
    assert (found.classes, found.palette[4]) == (tuple("abcde"), (4, 8, 12))


def test_the_format_has_every_op_and_field(parts):
    kinds = {kind for kind, _ in schema.RECORDS.values()}
    assert set(typing.get_args(ops.Op)) - kinds == NEVER_TRACED
    tracer = "".join(path.read_text() for path in (ROOT / "fastseg" / "trace").glob("*.py"))
    assert {getattr(ops, name) for name in re.findall(r"\bops\.([A-Z]\w+)\(", tracer)} <= kinds
    for kind, tests in schema.RECORDS.values():
        names = kind._fields if issubclass(kind, tuple) else [field.name for field in fields(kind)]
        assert set(names) == set(tests) | NEVER_SET.get(kind, set()), kind
        for field in () if issubclass(kind, tuple) else fields(kind):
            if typing.get_origin(field.type) is typing.Literal:
                assert all(map(tests[field.name], typing.get_args(field.type))), kind
    assert set(schema.FUNCTIONS) == {"input", *sizes.FUNCTIONS}
    assert [name for name in schema.RECORDS if not records(parts[0], name)] == ["fixed", "calibration"]


def test_every_function_on_the_list_exists():
    assert [name for name in functions._PLAIN if not hasattr(torch.ops.aten, name)] == []


def test_a_field_that_a_file_lacks_has_its_default(parts, tmp_path):
    for conv in records(parts[0], "conv"):
        if conv["groups"] == 1:
            del conv["groups"], conv["dilation"]
    assert error(fastseg.load(written(tmp_path, *parts))(KNOWN["x"])["out"], KNOWN["out"]) < 1e-5


def test_a_field_that_the_format_lacks_is_not_dropped():
    with pytest.raises(ValueError, match="no place for the threshold"):
        Encoder()(replace(ops.Mask(2, (1, 1)), threshold=0.5))


def flipped(content, place):
    return content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: b"", "not a saved fastseg model"),
        (lambda content: b"\x89PNG\r\n\x1a\n" + content, "not a saved fastseg model"),
        (lambda content: content[:500], "cut short"),
        (lambda content: content[:-1], "cut short"),
        (lambda content: content + b"\0", "damaged"),
        (lambda content: flipped(content, len(content) - 9), "checksum"),
        (lambda content: flipped(content, content.index(b"0.25") + 3), "checksum"),
        (lambda content: content.replace(b'version\\":1', b'version\\":2'), "version 2.*upgrade"),
        (lambda content: (10**5).to_bytes(8, "little") + b'{"a":' + b"[" * 10**5, "nested too deeply"),
    ],
)
def test_a_damaged_file(damage, message, tmp_path):
    (path := tmp_path / "m.fastseg").write_bytes(damage(VERSION_1.read_bytes()))
    with pytest.raises(ModelError, match=message):
        fastseg.load(path)


def test_what_is_no_saved_model(tmp_path):
    save_file({"weight": torch.ones(1)}, tmp_path / "plain")
    torch.save({}, tmp_path / "pickle")
    for name, message in [
        ("plain", "not a saved"),
        ("pickle", "not a saved"),
        ("x", "no such"),
        ("", "not a file"),
    ]:
        with pytest.raises(ModelError, match=message):
            fastseg.load(tmp_path / name)
    with pytest.raises(InputError, match="path"):
        fastseg.load(nn.ReLU())


def formula(function, *args):
    return {"is": "formula", "function": function, "args": list(args)}


@pytest.mark.parametrize(
    ("name", "field", "value", "message"),
    [
        ("conv", "stride", [0, 1], "does not fit"),
        ("conv", "padding", [2**40, 1], "does not fit"),
        ("conv", "groups", 3, "shape does not follow"),
        ("conv", "weight", {"tensor": "1"}, "conv.weight"),
        ("conv", "scales", 1, "knows no 'scales'"),
        ("conv", "is", "system", "means nothing"),
        ("deconv", "padding", [-1, 1], "does not fit"),
        ("max_pool", "window", [9, 9], "does not fit"),
        ("unpool", "size", [4, 4], "does not fit"),
        ("resize", "scale_factor", [0.01, 2.0], "does not fit"),
        ("extend", "padding", [3, 1], "does not fit"),
        ("channels", "start", 7, "shape does not follow"),
        ("argmax", "classes", 9, "does not fit"),
        ("input", "index", 1, "out of range"),
        ("input", "dtype", {"constant": "uint8"}, "input.dtype"),
        ("output", "shape", [1], "said to return"),
        ("crop", "origin", [formula("pow", 9, formula("pow", 9, 9)), 0], "too large"),
        ("crop", "origin", [formula("truediv", 1, 2), 0], "does not fit"),
        ("crop", "origin", json.loads("[" * 50 + "]" * 50), "nested too deeply"),
        ("node", "inputs", [{"shared": 10**4}], "means nothing"),
        ("sides", "period", 10**4, "size rule"),
        ("preprocess", "std", [0], "std must be above 0"),
        *(
            ("call", "function", {"function": name}, "not among the functions")
            for name in [
                "aten.from_file.default",
                "aten._print.default",
                "aten.set_.source_Tensor",
                "aten.as_strided.default",
                "aten._unsafe_index.Tensor",
                "aten.empty_like.default",
                "aten.upsample_bilinear2d.default",
                "aten.add.out",
                "aten.mul.left_t",
                "aten.add.__class__",
                "torchvision.nms.default",
                "builtins.print",
            ]
        ),
    ],
)
def test_an_inconsistent_file(name, field, value, message, parts, tmp_path):
    records(parts[0], name)[0][field] = value
    with pytest.raises(ModelError, match=message):
        fastseg.load(written(tmp_path, *parts))


def test_a_formula_is_checked_for_each_size(parts, tmp_path):
    batch = formula("input", 0)
    for op in records(parts[0], "channels"):
        op["start"] = formula("product", 1000, formula("floordiv", batch, 5))
    fast = fastseg.load(written(tmp_path, *parts))
    fast(KNOWN["x"])
    with pytest.raises(InputError, match="shape does not follow"):
        fast(torch.zeros(5, 3, 10, 12))


def test_a_value_of_absurd_size_is_not_allocated(parts, tmp_path):
    for op in records(parts[0], "crop"):
        op["origin"] = [2**20, 2**20]
    with pytest.raises(InputError, match="too large"):
        fastseg.load(written(tmp_path, *parts))(KNOWN["x"])


def test_a_call_of_absurd_size_is_not_made(parts, tmp_path):
    huge = {"is": "call", "function": {"function": "aten.ones.default"}, "args": [[2**20, 2**20]]}
    records(parts[0], "foreign")[0]["calls"].insert(0, huge)
    with pytest.raises(ModelError, match="too large"):
        fastseg.load(written(tmp_path, *parts))


def mutate(document, chance):
    spots = list(places(document))
    near = [(holder, key) for holder, key in spots if type(holder[key]) is int]
    holder, key = chance.choice(near if chance.random() < 0.7 else spots)
    other, other_key = chance.choice(spots)
    old = holder[key]
    if type(old) is int and chance.random() < 0.8:
        holder[key] = chance.choice([old + 1, old - 1, 2 * old, -old, 0, 2**31, 2**62])
    elif chance.random() < 0.3:
        del holder[key]
    else:
        holder[key] = chance.choice([None, True, 1.5, "", [], {}, copy.deepcopy(other[other_key])])


def run_mutants(seeds, parts, target):
    """Each is refused, or gives on the kernels what the reference makes of it."""
    ran = 0
    for seed in seeds:
        document = json.loads(json.dumps(parts[0]))
        mutate(document, random.Random(seed))
        try:
            found = container.from_bytes(container.packed(document, parts[1]))
            actual = compiled(found.model, target, strict=False)(KNOWN["x"][:1])
        except FastsegError:
            continue
        expected = fastseg.compile(found.model, device="cpu", backend="torch")(KNOWN["x"][:1])
        for a, b in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
            if b is not None and b.is_floating_point():
                torch.testing.assert_close(a, b, rtol=1e-3, atol=1e-3, equal_nan=True, msg=f"seed {seed}")
        ran += 1
    assert 0 < ran < len(seeds)


def test_edited_files(parts):
    run_mutants(range(60), parts, CPU)


@pytest.mark.exhaustive
@pytest.mark.parametrize("start", range(0, 3000, 100))
def test_many_edited_files(start, parts, target):
    run_mutants(range(start, start + 100), parts, target)


def test_a_call_that_no_file_may_hold_is_refused_when_saving(tmp_path):
    model = Net(lambda _, x: x.as_strided((1, 3, 2, 2), (0, 4, 2, 1)))
    with pytest.raises(UnsupportedError, match=r"cannot be saved.*as_strided"):
        fastseg.compile(model, preprocess=Preprocess(size=(8, 8))).save(tmp_path / "m.fastseg")
    assert list(tmp_path.iterdir()) == []
