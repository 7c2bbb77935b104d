"""One plan serves a family of shapes and scalars, in Python's runner and in the gate alike."""

import array
import math
import random
import struct
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl

import gems_core as gems
from gems_core.backends.target import resolve
from gems_core.checking.templates import check_templates
from gems_core.conformance.drawing import draw_call, usual_dtype
from gems_core.direct.intercept import capture
from gems_core.dispatch import gate, overrides
from gems_core.dispatch.gate.encoding import Encoder
from gems_core.dispatch.session import active
from gems_core.operators.registry import built_in
from gems_core.planning import cache
from gems_core.planning.calls import Call, map_tensors
from gems_core.planning.kernels import Choices
from gems_core.planning.planner import Planner
from gems_core.planning.routes import same_route
from gems_core.planning.stock import unobserved
from gems_core.plugin import Copy, Decline, Draw, Launch, Plan, Pointer
from gems_core.portable.moves import plan_copy
from gems_core.symbolic import Tape, Template, map_traced
from gems_core.symbolic.instructions import OPERATIONS, double_bits
from gems_core.symbolic.tape import apply

pytestmark = pytest.mark.filterwarnings("ignore:index_reduce")
INDEXING = {declared.name: declared for declared in built_in() if declared.family == "indexing"}
OTHERS = list(dict.fromkeys(declared.name for declared in built_in() if declared.name not in INDEXING))
LAYOUTS = (("contiguous", (6, 16)), ("offset", (5, 7, 8)), (None, (9, 4, 3)))


@pytest.fixture
def in_the_gate(built):
    """`Template.instantiate`, by the gate's own runner."""
    library = gate.libraries_for(resolve("interpreter")).gate

    def instantiate(template, inputs):
        program, given = (
            array.array("q", Encoder(library.gems_dtype).program(template)),
            array.array("q", inputs),
        )
        registers = array.array(
            "q", [0] * (len(inputs) + len(template.constants) + len(template.instructions) + 1)
        )
        if not library.gems_evaluate(*(words.buffer_info()[0] for words in (program, given, registers))):
            return None

        def value(number):
            word = registers[template.register_of(number)]
            return struct.unpack("d", struct.pack("q", word))[0] if isinstance(number, float) else word

        return map_traced(value, template.value)

    return instantiate


INTEGERS = (0, 1, -1, 2, -7, 12, 63, 64, 255, 2**31, -(2**31), 2**53 + 1, 2**62, 2**63 - 1, -(2**63))
FLOATS = (0.0, -0.0, 0.1, -2.5, 1e-42, 3.0, 65519.0, 65520.0, 3.5e38, 1e300, 2.0**63, math.inf, math.nan)
DTYPES = (torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64, torch.float16, torch.bfloat16)
DTYPES += (torch.float32, torch.float64, torch.complex64, torch.float8_e4m3fn)


@pytest.mark.parametrize("name", [name for name in OPERATIONS if name != "guard"])
def test_each_instruction_means_the_same_in_both_runners(name, in_the_gate):
    floats = name.startswith("float_")
    values = [double_bits(value) for value in FLOATS] if floats else INTEGERS
    agreed = 0
    for dtype in DTYPES if name.endswith("cast") else [None]:
        tape = Tape([double_bits(1.0) if floats else 1] * 2)
        left, right = (apply("from_bits", tape.input(n)) if floats else tape.input(n) for n in (0, 1))
        template = Template(tape, [apply(name, left, dtype or right)])
        for inputs in ([a, b] for a in values for b in values[: 1 if dtype else None]):
            if name == "lshift" and inputs[1] > 300:
                continue
            expected, actual = template.instantiate(inputs), in_the_gate(template, inputs)
            # The gate may leave to Python what comes near the end of 64 bits.
            is_extreme = any(type(n) is int and abs(n) >= 2**63 for n in (*inputs, *(expected or ())))
            if actual is not None or not (is_extreme or name == "lshift"):
                assert repr(actual and [actual[0] + 0]) == repr(expected and [expected[0] + 0]), (
                    inputs,
                    dtype,
                )
                agreed += actual is not None
    assert agreed >= len(values) - 3


BACKENDS = [
    ("interpreter", None),
    ("cuda", "h100"),
    ("cuda", "one-sm"),
    ("ascend", None),
    ("kunlunxin", None),
    ("rocm", None),
]


def drawn(op, seed, shape, **fixed):
    rng, declared = random.Random(seed), INDEXING[op]
    dtype = rng.choice((torch.float32, torch.bfloat16, torch.int64, torch.uint8))
    reduction = rng.choice(declared.reductions or [None])
    return declared.draw(Draw.seeded(seed, dtype, shape, reduction=reduction, **fixed))


@pytest.mark.parametrize(("backend", "profile"), BACKENDS)
def test_a_templates_plan_is_a_fresh_plan_at_boundary_sizes(backend, profile, in_the_gate):
    def in_both_runners(template, inputs):
        in_python, in_cpp = template.instantiate(inputs), in_the_gate(template, inputs)
        # The gate may leave a call to Python, but may serve none that Python would not.
        assert in_cpp is None or (in_python and same_route(in_cpp, in_python))
        by_the_gate.append(in_cpp is not None)
        return in_python

    choices = Choices(resolve(backend, simulate=True, profile=profile), "always", {})
    reused, by_the_gate = Counter(), []
    for op, seed, call in template_calls(BACKENDS.index((backend, profile))):
        found = check_templates(choices, call.read("cpu"), seed, 24, in_both_runners)
        assert (found.fault, list(found.pins)) == (None, []), seed
        reused[op if op in INDEXING else call.overload.operator.family] += found.reused
    assert all(reused[name] for name in (*INDEXING, "pointwise", "foreach", "reduction")), reused
    assert any(by_the_gate)


def template_calls(backend_number):
    """Each indexing operator in every layout, and this backend's share of the others in one."""
    for op in INDEXING:
        for layout, shape in LAYOUTS:
            seed = f"{' '.join(map(str, BACKENDS[backend_number]))} {op} {layout}"
            yield op, seed, capture(getattr(torch.ops.aten, op), *drawn(op, seed, shape, layout=layout))
    for number, op in enumerate(OTHERS[backend_number :: len(BACKENDS)]):
        layout, shape = LAYOUTS[number % len(LAYOUTS)]
        call = draw_call(op, Draw.seeded(op, usual_dtype(op), shape, layout=layout))
        yield op, op, capture(call.function, call.args, call.kwargs)


def test_the_check_catches_a_plan_that_depends_on_more_than_its_sizes(acme, x):
    def drifting(*ask):
        (launch,) = plan_copy(*ask).steps
        asked.append(1)
        return Plan([replace(launch, grid=(1 + len(asked) // 4 % 2,))])

    asked = []
    acme.add(Copy, drifting)
    found = check_templates(
        Choices(resolve("acme"), "always", {}), capture(x.flip, [0], {}).read("cpu"), "", 24
    )
    assert "where planning gives" in found.fault


@pytest.mark.parametrize("op", INDEXING)
def test_new_shapes_get_stocks_results_without_python(
    backend, device, op, python_entries, assert_gate_launched
):
    function, native = getattr(torch.ops.aten, op), 0
    with gems.use(backend, routing="always", ops=op, check_indices=False):
        for rows in range(21, 41 if backend == "acme" else 61, 2):
            args, kwargs = drawn(op, op, (rows, rows * 2 - 19), layout="contiguous")
            with unobserved():
                expected = function(*args, **kwargs)
            args, kwargs = map_tensors(lambda tensor: tensor.to(device), args, kwargs)
            with python_entries() as entries:
                result = function(*args, **kwargs)
            native += not entries
            torch.testing.assert_close(result.cpu(), expected, rtol=0.02, atol=0.1, equal_nan=True)
    assert native >= 4
    assert_gate_launched(at_least=4)


SCALARS = {
    "fill": lambda x, n: x.masked_fill(x > 3, n + 0.25),
    "whole fill": lambda x, n: x.int().masked_fill(x > 3, n),
    "alpha": lambda x, n: x.index_add(0, torch.tensor([2, 0], device=x.device), x[:2], alpha=n + 0.5),
    "scattered value": lambda x, n: x.index_fill(0, torch.tensor([2, 0], device=x.device), -n - 0.5),
    "0-d CPU tensor": lambda x, n: x.masked_fill(x > 3, torch.tensor(n + 0.5)),
    "shift": lambda x, n: x.roll(n * 6 + 1, 1),
}


@pytest.mark.parametrize("name", SCALARS)
def test_a_new_scalar_is_patched_in_at_launch(backend, device, name, x, python_entries, assert_gate_launched):
    call, on_device = SCALARS[name], x.to(device)
    expected = [call(x, n) for n in range(2, 8)]
    with gems.use(backend, routing="always", check_indices=False):
        results = [call(on_device, n) for n in (2, 3)]
        with python_entries() as entries:
            results += [call(on_device, n) for n in range(4, 8)]
    assert not entries
    assert_gate_launched(at_least=4)
    assert all(torch.equal(result.cpu(), wanted) for result, wanted in zip(results, expected, strict=True))


@pytest.mark.parametrize("dims", [(), (1,)])
def test_a_shift_that_stock_cannot_hold_stays_its_error_once_there_is_a_template(backend, device, dims, x):
    on_device, least = x.to(device), -(2**62)
    expected = x.roll(least, dims)
    with gems.use(backend, routing="always", ops="roll"):
        for shift in (1, 7, 13, least):
            rolled = on_device.roll(shift, dims)
        with pytest.raises(RuntimeError, match="only concrete integers"):
            on_device.roll(least - 1, dims)
        with gems.record() as log:
            on_device.roll(least, dims)
    assert torch.equal(rolled.cpu(), expected) and log.calls[0].outcome == "served"


ROWS = torch.tensor([1, 0])
WITH_A_SCALAR = {
    "masked_fill": lambda x, value: x.masked_fill(x > 0, value),
    "index_add": lambda x, value: x.index_add(0, ROWS, x[:2], alpha=value),
    "index_fill": lambda x, value: x.index_fill(0, ROWS, value),
    "scatter": lambda x, value: x.scatter(0, ROWS[:, None], value),
}


@pytest.mark.parametrize("op", WITH_A_SCALAR)
@pytest.mark.parametrize(
    ("dtype", "values"), [(torch.int8, (2, 3, 4, 127, 300)), (torch.float16, (1.5, 2.5, 3.5, -1e9))]
)
def test_a_scalar_that_does_not_fit_is_stocks_error_whatever_came_before(
    op, dtype, values, either_runner, acme
):
    x, call, (*fitting, too_large) = torch.ones(4, 6, dtype=dtype), WITH_A_SCALAR[op], values
    expected = [call(x, value) for value in fitting]
    with gems.use("acme", routing="always", check_indices=False):
        assert all(map(torch.equal, [call(x, value) for value in fitting], expected)) and acme.launched
        with pytest.raises(RuntimeError, match="without overflow"):
            call(x, too_large)


def test_a_division_that_is_only_tried_is_still_a_guard():
    tape = Tape([6, 3])
    tape.input(0, True) // tape.input(1, True)
    template = Template(tape, "divisible")
    assert [template.instantiate(inputs) for inputs in ([8, 2], [8, 0])] == ["divisible", None]


@triton.jit
def scale(out, source, count, factor):
    lane = tl.arange(0, 32)
    tl.store(out + lane, tl.load(source + lane, mask=lane < count) * factor, mask=lane < count)


def scaling(factor):
    """A planner whose copy multiplies, so that the result shows which number reached the kernel."""
    pointers = {role: Pointer(role, torch.float32) for role in ("out", "source")}
    return lambda problem, *_: Plan(
        [Launch(scale, (1,), {**pointers, "count": problem.elements, "factor": factor(problem)})]
    )


def test_a_float_launch_argument_keeps_its_fraction(either_runner, acme, x):
    acme.add(Copy, scaling(lambda problem: problem.elements / 48))
    with gems.use("acme"):
        assert [x[:rows].repeat(1, 1)[0, 1].item() for rows in (4, 3, 2, 4)] == [0.5, 0.375, 0.25, 0.5]


def test_a_launch_argument_of_another_type_is_refused_by_name(acme, x):
    acme.add(Copy, scaling(lambda problem: 1j))
    with gems.use("acme"), pytest.raises(TypeError, match="gives factor of the kernel scale a complex"):
        x.repeat(1, 1)


THREE_ROWS = 18
UNTRACEABLE = {
    "math.gcd": (lambda problem: float(math.gcd(problem.elements, 36)), f"{__file__}:"),
    "type": (lambda problem: float(type(problem.elements) is int and problem.elements > 12), "`type`"),
    "is": (lambda problem: float(problem.elements is THREE_ROWS), "`is`"),
    "error": (lambda problem: float(int.__index__(problem.elements)), "cannot take a traced one"),
}


@pytest.mark.parametrize("name", UNTRACEABLE)
def test_a_planner_that_cannot_be_traced_works_one_shape_at_a_time_and_is_told(name, either_runner, acme):
    (factor, told), x = UNTRACEABLE[name], torch.arange(30.0).view(5, 6)
    acme.add(Copy, scaling(factor))
    with gems.use("acme"):
        # The second is traced, and gives no sign there that the third needs another plan.
        for rows in (4, 2, 3, 5, 2):
            assert x[:rows].repeat(1, 1)[0, 1] == factor(SimpleNamespace(elements=rows * 6))
        explanation = gems.explain(x.repeat, 1, 1)
    assert (
        len(explanation.pins) == 1 and told in explanation.pins[0] and explanation.pins[0] in str(explanation)
    )


def test_the_check_names_the_line_that_asks_for_a_sizes_type(acme, x):
    factor, _ = UNTRACEABLE["type"]
    acme.add(Copy, scaling(factor))
    call = capture(x.flip, [0], {}).read("cpu")
    found = check_templates(Choices(resolve("acme"), "always", {}), call, "", 24)
    line = f"{__file__}:{factor.__code__.co_firstlineno}, where `type` may be given a size"
    assert (found.fault, list(found.pins)) == (None, [line])


def test_the_caches_stay_bounded_and_keep_a_hot_route(acme, driver, x, monkeypatch, needs_python):
    planned = []
    route = Planner.route
    monkeypatch.setattr(Planner, "route", lambda *ask: planned.append(1) or route(*ask))
    nothing, mask = torch.ones(1, 0), torch.ones(1, 0, dtype=torch.bool)
    with gems.use("acme", routing="always"):
        router, flip = active().router, overrides._overrides["aten::flip", "CPU"]
        fill = overrides._overrides["aten::masked_fill.Scalar", "CPU"]
        for n in range(100_000):
            nothing.expand(n, 0).flip(0), nothing.masked_fill(mask, n + 0.5)
            if n % 1000 == 0:
                x.flip(0)
        assert len(planned) < 20 and len(flip.gate) + len(fill.gate) < 30
        # Python's runner keeps each call's own route too, as long as there is room.
        hot = Call(flip.overload, torch.flip, (x, [0]), {}).read("cpu")
        kept = router.cache.find(hot)
        for n in range(3 * cache.MAX_ENTRIES):
            router.cache.find(Call(flip.overload, torch.flip, (nothing.expand(n, 0), [0]), {}).read("cpu"))
            if n % 1000 == 0:
                assert router.cache.find(hot) is kept
        assert len(router.cache.routes) == cache.MAX_ENTRIES and len(planned) < 20
        assert not needs_python(x.flip, 0)


def test_routes_that_no_template_covers_are_evicted_one_at_a_time(acme, driver, x, monkeypatch, needs_python):
    monkeypatch.setattr("gems_core.portable.KERNELS", ())
    acme.add(Copy, lambda problem, *_: Decline(f"{problem.elements}"))
    one = torch.ones(1)
    with gems.use("acme"):
        x.flip(0)
        for n in range(10, 10 + cache.MAX_ENTRIES + 200):
            one.expand(n).flip(0)
            assert n % 500 or not needs_python(x.flip, 0)
        assert len(overrides._overrides["aten::flip", "CPU"].gate) == cache.MAX_ENTRIES
        assert [needs_python(one.expand(n).flip, 0) for n in (10, cache.MAX_ENTRIES)] == [True, False]
