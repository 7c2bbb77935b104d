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
