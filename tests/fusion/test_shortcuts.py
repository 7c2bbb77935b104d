"""A graph spares the host what calls it can, and no result becomes another."""

import copy

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import gems_core as gems
from gems_core.fusion.graphs import fuse_graph
from gems_core.fusion.plugin import fused

from .tiny import fused_calls

X = torch.arange(24.0).view(4, 6)


def rewritten(function):
    module = fuse_graph(make_fx(function, tracing_mode="fake")(X))
    calls = [node.target for node in module.graph.nodes if node.op == "call_method"]
    return module.forward([X]), calls[1:]  # The first empties the list of arguments.


@pytest.mark.parametrize(
    ("function", "calls"),
    [
        (lambda x: x.t().detach().t() @ x.t(), ["t", "mm"]),
        (lambda x: x.view(2, 12).view(-1).view(6, 4) @ x, ["view", "mm"]),
        (lambda x: (x @ x.t()).t().t(), ["t", "mm"]),
        (lambda x: (x @ x.t()).t(), ["t", "mm", "t"]),
        (lambda x: x[1:].t().t() @ x[:3].t(), ["t", "mm"]),
    ],
)
def test_idle_views_are_dropped(function, calls):
    result, left = rewritten(function)
    assert torch.equal(result, function(X)) and left == calls


def test_a_result_stays_a_tensor_of_its_own():
    def function(x):
        y = x @ x.t()
        return y, y.detach(), x.t().t()

    results, _ = rewritten(function)
    assert len({id(each) for each in (X, *results)}) == 4


@pytest.mark.parametrize(("dtype", "calls"), [(torch.float64, ["to"]), (torch.float32, [])])
def test_a_cast_takes_the_quicker_call_only_if_that_copies_too(dtype, calls):
    result, left = rewritten(lambda x: torch.ops.aten._to_copy(x, dtype=dtype))
    assert torch.equal(result, X.to(dtype)) and result.data_ptr() != X.data_ptr() and left == calls


def test_a_counter_is_raised_in_place_after_its_last_reader(calls):
    def function(count, other, x):
        raised = count + 1
        result = x @ x.t() * count + raised
        count.copy_(raised), other.copy_(other + 2)
        return result

    def arguments():
        return [torch.tensor(3), torch.tensor(5), X]

    module = fuse_graph(make_fx(function, tracing_mode="fake")(*arguments()))
    given = arguments()
    assert torch.equal(module.forward(list(given)), function(*arguments())) and given[:2] == [4, 7]
    assert module.graph.find_nodes(op="call_function", target=torch._foreach_add_)


def test_small_casts_of_inputs_and_of_results_are_one_call_each(calls):
    def function(x, *weights):
        products = [x @ weight.double() for weight in weights]
        return [y.t().float().t() for y in products]

    given = [X.double(), *(X.t() + n for n in range(18))]
    module = fuse_graph(make_fx(function, tracing_mode="fake")(*given))
    torch.testing.assert_close(list(module.forward(list(given))), function(*given), rtol=0, atol=0)
    groups = module.graph.find_nodes(op="call_function", target=fused)
    assert sorted(len(node.args[0]) for node in groups) == [2, 2, 16, 16] and fused_calls(calls) == 4


def test_large_casts_stay_apart_so_that_each_is_freed_after_its_use():
    large = torch.empty(2**12, 2**11)
    graph = make_fx(lambda x, y: x.half() @ y.half(), tracing_mode="fake")(large, large.t())
    assert not fuse_graph(graph).graph.find_nodes(op="call_function", target=fused)


@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize("training", [True, False])
def test_batch_norm_saves_running_statistics_only_if_its_gradient_needs_them(affine, training, calls):
    plain = nn.Sequential(nn.BatchNorm1d(6, affine=affine), nn.Tanh()).train(training)
    found = []
    for module in (plain, gems.fuse(copy.deepcopy(plain))):
        x = X.sin().bfloat16().requires_grad_()
        y = module(x)
        vectors = sum(each.shape == (6,) for each in getattr(y.grad_fn, "saved_tensors", ()))
        y.backward(X.cos().bfloat16())
        found.append([x.grad, *module.buffers(), *(weight.grad for weight in module.parameters())])
    torch.testing.assert_close(*found)
    assert fused_calls(calls) and (vectors == 3 or not (affine and training))
