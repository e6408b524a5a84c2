"""What our kernels lack runs in PyTorch, in as few launches as possible."""

import random
import re
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from support import CPU, Net, assert_best_class, compiled, eager, error, normalised, picture
from test_compile import traces  # noqa: F401
from torch import nn

from fastseg import FallbackWarning, reference
from fastseg.ir import Graph, Node, Shape, ops
from fastseg.plan import Policy, plan
from fastseg.weights import Weights

pytestmark = pytest.mark.filterwarnings("ignore::fastseg.FallbackWarning")
SHAPE = Shape(1, 2, 3, 4)


def regions(fast, x):
    return [task for task in fast.engine(x).plan.tasks if isinstance(task.node.op, ops.Region)]


def foreign(function, *inputs):
    call = ops.Call(function, tuple(ops.Argument(i, x.shape) for i, x in enumerate(inputs)))
    return Node(ops.Foreign((call,), f"no kernel for {function}"), inputs, SHAPE)


def conv(x):
    return Node(ops.Conv(torch.randn(2, 2, 1, 1) / 2, torch.randn(2)), (x,), SHAPE)


def planned(*outputs):
    return plan(Graph(outputs), CPU, torch.float32, Weights(), {}, Policy())


def test_light_ops_between_unknown_ones_join_them(target):
    def forward(net, x):
        y = net.first(x)
        z = net.norm(F.gelu(2 * y.cumsum(3) + y)).flip(2)
        return net.last(z.relu())

    model = Net(forward, first=nn.Conv2d(3, 4, 1), norm=nn.GroupNorm(2, 4), last=nn.Conv2d(4, 2, 1))
    fast, x = compiled(model, target, strict=False), torch.randn(2, 3, 4, 5)
    assert error(fast(x), eager(model, x)) < 1e-5
    assert len(regions(fast, x)) == 1
    text = fast.explain(x)
    assert re.search(r"torch +region of \d layers: aten.cumsum.* \[1\] \[2\]", text)
    assert re.search(r"\[\d\] fallback to PyTorch: flip: no kernel for aten.flip.default", text)


def test_a_region_has_several_inputs_and_outputs_and_never_waits_for_itself(target):
    def forward(net, x):
        a, b = x.cumsum(3), net.side(x).flip(3)
        tokens = x.flatten(2).mT
        y = net.middle(torch.cat([a, b], 1))
        return (y.flatten(2).mT + tokens).cumsum(1), b, y

    model = Net(forward, side=nn.Conv2d(3, 5, 1), middle=nn.Conv2d(8, 3, 1))
    fast, x = compiled(model, target, strict=False), torch.randn(2, 3, 4, 5)
    for actual, expected in zip(fast(x), eager(model, x), strict=True):
        assert error(actual, expected) < 1e-5
    first, _ = regions(fast, x)
    assert (len(first.node.inputs), len(first.results)) == (2, 3)


def test_only_a_regions_outputs_are_rounded_and_each_is_checked(gpu):
    model, x = Net(lambda _, x: (x.exp().log(), x.flip(3).exp())), torch.full((1, 3, 2, 2), 12.0)
    assert error(compiled(model, gpu, "fp16", strict=False)(x)[0], x) < 1e-3
    assert error(compiled(model, gpu, "auto", strict=False)(x)[1], x.exp()) < 1e-5


def test_fp16_on_a_cpu_rounds_each_layer_and_is_no_fallback():
    model = nn.Sequential(nn.Conv2d(1, 1, 1), nn.Conv2d(1, 1, 1))
    for layer, bias in zip(model, (2048, -2048), strict=True):
        nn.init.ones_(layer.weight), nn.init.constant_(layer.bias, bias)
    assert not compiled(model, CPU, "fp16")(torch.full((1, 1, 2, 2), 0.5)).any()


def test_values_inside_a_region_are_freed_after_their_last_use():
    made, alive = [], []

    def step(x):
        alive.append(sum(ref() is not None for ref in made))
        made.append(weakref.ref((y := x + 1).untyped_storage()))
        return y

    y = Node(ops.Input(), (), SHAPE)
    for _ in range(6):
        y = foreign(step, y)
    reference.run(planned(y).graph, torch.zeros(SHAPE))
    assert alive == [0, 1, 1, 1, 1, 1]


@pytest.mark.parametrize("seed", range(20))
def test_random_graphs_keep_their_values_in_the_fewest_regions(seed):
    choose, nodes = random.Random(seed), [Node(ops.Input(), (), SHAPE)]
    needed = {nodes[0]: (0, False)}  # the regions on the longest path here, and whether it ends in one
    for _ in range(40):
        a, b = choose.choices(nodes[-5:], k=2)
        if choose.random() < 0.5:
            nodes.append(foreign(torch.ops.aten.atan2.default, a, b))
            needed[nodes[-1]] = max(needed[x][0] + (not needed[x][1]) for x in (a, b)), True
        else:
            nodes.append(conv(a))
            needed[nodes[-1]] = needed[a][0], False
    outputs, x = choose.sample(nodes[1:], 4), torch.randn(SHAPE)
    made = planned(*outputs)
    assert sum(task.backend.name == "torch" for task in made.tasks) == max(needed[y][0] for y in outputs)
    for actual, expected in zip(
        reference.run(made.graph, x), reference.run(Graph(tuple(outputs)), x), strict=True
    ):
        assert torch.equal(actual, expected)


def test_thousands_of_nodes_are_one_launch_with_no_arena_of_their_own():
    y = Node(ops.Input(), (), SHAPE)
    for _ in range(2500):
        y = Node(ops.Identity(), (foreign(torch.ops.aten.sin.default, y),), SHAPE)
    made = planned(foreign(torch.ops.aten.sin.default, y))
    assert (len(made.tasks), made.arena_bytes) == (1, 256)


def test_views_of_other_types_do_not_mind_our_layout():
    model, x = Net(lambda _, x: (x > 0).view(1, -1).float() * x.view(1, -1)), torch.randn(1, 3, 4, 5)
    assert error(compiled(model, CPU, strict=False)(x), eager(model, x)) == 0


def test_many_causes_give_one_short_warning():
    model = Net(lambda _, x: x.sin().cos().tan().erf().atan().sinh().cosh().flip(2))
    with pytest.warns(FallbackWarning, match="and 5 more, which explain") as caught:
        compiled(model, CPU, strict=False)(torch.randn(1, 3, 2, 2))
    assert len(caught) == 1 and len(str(caught[0].message)) < 250


def segformer(transformers):
    config = transformers.SegformerConfig(
        num_encoder_blocks=2, depths=[1, 1], hidden_sizes=[8, 16], num_attention_heads=[1, 2],
        sr_ratios=[2, 1], decoder_hidden_size=16, num_labels=5, initializer_range=0.2,
    )  # fmt: skip
    return transformers.SegformerForSemanticSegmentation(config)


def upernet(transformers, backbone):
    config = transformers.UperNetConfig(
        backbone_config=backbone, hidden_size=16, num_labels=5, pool_scales=[1, 2], use_auxiliary_head=False,
        initializer_range=0.2,
    )  # fmt: skip
    return transformers.UperNetForSemanticSegmentation(config)


STAGES = {"out_features": ["stage1", "stage2"], "initializer_range": 0.2}
TRANSFORMERS = {
    "segformer": segformer,
    "convnext": lambda t: upernet(
        t, t.ConvNextConfig(num_stages=2, depths=[1, 1], hidden_sizes=[8, 16], **STAGES)
    ),
    "swin": lambda t: upernet(
        t, t.SwinConfig(embed_dim=8, depths=[2, 1], num_heads=[1, 2], window_size=4, **STAGES)
    ),
}


@pytest.mark.parametrize("name", TRANSFORMERS)
@pytest.mark.parametrize("by_name", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_models_of_transformers(name, by_name, traces):  # noqa: F811
    model = TRANSFORMERS[name](pytest.importorskip("transformers")).eval()
    fast, image, x = compiled(model, CPU, strict=False), picture(40, 56), torch.randn(1, 3, 32, 48)
    with warnings.catch_warnings(record=True, action="always") as caught:
        scores = F.interpolate(eager(model, normalised(image)).logits, (40, 56), mode="bilinear")
        assert_best_class(fast.segment(image), scores[0])
        expected, actual = eager(model, x), fast(x)
    assert sum(warning.category is FallbackWarning for warning in caught) == (name != "convnext")
    assert type(actual) is type(expected) and error(actual.logits, expected.logits) < 1e-5
    assert len(traces) == (2 if name == "swin" else 1)
    assert "whole model" not in fast.explain(x)
    if by_name or name == "segformer":
        named = fast(pixel_values=x)
        assert type(named) is type(expected) and torch.equal(named.logits, actual.logits)
