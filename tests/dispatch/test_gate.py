"""The compiled gate repeats what Python decided, and nothing else. Its driver here is the interpreter."""

import contextlib
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

import gems_core as gems
from gems_core._compat import torch_dispatcher
from gems_core.backends.discovery import plugins
from gems_core.conformance.drawing import is_random, stock_takes
from gems_core.conformance.observe import conditions, copy_operands
from gems_core.conformance.suites.sweeps import sweep_checks
from gems_core.planning import stock
from gems_core.planning.calls import Call
from gems_core.plugin import Copy, Decline, Plan
from gems_core.portable.moves import plan_copy
from gems_core.tuning.samples import sampled_operators

pytestmark = pytest.mark.filterwarnings("ignore:index_reduce")


@pytest.fixture(autouse=True)
def with_asserts(acme):
    """Otherwise Python checks each call's indices."""
    acme.enable_device_asserts()


def sample_calls(op, count):
    """Calls from all over the kit's sweeps of forms, layouts and dtypes."""
    checks = [check for check in sweep_checks(op, on_device=False) if stock_takes(op, check.dtype)]
    return [(check.id, check.build()) for check in random.Random(0).sample(checks, min(count, len(checks)))]


REPEATABLE = [op for op in sampled_operators() if op in plugins().built_in and not is_random(op)]
# Python reads a selection's count between two launches.
NEEDS_PYTHON = ("nonzero", "masked_select")


@pytest.mark.parametrize("op", REPEATABLE)
def test_a_repeated_call_gives_the_same_result_without_python(
    backend, device, op, python_entries, assert_gate_launched
):
    calls, native = sample_calls(op, 6 if backend == "acme" else 16), []
    with gems.use(backend, routing="always", ops=op):
        for name, call in calls:
            (args, kwargs), (again, more) = copy_operands(call, device), copy_operands(call, device)
            with conditions(call), contextlib.suppress(NotImplementedError, IndexError):
                first = call.function(*args, **kwargs)
                with python_entries() as entries:
                    second = call.function(*again, **more)
                native.append(not entries)
                # On a GPU, atomics land in any order.
                slack = 0.02 if call.rounds and device != "cpu" else 0
                torch.testing.assert_close(
                    second, first, rtol=slack, atol=slack, equal_nan=True, check_stride=True, msg=name
                )
    assert native and (op in NEEDS_PYTHON or sum(native) >= max(len(native) // 2, 1))
    assert_gate_launched(at_least=0 if op in NEEDS_PYTHON else 1)


def test_a_planned_call_is_launched_by_the_gate(acme, driver, x, python_entries):
    expected = (x + 1).roll(1, 1)
    with gems.use("acme"):
        x.roll(1, 1)
        with python_entries() as entries:
            result = (x + 1).roll(1, 1)
    assert (entries, len(acme.launched), driver.launches) == ([], 1, 1)
    assert torch.equal(result, expected)


ROWS = torch.tensor([2, 0, 2])
LOOKALIKES = {
    "shift": lambda x, n: x.roll(1 + n, 1),
    "list split": lambda x, n: x.roll(*[((1, 1), (0, 1)), ((1,), (1,))][n]),
    "strides": lambda x, n: (x[:, :4].t() if n else x[:, :4]).flip(0),
    "alignment": lambda x, n: x.view(-1)[n : n + 16].flip(0),
    "dtype": lambda x, n: x.to([torch.int32, torch.float32][n]).masked_fill(x > 3, 1),
    "zero's sign": lambda x, n: x.masked_fill(x > 3, [0.0, -0.0][n]).view(torch.int32),
    "imaginary part": lambda x, n: x.cfloat().masked_fill(x > 3, 1 + n * 1j),
    "text": lambda x, n: x.index_reduce(0, ROWS, x[:3] - 5, ["amax", "amin"][n]),
    "keyword": lambda x, n: x.index_reduce(0, ROWS, x[:3] - 5, "amax", include_self=bool(n)),
    "absent index": lambda x, n: x[:, ROWS] if n else x[ROWS],
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_calls_that_differ_in_one_thing_do_not_share_a_route(
    name, acme, driver, x, python_entries, needs_python
):
    call = LOOKALIKES[name]
    expected = [call(x, n) for n in (0, 1)]
    with gems.use("acme", routing="always"):
        assert needs_python(call, x, 0)
        assert needs_python(call, x, 1)
        with python_entries() as entries:
            results = [call(x, n) for n in (0, 1)]
    assert not entries
    assert driver.launches >= 2
    assert all(map(torch.equal, results, expected))


@pytest.mark.parametrize("name", LOOKALIKES)
def test_a_call_is_not_left_to_stock_because_its_lookalike_was(name, acme, driver, x, needs_python):
    call = LOOKALIKES[name]
    acme.set_thresholds({"*": 2**20})
    with gems.use("acme", routing="fastest"):
        assert [needs_python(call, x, n) for n in (0, 0, 0, 1)] == [True, False, False, True]
    assert not driver.launches


@pytest.mark.parametrize(("dependent", "attributes"), [(False, []), (True, [(6, 1)])])
def test_only_a_dependent_launch_has_the_drivers_attribute(dependent, attributes, acme, driver, x):
    acme.add(Copy, lambda *ask: Plan([replace(plan_copy(*ask).steps[0], options={"launch_pdl": dependent})]))
    with gems.use("acme", routing="always"):
        for launches in (0, 1):
            x.flip(0)
            assert (driver.launches, driver.attributes) == (launches, attributes)


def test_the_deterministic_flag_is_part_of_the_route(driver, x, needs_python):
    with gems.use("acme"):
        assert [needs_python(x.index_add, 0, ROWS, x[:3]) for _ in range(2)] == [True, False]
        with stock.deterministic_mode("error"):
            assert needs_python(x.index_add, 0, ROWS, x[:3])


def test_the_tf32_flag_is_part_of_the_route_of_a_float32_product(driver, x, needs_python):
    half = x.half()
    with gems.use("acme", routing="always", ops="mm"):
        x @ x.t(), half @ half.t()
        assert not needs_python(torch.mm, x, x.t()) and driver.launches == 1
        torch.backends.cuda.matmul.fp32_precision = "tf32"
        try:
            # Only Python asks whether the thread has suspended TF32.
            assert [needs_python(torch.mm, y, y.t()) for y in (x, x, half)] == [True, True, False]
        finally:
            torch.backends.cuda.matmul.fp32_precision = "none"


def test_attention_returns_its_sizes_and_absent_tensors_through_the_gate(driver, needs_python):
    attention, x = torch.ops.aten._scaled_dot_product_fused_attention_overrideable, torch.randn(1, 1, 3, 8)
    with gems.use("acme", routing="always", ops="attention"):
        first, second = attention(x, x, x), attention(x, x, x)
        assert not needs_python(attention, x, x, x)
    assert driver.launches == 2
    torch.testing.assert_close(second, first, rtol=0, atol=0)


def test_attention_with_dropout_takes_any_rate_and_seed_through_the_gate(driver, needs_python):
    attention, x = torch.ops.gems.attention_with_dropout, torch.randn(1, 1, 9, 8)
    seeds = torch.arange(10, dtype=torch.int32).view(5, 2)
    calls = [
        (x, x, x, None, seed.clone(), rate, False, None)
        for seed, rate in zip(seeds, (0.1, 0.2, 0.3, 0.7, 0.2), strict=True)
    ]
    with gems.use("acme", routing="always", ops="attention"):
        results = [attention(*call) for call in calls]
        assert not needs_python(attention, *calls[0][:5], 0.6, False, None)
    assert driver.launches == 4
    torch.testing.assert_close(results, [attention(*call) for call in calls])


def test_a_route_is_not_cached_if_the_flag_changed_on_the_way(driver, x, monkeypatch, python_entries):
    read = Call.read
    with gems.use("acme"), stock.deterministic_mode("error"):
        with monkeypatch.context() as patch:
            patch.setattr(Call, "read", lambda *call: torch.set_deterministic_debug_mode(0) or read(*call))
            x.index_add(0, ROWS, x[:3])
        torch.set_deterministic_debug_mode("error")
        with python_entries() as entries:
            x.index_add(0, ROWS, x[:3])
    assert (entries, driver.launches) == (["index_add"], 0)


def test_overlapping_operands_get_pytorchs_error(driver, x):
    with gems.use("acme"):
        x.clone().index_add_(0, ROWS, x[:3])
        with pytest.raises(RuntimeError, match="single memory location"):
            x.index_add_(0, ROWS, x[:3])
    assert driver.launches == 0
    assert torch.equal(x, torch.arange(24.0).view(4, 6))


def test_an_update_in_place_returns_its_tensor_and_counts_one_version(driver, x):
    with gems.use("acme"):
        x.masked_fill_(x > 20, 1)
        before = x._version
        assert x.masked_fill_(x > 10, 1) is x
    assert (driver.launches, x._version - before, x.max()) == (1, 1, 10)


def test_gradients_flow_through_it(driver, x):
    weights, x = x.clone(), x.requires_grad_()
    with gems.use("acme"):
        for _ in range(2):
            (gradient,) = torch.autograd.grad((x.flip(1) * weights).sum(), x)
    assert driver.launches == 3
    assert torch.equal(gradient, weights.flip(1))


def test_a_listener_hears_every_call_and_unobserved_calls_stay_with_stock(acme, driver, x, needs_python):
    with gems.use("acme"):
        for _ in range(2):
            x.flip(0), x[0, :2].flip(0)
        with gems.record() as log:
            x.flip(0), x[0, :2].flip(0)
        with stock.unobserved():
            x.flip(0)
        assert not needs_python(x[0, :2].flip, 0)
    assert [call.outcome for call in log.calls] == ["served", "slower"]
    assert (len(acme.launched), driver.launches) == (2, 1)


@pytest.mark.parametrize("settings", [{"verify": True}, {"check_indices": True}, {"exclude": "flip"}])
def test_new_settings_drop_its_cached_routes(settings, driver, x, needs_python):
    with gems.use("acme"):
        x.flip(0), x[0, :2].flip(0)
        with gems.use("acme", **settings):
            for _ in range(2):
                entered = [needs_python(x.flip, 0), needs_python(x[0, :2].flip, 0)]
    # Only a served call is verified, and only one that stock runs can have indices that no plan knows of.
    assert entered == ["verify" in settings, "check_indices" in settings]
    assert driver.launches == ("check_indices" in settings)


def test_the_fallback_policy_raises_on_each_call(acme, driver, x, monkeypatch, needs_python):
    monkeypatch.setattr("gems_core.portable.KERNELS", ())
    acme.add(Copy, lambda *arguments: Decline("not today"))
    with gems.use("acme", fallback="error"):
        for _ in range(2):
            with pytest.raises(gems.FallbackError, match="not today"):
                x.flip(0)
    with gems.use("acme"):
        assert [needs_python(x.roll, (1, 1), (0, 1)) for _ in range(2)] == [True, False]


def test_a_first_launch_that_fails_goes_to_python_and_a_later_one_raises(acme, driver, x):
    expected = x.index_add(0, ROWS, x[:3])
    with gems.use("acme"):
        x.index_add(0, ROWS, x[:3])
        driver.statuses = [201, 201]
        assert torch.equal(x.index_add(0, ROWS, x[:3]), expected)
        driver.statuses = [0, 710]
        with pytest.raises(RuntimeError, match="status 710"):
            x.index_add(0, ROWS, x[:3])


def test_threads_share_it(driver, x):
    def rolled(number):
        return (x + number).roll(number % 3 + 1, 1) - number

    expected = [rolled(number) for number in range(60)]
    with gems.use("acme"), ThreadPoolExecutor(4) as pool:
        results = list(pool.map(rolled, range(60)))
    assert driver.launches > 0
    assert all(map(torch.equal, results, expected))


def test_a_built_in_overload_reaches_stock_without_being_boxed(driver):
    with gems.use("acme"):
        lines = [torch_dispatcher.registrations(name, "CPU")[0] for name in ("aten::flip", "aten::any.dim")]
    assert all("gems' gate" in line and " unboxed " in line for line in lines)


def test_disabling_takes_it_out(driver):
    before = torch._C._dispatch_dump("aten::flip")
    with gems.use("acme"):
        assert "gems' gate" in torch._C._dispatch_dump("aten::flip")
    assert torch._C._dispatch_dump("aten::flip") == before
