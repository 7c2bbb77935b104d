"""gems-cuda among graphs, streams, compilers and threads, and when memory or an index fails."""

import contextlib
import gc
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import gems_core as gems
from gems_core.backends.target import resolve
from gems_core.dispatch import overrides
from gems_core.dispatch.gate import unavailable_reason
from gems_core.planning import routes

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.filterwarnings("ignore:index_reduce"),
]

COLUMNS = 256

# Each takes a matrix, a permutation of its rows, and row numbers that repeat.
CALLS = {
    "expand_copy": lambda x, order, rows: torch.expand_copy(x, (2, -1, -1)),
    "roll": lambda x, order, rows: x.roll(3, 0),
    "flip": lambda x, order, rows: x.flip(0),
    "repeat": lambda x, order, rows: x.repeat(2, 1),
    "masked_fill": lambda x, order, rows: x.masked_fill(x > 0, 7),
    "gather": lambda x, order, rows: x.gather(0, across(rows)),
    "index_select": lambda x, order, rows: x.index_select(0, rows),
    "index": lambda x, order, rows: x[rows],
    "any": lambda x, order, rows: (x == 400).any(1),
    "all": lambda x, order, rows: x.all(1),
    "index_reduce": lambda x, order, rows: x.index_reduce(0, rows, -x, "amax"),
    "index_add": lambda x, order, rows: x.index_add(0, rows, -x, alpha=2),
    "index_copy": lambda x, order, rows: x.index_copy(0, order, -x),
    "index_fill": lambda x, order, rows: x.index_fill(0, rows, 7),
    "scatter": lambda x, order, rows: x.scatter(0, across(order), -x),
    "scatter_add": lambda x, order, rows: x.scatter_add(0, across(rows), -x),
    "scatter_reduce": lambda x, order, rows: x.scatter_reduce(0, across(rows), -x, "amin"),
    "index_put": lambda x, order, rows: x.index_put((rows,), -x, accumulate=True),
}


def across(rows):
    return rows[:, None].expand(-1, COLUMNS)


def operands(count=512, device="cuda"):
    """Whole numbers, so that sums are exact in any order."""
    x = torch.randint(-500, 500, (count, COLUMNS)).float()
    return x.to(device), torch.randperm(count).to(device), torch.randint(count, (count,)).to(device)


def matches_stock(result, call, arguments):
    # Only CUDA tensors are overridden, so the CPU's answer is stock PyTorch's.
    return torch.equal(result.cpu(), call(*(argument.cpu() for argument in arguments)))


@pytest.fixture
def log():
    torch.manual_seed(0)
    with gems.use("cuda", routing="always", ops="indexing"), gems.record() as recorded:
        yield recorded


def served(log):
    return [call.op for call in log.calls if call.backend == "cuda"]


def replays_on_new_values(call, count=512):
    arguments, graph = operands(count), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call(*arguments)
    agreed = []
    for _ in range(2):
        for argument, fresh in zip(arguments, operands(count), strict=True):
            argument.copy_(fresh)
        graph.replay()
        agreed.append(matches_stock(result, call, arguments))
    return all(agreed)


@pytest.mark.parametrize("op", CALLS)
def test_each_operator_is_captured_and_replayed(op, log):
    CALLS[op](*operands())
    assert replays_on_new_values(CALLS[op])
    assert served(log) == [op] * 2


def test_a_new_shape_is_planned_during_capture_with_the_checks_suspended(log):
    with gems.use("cuda", routing="always", ops="indexing", verify=True, check_indices=True):
        CALLS["gather"](*operands())
        assert replays_on_new_values(CALLS["gather"], count=640)
    assert [call.verified for call in log.calls] == [True, False]


def test_a_deterministic_sum_is_captured_and_replayed(log):
    torch.set_deterministic_debug_mode("error")
    try:
        CALLS["index_add"](*operands())
        assert replays_on_new_values(CALLS["index_add"])
    finally:
        torch.set_deterministic_debug_mode("default")
    assert served(log) == ["index_add"] * 2


@pytest.mark.parametrize("op", ["roll", "gather", "any", "index_add"])
def test_a_kernel_waits_for_earlier_work_on_the_current_stream(op, log):
    x, *indices = operands()
    late = torch.zeros_like(x)
    CALLS[op](late, *indices)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        result = CALLS[op](late.copy_(x), *indices)
    torch.cuda.synchronize()
    assert matches_stock(result, CALLS[op], (x, *indices))
    assert served(log) == [op] * 2


@pytest.mark.parametrize("producer", ["a product", "the host", "another stream"])
def test_chained_launches_wait_for_what_fills_their_input_and_for_each_other(producer, in_python):
    def fill():
        if producer == "a product":
            torch.mm(x, identity, out=late)
        elif producer == "the host":
            late.copy_(pinned, non_blocking=True)
        else:
            other.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(other):
                torch.cuda._sleep(5_000_000)
                late.copy_(x)
            torch.cuda.current_stream().wait_stream(other)

    def call(base, rows, source):
        return base.index_reduce_(0, rows, source, "amax", include_self=False)

    x, _, rows = operands(2**15)
    x = x.half()
    late, pinned, other = torch.empty_like(x), x.cpu().pin_memory(), torch.cuda.Stream()
    identity = torch.eye(COLUMNS, dtype=x.dtype, device="cuda")
    results = [torch.zeros_like(x) for _ in range(20)]
    for result in results:
        late.fill_(999)
        fill()
        call(result, rows, late)
    expected = call(torch.zeros_like(pinned), rows.cpu(), pinned).cuda()
    assert all(torch.equal(result, expected) for result in results)
    assert in_python.count("index_reduce") == 1
    assert gems.explain(call, results[0], rows, late).kernel == "cuda.scatter_segments"


def test_a_counting_sort_is_captured_and_replayed(log):
    def call(x, order, rows):
        return x.index_reduce(0, rows, -x, "amax", include_self=False)

    call(*operands(2**15))
    assert replays_on_new_values(call, 2**15)
    assert log.calls[-1].kernel.endswith("cuda.scatter_segments")


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("op", ["roll", "index_add"])
def test_a_kernel_runs_on_its_tensors_device(op, log):
    for device in ("cuda:1", "cuda:0", "cuda:1"):
        arguments = operands(device=device)
        result = CALLS[op](*arguments)
        assert result.device == torch.device(device) and matches_stock(result, CALLS[op], arguments)
    assert torch.cuda.current_device() == 0 and served(log) == [op] * 3


def test_the_profiler_names_the_kernels(log):
    arguments = operands()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for op in ("roll", "gather", "index_select"):
            CALLS[op](*arguments)
        torch.cuda.synchronize()
    launched = [event.name for event in profile.events() if event.name.startswith("gems_")]
    assert len(launched) >= len(served(log)) == 3


def test_threads_with_their_own_streams_while_another_enables_and_disables(log):
    def work(op):
        with torch.cuda.stream(torch.cuda.Stream()):
            arguments = operands()
            return all(matches_stock(CALLS[op](*arguments), CALLS[op], arguments) for _ in range(50))

    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(work, op) for op in ("roll", "gather", "any", "index_add")]
        for _ in range(20):
            gems.disable()
            gems.enable("cuda", routing="always")
    assert all(future.result() for future in futures) and served(log)


def model(ops, x, rows):
    picked = ops.gather(ops.roll(x, 3, 0), 0, across(rows))
    return ops.index_add(picked, 0, rows, x * 2)


@pytest.mark.parametrize(
    ("ops", "backend", "expected"),
    [
        (torch, "aot_eager", {"roll", "gather", "index_add"}),
        (torch, "inductor", set()),
        (gems.ops, "inductor", {"roll", "gather", "index_add"}),
    ],
    ids=["overrides", "overrides under inductor", "direct"],
)
def test_a_full_graph_compiles_and_has_stocks_gradients(ops, backend, expected, log):
    def step(function, ops, x, rows):
        output = function(ops, x.requires_grad_(), rows)
        return output.cpu(), torch.autograd.grad(output.sum(), x)[0].cpu()

    x, _, rows = operands()
    torch.compiler.reset()
    options = {"compile_threads": 1} if backend == "inductor" else None
    ours = step(torch.compile(model, fullgraph=True, backend=backend, options=options), ops, x, rows)
    torch.testing.assert_close(ours, step(model, torch, x.detach().cpu(), rows.cpu()), rtol=0, atol=0)
    assert set(served(log)) >= expected


def test_a_custom_operator_passes_opcheck(log):
    x, _, rows = operands()
    results = torch.library.opcheck(torch.ops.gems.index_select.default, (x.requires_grad_(), 0, rows))
    assert set(results.values()) == {"SUCCESS"} and "index_select" in served(log)


@contextlib.contextmanager
def little_memory():
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    room = torch.cuda.memory_reserved() + 2**23
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    try:
        # Gaps that earlier tests left in the allocator's blocks belong to other streams.
        with torch.cuda.stream(torch.cuda.Stream(priority=-1)):
            yield
    finally:
        torch.cuda.synchronize()
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_a_lack_of_scratch_changes_the_plan_and_not_the_result(log):
    size = 2**25
    base = torch.zeros(size, dtype=torch.bfloat16, device="cuda")
    index, ones = torch.randint(size, (size,), device="cuda"), torch.ones_like(base)
    expected = base.clone().scatter_add_(0, index, ones)
    with little_memory():
        base.scatter_add_(0, index, ones)
    ample, lean = log.calls
    assert torch.equal(base, expected)
    assert ample.backend == "cuda" and lean.kernel != ample.kernel


@pytest.mark.parametrize("routing", ["always", "fastest"])
@pytest.mark.parametrize("op", ["gather", "index", "index_add", "scatter_reduce"])
def test_check_indices_raises_and_the_context_lives_on(op, routing):
    x, order, rows = operands(16)
    bad = torch.where(order == 3, 99, rows)
    with gems.use("cuda", routing=routing, check_indices=True):
        with pytest.raises(gems.IndexRangeError, match=r"index 99 is out of bounds .* size 16"):
            CALLS[op](x, order, bad)
        assert matches_stock(CALLS[op](x, order, rows), CALLS[op], (x, order, rows))


def test_verification_accepts_races_and_sums_in_any_order(log):
    x, order, rows = operands()
    with gems.use("cuda", routing="always", ops="indexing", verify=True):
        for call in CALLS.values():
            call(x / 7, order, rows)
        x.index_copy(0, rows, -x)
        (x / 7).bfloat16().index_add(0, rows % 4, (x / 3).bfloat16())
    assert [call.verified for call in log.calls] == [True] * (len(CALLS) + 2)


@pytest.fixture
def in_python(monkeypatch):
    """With no listener, planned calls take the gate. This lists the operators that Python launched."""
    launched, run = [], routes.run
    monkeypatch.setattr(routes, "run", lambda route, *a: launched.append(route.record.op) or run(route, *a))
    monkeypatch.setattr(overrides, "_other_threads_busy", lambda: False)
    gems.disable()
    assert unavailable_reason(resolve("cuda")) is None
    with gems.use("cuda", routing="always", ops="indexing"):
        yield launched


@pytest.mark.parametrize("op", CALLS)
def test_the_gate_is_captured_and_replayed(op, in_python):
    CALLS[op](*operands())
    assert replays_on_new_values(CALLS[op])
    assert in_python == [op]


@pytest.mark.parametrize("op", ["roll", "gather", "any", "index_reduce"])
def test_the_gate_launches_on_the_current_stream_of_a_new_thread(op, in_python):
    def late_on_a_stream():
        with torch.cuda.stream(stream):
            torch.cuda._sleep(50_000_000)
            return CALLS[op](late.copy_(x), *indices)

    x, *indices = operands()
    late, stream = torch.zeros_like(x), torch.cuda.Stream()
    CALLS[op](late, *indices)
    torch.cuda.synchronize()
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(late_on_a_stream).result()
    torch.cuda.synchronize()
    assert matches_stock(result, CALLS[op], (x, *indices))
    assert in_python == [op]


def test_the_gate_serves_a_threads_very_first_call(in_python):
    arguments = operands()
    CALLS["flip"](*arguments)
    with ThreadPoolExecutor(1) as pool:
        assert matches_stock(pool.submit(CALLS["flip"], *arguments).result(), CALLS["flip"], arguments)
    assert in_python


def test_the_gate_patches_in_each_value_of_a_host_scalar(in_python):
    x = operands()[0]
    for value in (1.0, 2.0, 3.0, -4.5):
        assert x.masked_fill(x > -999, torch.tensor(value)).unique().tolist() == [value]
    # The second value makes the template.
    assert in_python == ["masked_fill"] * 2


def test_the_gate_leaves_a_lack_of_memory_to_python(in_python):
    size = 2**25
    base = torch.zeros(size, dtype=torch.bfloat16, device="cuda")
    index, ones = torch.randint(size, (size,), device="cuda"), torch.ones_like(base)
    expected = base.scatter_add_(0, index, ones) * 2
    with little_memory():
        base.scatter_add_(0, index, ones)
    assert torch.equal(base, expected)
    assert len(in_python) > 1


def gems_run(script, tmp_path):
    (tmp_path / "script.py").write_text(script)
    command = [sys.executable, "-m", "gems_core", "run", "--backend=cuda", "--routing=always", "--report"]
    return subprocess.run([*command, tmp_path / "script.py"], capture_output=True, text=True, timeout=120)


def test_an_index_out_of_range_is_a_device_assert(tmp_path):
    script = """
import torch
torch.ones(64, device="cuda").gather(0, torch.full((64,), 64, device="cuda"))
torch.cuda.synchronize()
"""
    done = gems_run(script, tmp_path)
    assert done.returncode != 0 and "device-side assert" in done.stderr
    assert re.search(r"gather +1 +served", done.stderr)


def test_a_script_may_still_fork_workers_that_use_the_gpu(tmp_path):
    script = """
import multiprocessing, sys, torch

def work():
    print(torch.ones(2, device="cuda").sum().item())

worker = multiprocessing.get_context("fork").Process(target=work)
worker.start()
worker.join()
sys.exit(worker.exitcode)
"""
    done = gems_run(script, tmp_path)
    assert (done.returncode, done.stdout) == (0, "2.0\n"), done.stderr
