"""Tuple arguments become scalars, however a kernel uses them."""

import inspect

import pytest
import torch
import triton
import triton.language as tl

from gems_core._compat.triton_compile import Address
from gems_core._compat.triton_interpreter import interpret
from gems_core.expression.body import Body
from gems_core.expression.nodes import parameter
from gems_core.plugin import Launch
from gems_core.runtime.flatten import flatten


@triton.jit
def dot(left, right):
    total = 0
    for axis in tl.static_range(len(left)):
        total += left[axis] * right[axis]
    return total


@triton.jit
def squares(values):
    return dot(values, right=values)


@triton.jit
def summarise(out, first, second, SCALE: tl.constexpr = 10):
    tl.store(out, squares(first) * SCALE)
    tl.store(out + 1, squares(values=second))
    tl.store(out + 2, first[len(first) - 1] + len(second))


def flat(**args):
    return flatten(Launch(summarise, (1,), {"out": None, **args}))


@pytest.mark.parametrize("first", [(3,), (2, 5), tuple(range(17))])
@pytest.mark.parametrize("second", [(7,), (1, -4, 0)])
def test_tuples_of_any_length_reach_nested_functions(first, second):
    launch, out = flat(second=second, first=first), torch.zeros(3, dtype=torch.int32)
    assert launch.args == [None, *first, *second, 10]
    interpret(launch.kernel, (1,), [Address(out.dtype, out.data_ptr()), *launch.args[1:]], {})
    expected = [10 * sum(v * v for v in first), sum(v * v for v in second), first[-1] + len(second)]
    assert out.tolist() == expected


def test_a_kernel_is_rewritten_for_each_rank_and_not_for_each_size():
    kernel = flat(first=(1, 2), second=(3,)).kernel
    assert flat(first=(16, 2**40), second=(0,)).kernel is kernel
    assert flat(first=(1,), second=(2, 3)).kernel is not kernel
    assert kernel.__name__ == "gems_summarise"


@pytest.mark.parametrize(
    ("args", "cause"),
    [({"first": (1,)}, "second"), ({"first": (1,), "second": (1,), "third": 1}, "third")],
)
def test_arguments_that_do_not_fit_are_named(args, cause):
    with pytest.raises(TypeError, match=f"summarise.*{cause}"):
        flat(**args)


def test_a_plain_function_is_refused():
    with pytest.raises(TypeError, match=r"triton\.jit"):
        flatten(Launch(print, (1,), {}))


def weighted_sum():
    x, y, z = (parameter(name, torch.int32) for name in "xyz")
    return Body([x, y, z], [x * 100 + y * 10 + z])


@triton.jit
def with_written_tuples(out, values, BODY: tl.constexpr):
    tl.store(out, BODY((), values, [], (values[0] + 2,))[0])
    tl.store(out + 1, BODY([values[1], (values[0], ())], values[1])[0])


def test_a_tuple_or_list_that_is_written_in_a_bodys_call_is_spread_out():
    args = {"out": None, "values": (1, 2), "BODY": weighted_sum()}
    launch, out = flatten(Launch(with_written_tuples, (1,), args)), torch.zeros(2, dtype=torch.int32)
    interpret(launch.kernel, (1,), [Address(out.dtype, out.data_ptr()), *launch.args[1:]], {})
    assert out.tolist() == [123, 212]


@triton.jit
def with_too_few_values(out, values, BODY: tl.constexpr):
    for _ in range(2):
        tl.store(out, BODY(values)[0])


@triton.jit
def with_too_many_names(out, values, BODY: tl.constexpr):
    for _ in range(2):
        _first, _second = BODY(values, values[0])


@pytest.mark.parametrize(
    ("kernel", "cause"),
    [(with_too_few_values, "takes 3 values, and got 2"), (with_too_many_names, "2 names")],
)
def test_a_wrong_call_of_a_body_is_named_with_its_kernel_and_line(kernel, cause):
    line = inspect.getsourcelines(kernel.fn)[1] + 3
    with pytest.raises(TypeError, match=rf"{kernel.__name__} \(.*test_flatten.py:{line}\): .*{cause}"):
        flatten(Launch(kernel, (1,), {"out": None, "values": (1, 2), "BODY": weighted_sum()}))
