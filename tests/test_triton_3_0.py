"""The Kunlunxin and portable kernels compile under stock Triton 3.0, the level of the oldest vendor fork.

GEMS_TEST_TRITON_3_0 names a folder made by ``pip install --no-deps --target FOLDER triton==3.0.0``. The test
runs this file as a script, with that folder ahead of the installed Triton.
"""

import importlib.util
import json
import os
import subprocess
import sys

import pytest
import torch

FOLDER = os.environ.get("GEMS_TEST_TRITON_3_0")
pytestmark = pytest.mark.skipif(
    not FOLDER, reason="GEMS_TEST_TRITON_3_0 does not name a folder that holds Triton 3.0"
)
ENVIRONMENT = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, [FOLDER, os.getenv("PYTHONPATH")]))}
KERNELS = {
    "interpreter": "copy gather truth scatter_plain start_totals scatter_atomic finish_totals target_keys "
    "reduce_runs map_elements reduce_rows scan_rows merge_runs count_segments sum_counts compact "
    "multiply attend query_gradients key_gradients",
    "kunlunxin": "copy_rows copy_elements gather_rows gather_elements truth_long truth_short truth_across "
    "number_targets find_runs scatter_rows fold_parts scatter_elements map_rows map_elements reduce_long "
    "reduce_short reduce_across scan_lanes merge_runs multiply",
}


@pytest.mark.parametrize("backend", KERNELS)
def test_every_kernel_compiles(backend):
    if backend == "kunlunxin" and not importlib.util.find_spec("gems_kunlunxin"):
        pytest.skip("gems-kunlunxin is not installed")
    command = [sys.executable, __file__, backend]
    done = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    report = json.loads(done.stdout)
    assert report["triton"].startswith("3.0.")
    assert set(report["compiled"]) == set(KERNELS[backend].split())


def test_a_simulated_check_is_refused_with_the_triton_that_it_needs():
    command = [
        sys.executable,
        "-m",
        "gems_core",
        "check",
        "--backend",
        "interpreter",
        "--only",
        "roll/dtype/*",
    ]
    done = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert "needs stock Triton 3.5 or later, and this is Triton 3.0." in done.stderr


def calls():
    """Calls that between them take each kernel down each of its compile-time branches."""
    from gems_core.conformance import case_calls

    yield from ((call.function, call.args, call.kwargs) for call in case_calls())
    near = torch.empty(70, 300)
    far = torch.empty(2**31 + 2**12, dtype=torch.int8).as_strided((3, 1000), (2**30, 1))
    for x in (near, near[:, :2], near.t(), near.half()[:, :256], near.bool()[:, :16], far, far[:, :2]):
        index = torch.zeros(300, dtype=torch.int32)
        yield torch.roll, (x, 1, 1), {}
        yield torch.expand_copy, (x[:, :1], (-1, 300)), {}
        yield torch.masked_fill, (x, x[:, :1] > 0, x[0, 0]), {}
        yield torch.index_select, (x, 0, index), {}
        yield torch.gather, (x, 1, index.repeat(len(x), 1)), {}
        yield torch.Tensor.index_fill_, (x, 0, index.long(), 1), {}
        yield torch.Tensor.index_add_, (x, 0, index[:1], x[:1].clone()), {}
        yield from ((test, (x, dim), {}) for test in (torch.any, torch.all) for dim in (0, 1))
    for dtype in (torch.float32, torch.bfloat16, torch.int8, torch.int64):
        for columns in (2, 300):
            args = (torch.empty(2, columns, dtype=dtype), 0, index, torch.empty(300, columns, dtype=dtype))
            yield torch.index_add, args, {"alpha": 2}
            for reduce in ("prod", "mean", "amax", "amin"):
                yield torch.index_reduce, (*args, reduce), {"include_self": dtype != torch.float32}
    yield torch.Tensor.index_add_, (far[:, :2], 0, index, far[:1, :2].clone().expand(300, 2)), {}


def traits(step):
    """What a launch asks of the compiler, piece by piece. Compiling every combination would take hours."""
    facts = {
        (name, value if name.isupper() else getattr(value, "dtype", value is None))
        for name, value in step.args.items()
        if name != "BLOCK"
    }
    if "REDUCE" in step.args:
        values = step.args.get("source") or step.args["out"]
        kind = values.dtype.is_floating_point, bool(step.args.get("INFINITY")), step.args.get("ENCODING")
        facts.add((step.args["REDUCE"], kind))
    return {(step.kernel.__name__, fact) for fact in facts}


def compile_backend(backend):
    import triton

    import gems_core as gems
    from gems_core._compat.triton_compile import compile_offline
    from gems_core.backends.discovery import plugins
    from gems_core.backends.target import resolve
    from gems_core.conformance.loop_samples import loop_plans
    from gems_core.direct.explain import chosen_plans
    from gems_core.runtime.offline import variants

    plans, examples = [], list(calls())
    for profile in plugins().named(backend).backend.profiles:
        with gems.use(backend, simulate=True, profile=profile):
            for function, args, kwargs in examples:
                plans += chosen_plans(gems.explain(function, *args, **kwargs))
    waiting = [(traits(step), kernel, args, step) for kernel, args, step in variants(plans)]
    covered, chosen = set(), []
    while waiting := [variant for variant in waiting if variant[0] - covered]:
        new, kernel, args, step = max(waiting, key=lambda variant: len(variant[0] - covered))
        covered |= new
        chosen.append((kernel, args, step))
    chosen += variants((each.plan, each.operands) for each in loop_plans(resolve(backend, simulate=True)))
    aten, heads = torch.ops.aten, torch.empty(1, 1, 16, 16, dtype=torch.float16)
    dropped = heads, heads, heads, None, torch.empty(2, dtype=torch.int32), 0.1, True, None
    with gems.use(backend, simulate=True):
        explained = [
            gems.explain(torch.cumsum, torch.empty(5000), 0),
            gems.explain(torch.sort, torch.empty(8)),
            gems.explain(torch.nonzero, torch.empty(3, 8)),
            gems.explain(torch._grouped_mm, heads[0, 0], heads[0], torch.empty(1, dtype=torch.int32)),
            gems.explain(aten._scaled_dot_product_flash_attention_for_cpu, heads, heads, heads),
            gems.explain(
                aten._scaled_dot_product_flash_attention_for_cpu_backward,
                *[heads] * 5,
                torch.empty(1, 1, 16),
                0.0,
                True,
            ),
            gems.explain(
                torch.ops.gems.attention_with_dropout_backward,
                heads,
                heads,
                torch.empty(1, 1, 16),
                *dropped,
                False,
            ),
        ]
    chosen += variants(plan for each in explained for plan in chosen_plans(each))
    for kernel, args, step in chosen:
        # The vendor's options are left out. Many warps leave each thread few lanes, which compiles sooner.
        warps = 4 if "METHOD" in step.args else 32  # With so many, Triton 3.0 aborts on a chain of products.
        assert compile_offline(kernel, args, {"num_warps": warps}, ("cuda", 90, 32)).asm["cubin"]
    return {"triton": triton.__version__, "compiled": [step.kernel.__name__ for _, _, step in chosen]}


if __name__ == "__main__":
    print(json.dumps(compile_backend(sys.argv[1])))
