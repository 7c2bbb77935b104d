"""Views that move nothing leave a graph, and no result becomes another."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from gems_core.fusion.graphs import fuse_graph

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
