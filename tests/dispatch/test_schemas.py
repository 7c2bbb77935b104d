"""One declaration takes any schema, through Python's runner and through the gate."""

import pytest
import torch

import gems_core as gems
from gems_core.backends import discovery
from gems_core.conformance.catalog import Selection, select
from gems_core.conformance.runner import run_here
from gems_core.conformance.subject import Subject
from gems_core.dispatch import overrides
from gems_core.plugin import empty

from .declarations import WIDE, declared, plugin_of

aten = torch.ops.aten


@pytest.fixture
def declare(acme, removable):
    """Installs a plugin, or one that has just these operators."""

    def install(*operators, plugin=None):
        discovery.plugins().add(plugin or plugin_of(*operators), "wide", "gems-wide", "1")

    return install


def ramp(device, *shape):
    return torch.linspace(-2, 3, torch.Size(shape).numel()).sin().view(shape).to(device)


CALLS = {
    "add_": lambda on, n: ramp(on, n, 9).add_(ramp(on, 9), alpha=n),
    "add_ a number": lambda on, n: ramp(on, n, 9).add_(n + 0.1),
    "add_ a 0-d CPU tensor": lambda on, n: ramp(on, n, 9).add_(torch.tensor(n + 0.1)),
    "cat": lambda on, n: torch.cat([ramp(on, 3, n * 4), ramp(on, 8, 3).t(), ramp(on, 3, 0)], 1),
    "cat out=": lambda on, n: torch.cat([ramp(on, n * 4)] * 2, out=torch.empty(n * 8, device=on)),
    "arange": lambda on, n: torch.arange(n * 30, device=on),
    "arange with a step": lambda on, n: torch.arange(-n, 300, n, device=on),
    "native_layer_norm": lambda on, n: aten.native_layer_norm(
        ramp(on, n, 40), [40], ramp(on, 40), None, n / 100
    ),
    "max": lambda on, n: tuple(ramp(on, n, n + 20).max(1)),
    "max out=": lambda on, n: tuple(
        torch.max(
            ramp(on, n, 30), 1, out=(torch.empty(n, device=on), torch.empty(n, dtype=torch.int64, device=on))
        )
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_plugins_operator_is_served_and_then_stays_out_of_python(
    backend, device, name, declare, python_entries
):
    declare(plugin=WIDE)
    call, op = CALLS[name], name.split()[0]
    expected = [call("cpu", n) for n in range(3, 9)]
    with gems.use(backend, ops=op, routing="always", fallback="error"):
        with gems.record() as log:
            results = [call(device, n) for n in (3, 4)]
        results.append(call(device, 5))
        with python_entries() as entries:
            results += [call(device, n) for n in (6, 7, 8)]
    assert [(record.op, record.outcome) for record in log.calls] == [(op, "served")] * 2
    assert not entries
    torch.testing.assert_close(results, expected, check_device=False)


def test_empty_out_tensors_are_resized_whatever_their_names(declare, either_runner, x, log):
    declare(plugin=WIDE)
    with gems.use("acme"):
        values, indices = outs = torch.empty(0), torch.empty(0, dtype=torch.int64)
        returned = torch.max(x, 1, out=outs)
    assert returned[0] is values and (values.tolist(), indices.tolist()) == ([5, 11, 17, 23], [5] * 4)
    assert log.calls[0].kernel == "wide.largest"


def test_each_written_tensor_is_checked_for_overlap(declare, either_runner, acme, x, outcomes):
    declare(plugin=WIDE)
    memory = torch.zeros(8, dtype=torch.int64)
    with gems.use("acme"):
        torch.max(x, 1, out=(torch.empty(4), memory[:4]))
        torch.max(x, 1, out=(memory.view(torch.float32)[4:8], memory[:4]))
    assert outcomes() == [("max", "served"), ("max", "invalid")]


def test_it_has_a_direct_call_and_can_be_prepared_and_explained(declare, x, log):
    declare(plugin=WIDE)
    with gems.use("acme", ops="flip"):
        assert gems.ops.cat([x, x], 0).shape == (8, 6)
        assert gems.ops.arange(5).tolist() == [0, 1, 2, 3, 4]
        assert gems.ops.max(x, 1).indices.tolist() == [5] * 4
        assert gems.prepare("add_", x, 1.5)(x)[0, 0] == 1.5
        assert gems.explain(gems.ops.cat, [x, x]).kernel == "portable.copy"
    assert [record.kernel for record in log.calls] == [
        "portable.copy",
        "wide.range",
        "wide.largest",
        "wide.add",
    ]


NUMBERS = (0.1, 3, 2**40 + 1, -1e300, True, 2.5j)


@pytest.mark.parametrize("name", ["mul", "sub", "div", "remainder"])
def test_a_declined_call_passes_its_python_numbers_on_unchanged(name, declare, either_runner, outcomes):
    def outcome(tensor, number, swapped):
        try:
            result = getattr(torch, name)(*(number, tensor) if swapped else (tensor, number))
        except (RuntimeError, TypeError) as error:
            return str(error).splitlines()[0]
        return result.dtype, repr(result.tolist())

    dtypes = (torch.int8, torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.float64)
    tensors = [torch.tensor(values).to(dtype) for dtype in dtypes for values in ([3, 7], 5)]
    calls = [
        (tensor, number, swapped) for tensor in tensors for number in NUMBERS for swapped in (False, True)
    ]
    expected = [outcome(*call) for call in calls]
    declare(declared(getattr(aten, name).Tensor), declared(getattr(aten, name).Scalar))
    with gems.use("acme"):
        assert [outcome(*call) for call in calls] == expected
    assert (name, "cannot") in outcomes()


def test_two_overloads_of_one_operator_have_a_declaration_each(declare, x, log):
    declare(declared(aten.sum.default), declared(aten.sum.dim_IntList))
    with gems.use("acme"):
        assert (aten.sum.default(x).item(), x.sum(1)[0].item()) == (276, 15)
    assert [(call.op, call.overload) for call in log.calls] == [("sum", "sum"), ("sum", "sum.dim_IntList")]


@pytest.mark.parametrize("op", ["add_", "cat", "arange", "native_layer_norm", "max"])
def test_a_plugins_operators_pass_the_kit(op, declare):
    declare(plugin=WIDE)
    subject = Subject.find("interpreter")
    results = list(run_here(subject, select(subject, Selection(ops=(op,)))))
    assert [(result.id, result.reason) for result in results if result.status == "failed"] == []
    assert any(result.kernels for result in results) and not any(result.pins for result in results)


def test_the_gate_declines_a_wrapped_number_by_itself(declare, driver, needs_python):
    declare(declared(aten.mul.Tensor))
    half = torch.ones(2, dtype=torch.float16)
    with gems.use("acme"):
        assert [needs_python(half.mul, n + 0.5) for n in range(4)] == [True, True, False, False]
        assert (half * 0.5).dtype == torch.float16 and half.mul(torch.tensor([0.5])).dtype == torch.float32


@pytest.mark.parametrize("simulate", [False, True])
def test_gems_own_use_of_torch_never_comes_back_to_it(simulate, declare, x, outcomes):
    own = (
        aten._to_copy.default,
        aten.fill_.Scalar,
        aten.sort.values_stable,
        aten.full.default,
        aten.copy_.default,
    )
    declare(*map(declared, own))
    base, index = x.bfloat16(), torch.tensor([1, 1, 0, 3])
    expected = base.index_put((index,), base, accumulate=True).index_add(0, index, base, alpha=2)
    with gems.use("acme", fallback="error", simulate=simulate, verify=True):
        result = base.index_put((index,), base, accumulate=True).index_add(0, index, base, alpha=2)
    assert torch.equal(result, expected)
    assert outcomes() == [("index_put", "served"), ("index_add", "served")]


@pytest.mark.parametrize(
    "lower",
    [lambda x, dims: x, lambda x, dims: None, lambda x, dims: empty((2,), x.dtype).viewed((1,), (1,))],
    ids=["an input", "nothing", "a view"],
)
def test_a_lowering_that_returns_what_the_schema_does_not_is_at_fault(lower, declare, x):
    declare(declared(aten.tril.default, lower))
    with gems.use("acme"), pytest.raises(gems.BackendError, match="the lowering of tril returned"):
        x.tril()


@pytest.fixture
def bare_operator():
    """An operator that has no kernel on any device."""
    with torch.library._scoped_library("gems_bare", "FRAGMENT") as library:
        library.define("join(Tensor[] tensors, int dim) -> Tensor")
        yield torch.ops.gems_bare.join.default
        gems.disable()
        overrides._overrides.pop(("gems_bare::join", "CPU"))


def test_with_no_stock_kernel_even_a_small_call_is_served(bare_operator, declare, either_runner, acme, x):
    acme.backend.stock_wins_below["join"] = 2**20
    declare(declared(bare_operator, WIDE.lower_cat))
    with gems.use("acme"):
        for _ in range(2):
            assert torch.equal(bare_operator([x, x], 1), torch.cat([x, x], 1))
            with pytest.raises(
                NotImplementedError, match="the ranks differ, and PyTorch has no kernel"
            ) as caught:
                bare_operator([x, x[0]], 0)
            assert isinstance(caught.value, gems.GemsError)
