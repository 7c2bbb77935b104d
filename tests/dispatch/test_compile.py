import pytest
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.testing._internal.two_tensor import TwoTensor

import gems_core as gems
from gems_core.conformance.drawing import draw_call
from gems_core.direct.intercept import capture
from gems_core.direct.tracing import custom_op, functional_overload
from gems_core.operators.registry import Overload, built_in
from gems_core.planning.calls import map_tensors
from gems_core.plugin import Draw
from gems_core.plugin.schemas import schema_of

pytestmark = pytest.mark.filterwarnings("ignore:index_reduce", "ignore:The reduce argument")

X = torch.rand(3, 4, generator=torch.Generator().manual_seed(0)).t()
ROWS, CELLS = torch.tensor([2, 0, 3, 1]), torch.tensor([[2, 0, 1], [0, 1, 3]])
INDEXING = [operator for operator in built_in() if operator.family == "indexing"]
OVERLOADS = [Overload(operator, function) for operator in INDEXING for function in operator.functions]
FUNCTIONAL = {each.name: each for each in OVERLOADS if functional_overload(each) is each.function}


@pytest.fixture(autouse=True)
def on_the_interpreter(fresh_settings, monkeypatch):
    monkeypatch.setenv("GEMS_BACKEND", "interpreter")
    torch.compiler.reset()


def test_every_form_that_a_program_can_call_has_a_custom_operator():
    assert [each.name for each in OVERLOADS if functional_overload(each) is None] == ["_index_put_impl_"]


def test_each_custom_operator_takes_atens_arguments():
    overloads = (Overload(operator, function) for operator in built_in() for function in operator.functions)
    for overload in (each for each in overloads if functional_overload(each) is each.function):
        ours = schema_of(custom_op(overload.function)).parameters
        own = [(p.name, p.kind, p.keyword_only) for p in ours if p.name not in overload.operator.flags]
        assert own == [(p.name, p.kind, p.keyword_only) for p in overload.schema.parameters]


def test_a_compiled_direct_call_with_a_number_for_a_tensor_is_atens(outcomes):
    compiled = torch.compile(
        lambda x: gems.ops.mul(gems.ops.neg(x), 0.5), fullgraph=True, backend="aot_eager"
    )
    assert torch.equal(compiled(X), X * -0.5) and outcomes() == [("neg", "served")]


def drawn(overload):
    """The first call that reaches this overload, with finite values."""
    for seed in range(200):
        draw = Draw.seeded(str(seed), torch.float32, (4, 3), layout="permuted", differentiable=True)
        call = draw_call(overload.operator.name, draw)
        if capture(call.function, call.args, call.kwargs).overload.name == overload.name:
            args = map_tensors(lambda x: torch.rand_like(x) if x.is_floating_point() else x, call.args, {})[0]
            return args, call.kwargs
    raise AssertionError(f"no drawn call reaches {overload}")


@pytest.mark.parametrize("name", FUNCTIONAL)
def test_opcheck_passes(name, outcomes):
    (first, *args), kwargs = drawn(FUNCTIONAL[name])
    # A flag that has no rewrite is a promise about the values, which a drawn call may not keep.
    kwargs |= {flag: True for flag, rewrite in FUNCTIONAL[name].operator.flags.items() if rewrite}
    # PyTorch has no derivative for scatter's reduce argument.
    first.requires_grad_("reduce" not in kwargs)
    results = torch.library.opcheck(custom_op(FUNCTIONAL[name].function), (first, *args), kwargs)
    assert set(results.values()) == {"SUCCESS"}
    assert set(outcomes()) == {(FUNCTIONAL[name].operator.name, "served")}


def model(ops, x, rows):
    picked = ops.gather(ops.roll(x, 1, 0), 0, rows[:, None].expand(-1, 3))
    return ops.index_reduce(picked, 0, rows, x, "amax"), ops.any(x, axis=0)


def step(function, ops, x, rows=ROWS):
    x = x.clone().requires_grad_()
    values, flags = function(ops, x, rows)
    return values, flags, torch.autograd.grad(values.square().sum(), x)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("ops", [torch, gems.ops], ids=["overrides", "direct"])
def test_a_full_graph_runs_the_kernels_and_has_stocks_gradients(ops, backend, outcomes):
    expected = step(model, torch, X)
    with gems.use(ops="indexing" if ops is torch else []):
        torch.testing.assert_close(
            step(torch.compile(model, fullgraph=True, backend=backend), ops, X), expected
        )
    assert outcomes()[:4] == [(op, "served") for op in ("roll", "gather", "index_reduce", "any")]


def test_inductor_leaves_direct_calls_to_the_kernels_at_any_size(outcomes):
    @torch.compile(fullgraph=True, dynamic=True)
    def compiled(x, index):
        return gems.ops.flip(gems.ops.gather(x, 0, index, wrap_negative=True), [1])

    for x in (X, torch.rand(3, 9).t()):
        with (
            gems.use(ops="indexing"),
            torch.compiler.set_stance("default" if x is X else "fail_on_recompile"),
        ):
            ours = compiled(x, -CELLS)
        assert torch.equal(ours, x.gather(0, -CELLS % len(x)).flip(1))
    assert outcomes() == [("gather", "served"), ("flip", "served")] * 2


def test_compiled_direct_calls_write_in_place_and_to_out(outcomes):
    def update(x, out):
        gems.ops.index_select(x, 0, ROWS, out=out)
        return gems.ops.index_add_(x, 0, ROWS, out) + 1

    x, out, updated = X.clone(), torch.empty(4, 3), X.index_add(0, ROWS, X[ROWS])
    result = torch.compile(update, fullgraph=True, backend="aot_eager")(x, out)
    assert outcomes() == [("index_select", "served"), ("index_add", "served")]
    torch.testing.assert_close((result, x, out), (updated + 1, updated, X[ROWS]))


def test_dynamo_does_not_trace_into_an_override_behind_a_graph_break(outcomes):
    @torch.compile(backend="eager")
    def compiled(x):
        return torch.compiler.disable(lambda x: x.roll(1), recursive=False)(x + 1)

    with gems.use(ops="indexing"):
        ours = compiled(X)
    assert torch.equal(ours, (X + 1).roll(1)) and outcomes() == [("roll", "served")]


class Wrapping(torch.nn.Module):
    def forward(self, x):
        return gems.ops.gather(x, 0, -CELLS, wrap_negative=True)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "trace", [lambda *example: torch.export.export(*example).module(), torch.jit.trace], ids=["export", "jit"]
)
def test_an_exported_call_still_wraps_negative_indices(trace):
    assert torch.equal(trace(Wrapping(), (X,))(X + 1), (X + 1).gather(0, -CELLS % len(X)))


def test_a_prepared_call_breaks_the_graph_and_runs(outcomes):
    prepared = gems.prepare("roll", X, 1)
    assert torch.equal(torch.compile(lambda x: prepared(x) * 2, backend="eager")(X), X.roll(1) * 2)
    assert outcomes() == [("roll", "served")]


def test_a_wrapper_subclass_is_compiled_with_atens_operator(outcomes):
    compiled = torch.compile(lambda x: gems.ops.flip(x, [0]), fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(TwoTensor(X, X + 1)).b, (X + 1).flip(0))
    assert not outcomes()


def test_tracing_still_works_once_gems_is_off():
    """PyTorch's Python dispatcher would look for ``clone`` at the key that the override has left."""
    torch.ops.aten.clone.default._dispatch_cache.clear()
    with gems.use("interpreter"), enable_python_dispatcher(), gems.record() as log:
        X.clone()
    with enable_python_dispatcher():
        assert torch.equal(X.clone(), X)
    assert [call.op for call in log.calls] == ["clone"]
