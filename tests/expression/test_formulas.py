"""The formulas that stand in for a libdevice, run in the simulator and compared with float64."""

import math
from dataclasses import replace

import pytest
import torch

import gems_core as gems
from gems_core.backends import interpreter
from gems_core.backends.discovery import plugins
from gems_core.operators.registry import Overload
from gems_core.plugin import Map, MapBuilder, Operator, formulas, output
from gems_core.plugin import expression as ex

library = torch.library.Library("gems_primitives", "FRAGMENT")
library.define("apply(Tensor[] operands) -> Tensor")

ALL = {name: getattr(formulas, name) for name in formulas.__all__}
BINARY = ("atan2", "hypot", "pow")
ULPS = {"nearbyint": 0, "trunc": 0}
SPECIAL = torch.tensor([0, 1e-45, 1e-39, 0.5, 1, 1.5, 2, 2.5, 3, 89, 2**23 + 1, 3e38, math.inf, math.nan])
SPECIAL = torch.cat([SPECIAL, -SPECIAL])


@pytest.fixture
def apply(monkeypatch):
    """Computes one primitive on a chip with the given table."""

    def apply(name, table, *operands):
        def lower(operands):
            loop = MapBuilder(operands[0].shape)
            out = loop.write(output(loop.shape, torch.float32), getattr(ex, name)(*map(loop.read, operands)))
            loop.solve()
            return out

        function, profiles = torch.ops.gems_primitives.apply.default, interpreter.BACKEND.profiles
        operator = Operator(function=function, problem=Map, lower=lower, samples=lambda *_: ())
        chip = replace(next(iter(profiles.values())), primitives=table, preferred_tile=2**16)
        monkeypatch.setitem(profiles, "formulas", chip)
        monkeypatch.setitem(plugins().operators, "apply", [operator])
        monkeypatch.setitem(plugins().overloads, "gems_primitives::apply", Overload(operator, function))
        with gems.use("interpreter", profile="formulas", ops="apply"), gems.record() as log:
            result = function(list(operands))
        assert [call.outcome for call in log.calls] == ["served"]
        return result

    return apply


def numbers(seed):
    """Of every size, and more densely where the formulas change their method or near the end of the range."""
    uniform = torch.rand(5, 8000, generator=torch.Generator().manual_seed(seed)) * 2 - 1
    near_one = 1 + uniform[3].sign() * (uniform[3].abs() * -24).exp2()
    sizes = torch.cat(
        [(uniform[0] * 140).exp2(), uniform[1] * 2, uniform[2] * 12, near_one, uniform[4] * 150]
    )
    return torch.cat([sizes, -sizes])


def operands_of(name):
    if name not in BINARY:
        return [torch.cat([numbers(0), SPECIAL])]
    x, y = numbers(0), numbers(1).roll(8000)
    # With these exponents, a power is anywhere in the range.
    spread = torch.linspace(-103, 88, len(x)) / x.abs().log()
    pairs = [(x, y), (x, numbers(1)), (x, y.round()), (x, spread), torch.cartesian_prod(SPECIAL, SPECIAL).T]
    return [torch.cat(side) for side in zip(*pairs, strict=True)]


def worst_ulps(name, result, operands):
    """Infinite unless NaN, the infinities and the signs of zeros are right too."""
    exact = getattr(torch, "round" if name == "nearbyint" else name)(*(x.double() for x in operands))
    rounded = exact.float()
    spacing = (exact.abs().log2().floor() - 23).clamp(min=-149).exp2()
    errors = ((result - exact).abs() / spacing).nan_to_num(math.inf)
    errors[(result == rounded) | (result.isnan() & rounded.isnan())] = 0
    errors[(result.signbit() != rounded.signbit()) & ~rounded.isnan()] = math.inf
    return errors.max().item()


@pytest.mark.parametrize("name", ALL)
def test_a_formula_is_within_a_few_units_in_the_last_place(apply, name):
    operands = operands_of(name)
    assert worst_ulps(name, apply(name, ALL, *operands), operands) <= ULPS.get(name, 4)


def test_whole_powers_of_two_are_exact(apply):
    exponents = torch.arange(-149.0, 128)
    powers = exponents.double().exp2().float()
    assert torch.equal(apply("exp2", ALL, exponents), powers)
    assert torch.equal(apply("pow", ALL, torch.full_like(exponents, 2), exponents), powers)
    assert torch.equal(apply("log2", ALL, powers), exponents)


TEXTBOOK = {
    "expm1": lambda x: ex.exp(x) - 1,
    "log1p": lambda x: ex.log(x + 1),
    "tanh": lambda x: (ex.exp(2 * x) - 1) / (ex.exp(2 * x) + 1),
    "pow": lambda x, y: ex.exp(y * ex.log(x)),
}


@pytest.mark.parametrize("name", TEXTBOOK)
def test_ascends_table_replaces_the_identities_that_its_compiler_uses(apply, name):
    table = pytest.importorskip("gems_ascend.primitives").PRIMITIVES
    operands = [torch.logspace(-9, 0, 500), torch.full((500,), 3.7)][: 1 + (name in BINARY)]
    assert worst_ulps(name, apply(name, TEXTBOOK, *operands), operands) > 30
    assert worst_ulps(name, apply(name, TEXTBOOK | table, *operands), operands) <= 4
