"""Tuple arguments become scalars, however a kernel uses them."""

import pytest
import torch
import triton
import triton.language as tl

from gems_core._compat.triton_compile import Address
from gems_core._compat.triton_interpreter import interpret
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
