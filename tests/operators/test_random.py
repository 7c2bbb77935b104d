"""Random numbers: Philox itself, which element gets which number, and the generator's state."""

import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import gems_core as gems
from gems_core.checking.randomness import random_fault
from gems_core.expression import philox
from gems_core.expression.nodes import constant, walk
from gems_core.planning import generators

from .backends import DEVICES, cuda_kernels

SIMULATED_THREADS = 2048
# The counter's low word overflows after the first block.
SEED, OFFSET = 0xFEDCBA9876543210, 4 * (2**32 - 1)

DRAWS = {
    "uniform": lambda x, **options: x.uniform_(-0.3, 1.7, **options),
    "normal": lambda x, **options: x.normal_(0.1, 0.7, **options),
    "exponential": lambda x, **options: x.exponential_(0.3, **options),
    "bernoulli": lambda x, **options: x.bernoulli_(0.3, **options),
    "bernoulli of each": lambda x, **options: x.bernoulli_(x.float().sigmoid(), **options),
    "dropout": lambda x: torch.native_dropout(x, 0.1, True),
}

serving = partial(cuda_kernels, ops="random")


def outcomes(log):
    return {call.outcome for call in log.calls}


def blocks(counter, key):
    """Philox4x32-10 on arrays, in unsigned arithmetic."""
    a, b, c, d = (np.array(word, np.uint64) for word in np.broadcast_arrays(*counter))
    low, shift = np.uint64(2**32 - 1), np.uint64(32)
    for step in range(10):
        first, second = (
            np.uint64((k + step * w) % 2**32) for k, w in zip(key, (0x9E3779B9, 0xBB67AE85), strict=True)
        )
        left, right = a * np.uint64(0xD2511F53), c * np.uint64(0xCD9E8D57)
        a, b, c, d = right >> shift ^ b ^ first, right & low, left >> shift ^ d ^ second, left & low
    return np.stack([a, b, c, d], -1)


# From the known-answer tests that Philox's authors publish with Random123.
KNOWN_ANSWERS = [
    ([0] * 4, [0] * 2, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
    ([0xFFFFFFFF] * 4, [0xFFFFFFFF] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    (
        [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
        [0xA4093822, 0x299F31D0],
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ),
]


@pytest.mark.parametrize(("counter", "key", "answer"), KNOWN_ANSWERS, ids=["zeros", "ones", "pi"])
def test_philox_gives_the_known_answers(counter, key, answer):
    operations = {"add": int.__add__, "mullo": int.__mul__, "bitwise_xor": int.__xor__}
    operations["mulhi"] = lambda x, y: x * y >> 32
    inputs = [[constant(word, torch.int32) for word in words] for words in (counter, key)]
    results, known = philox.philox(*inputs), {}
    for value in walk(results):
        known[value] = (
            operations[value.op](*map(known.get, value.args)) if value.args else value.detail
        ) % 2**32
    assert [known[word] for word in results] == blocks(counter, key).tolist() == answer


def atens_words(elements, vector, threads=None):
    """Each element's word, from the loop that the threads of ATen's CUDA kernels run."""
    threads = threads or min(-(-elements // 256) * 256, SIMULATED_THREADS)
    words, numbers = [], itertools.count(OFFSET // 4)

    def draw():
        number = next(numbers)
        return blocks((number % 2**32, number >> 32, np.arange(threads), 0), (SEED % 2**32, SEED >> 32))

    while sum(part.size for part in words) < elements:
        drawn = np.concatenate([draw() for _ in range(-(-vector // 4))], 1)
        words.append(drawn.T if vector == 1 else drawn[:, :vector])
    return np.concatenate([part.ravel() for part in words])[:elements]


def units(words):
    return torch.from_numpy(words.astype(np.float32) * np.float32(2**-32) + np.float32(2**-33))


@pytest.fixture
def offsets(monkeypatch):
    """Stands in for a CUDA generator, and lists how far each call moves it."""
    taken = []
    monkeypatch.setattr(
        generators, "_take", lambda _, count, take_random: taken.append(count) or (SEED, OFFSET)
    )
    return taken


@pytest.mark.parametrize(
    ("make", "offset"),
    [
        (lambda: torch.empty(700), 4),
        (lambda: torch.empty(3, 6001), 12),
        (lambda: torch.empty(128, 64).t(), 4),
        (lambda: torch.empty(70, 300)[:, ::2].t(), 8),
    ],
    ids=["few threads", "a tail", "transposed", "gaps"],
)
def test_a_fill_takes_atens_words_in_the_order_of_memory(make, offset, offsets):
    x = make()
    with serving("cpu"):
        x.uniform_()
    in_memory = x.t() if x.stride(0) < x.stride(-1) else x
    assert torch.equal(in_memory.flatten(), units(atens_words(x.numel(), 1)))
    assert offsets == [offset]


@pytest.mark.parametrize(
    ("dtype", "start", "elements", "vector"),
    [
        (torch.bfloat16, 0, 16_400, 8),
        (torch.float16, 4, 8200, 4),
        (torch.float32, 0, 8200, 4),
        (torch.float32, 0, 4102, 2),
        (torch.float64, 0, 4104, 2),
        (torch.float32, 1, 8200, 1),
    ],
)
def test_dropout_takes_atens_words_by_the_vector(dtype, start, elements, vector, offsets):
    x = torch.ones(start + elements, dtype=dtype)[start:]
    with serving("cpu"):
        out, mask = torch.native_dropout(x, 0.5, True)
    assert torch.equal(mask, units(atens_words(elements, vector)) < 0.5)
    assert torch.equal(out, mask.to(dtype) * 2)
    assert offsets == [4 * -(-elements // (4 * SIMULATED_THREADS))]


def test_a_tensor_of_probabilities_takes_one_block_for_four_neighbours(offsets):
    p = torch.linspace(0, 1, 1001)
    with serving("cpu"):
        drawn = torch.empty(1001, dtype=torch.bool).bernoulli_(p)
    assert torch.equal(drawn, units(atens_words(1001, 4, threads=251)) <= p)
    assert offsets == [12]


def test_a_probability_out_of_range_is_stocks_error():
    with serving("cpu"), pytest.raises(RuntimeError, match="p_in"):
        torch.empty(2).bernoulli_(torch.tensor([0.5, 1.5]))


@pytest.mark.parametrize("name", DRAWS)
@pytest.mark.parametrize("device", DEVICES)
def test_calls_differ_and_repeat_under_one_seed_whether_verified_or_not(device, name):
    def two_calls(verify):
        torch.manual_seed(7)
        with serving(device, verify=verify), gems.record() as log:
            gems.explain(DRAWS[name], torch.ones(1000, device=device))
            drawn = [DRAWS[name](torch.ones(1000, device=device)) for _ in range(2)]
        assert outcomes(log) == {"served"}
        return [x[0] if name == "dropout" else x for x in drawn]

    (first, second), again = two_calls(verify=False), two_calls(verify=True)
    assert not torch.equal(first, second)
    assert torch.equal(first, again[0]) and torch.equal(second, again[1])


@pytest.mark.parametrize("device", DEVICES)
def test_a_given_generator_is_the_only_one_that_moves(device):
    state = torch.cuda.get_rng_state if device == "cuda" else torch.get_rng_state
    before, given = state(), [torch.Generator(device).manual_seed(seed) for seed in (1, 1, 2)]
    with serving(device, verify=True), gems.record() as log:
        first, same, other, later = (torch.rand(99, generator=g, device=device) for g in (*given, given[0]))
    assert outcomes(log) == {"served"} and torch.equal(state(), before)
    assert [torch.equal(first, x) for x in (same, other, later)] == [True, False, False]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("is_on", [(True, True), (True, False), (False, True)], ids=str)
def test_checkpointing_recomputes_the_same_mask_in_whichever_pass_gems_is_on(is_on, reentrant, device):
    first, second = (serving(device) if each else contextlib.nullcontext() for each in is_on)
    x = torch.ones(512, device=device, requires_grad=True)
    with gems.record() as log:
        with first:
            y = checkpoint(lambda x: torch.native_dropout(x, 0.5, True)[0], x, use_reentrant=reentrant)
        with second:
            y.sum().backward()
    assert torch.equal(x.grad, y) and 0 < y.count_nonzero() < 512
    # Only the GPU's kernel has stock's stream.
    draws = [call.outcome for call in log.calls if call.op == "native_dropout"]
    assert draws == ["served" if device == "cuda" else "cannot"] * sum(is_on)


@pytest.mark.parametrize("name", ["uniform", "normal", "exponential", "bernoulli"])
def test_the_judge_accepts_the_distribution_and_no_other(name):
    torch.manual_seed(0)
    stock = {"x": DRAWS[name](torch.empty(16_384))}
    with serving("cpu"), gems.record() as log:
        drawn = DRAWS[name](torch.empty(16_384))
    assert outcomes(log) == {"served"}
    assert random_fault(stock, {"x": drawn}, same_stream=False) is None
    assert random_fault(stock, {"x": drawn * 1.3}, same_stream=False)
    assert random_fault(stock, {"x": drawn}, same_stream=True)


def layouts(dtype):
    card = torch.cuda.get_device_properties(0)
    wave = card.multi_processor_count * card.max_threads_per_multi_processor

    def new(*shape):
        return torch.linspace(-3, 3, int(np.prod(shape)), device="cuda").to(dtype).view(shape)

    sizes = (1, 1000, wave + 8, 4 * wave, 9 * wave + 8, 9 * wave + 4, 9 * wave + 2, 17 * wave + 777)
    return {
        **{f"{size} elements": lambda size=size: new(size) for size in sizes},
        **{f"from element {at}": lambda at=at: new(9 * wave + at)[at:] for at in (1, 2, 4)},
        "transposed": lambda: new(1536, 2048).t(),
        "transposed and odd": lambda: new(1023, 1501).t(),
        "with gaps": lambda: new(1536, 2048)[:, 8:1032],
        "permuted with gaps": lambda: new(24, 300, 512).permute(2, 0, 1)[::2],
    }


@pytest.mark.parametrize("name", DRAWS)
@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_stream_and_the_offset_are_stocks(device, name):
    torch.cuda.init()
    generator, lines = torch.cuda.default_generators[0], []

    def run(x):
        generator.manual_seed(SEED).set_offset(OFFSET)
        drawn = DRAWS[name](x)
        return drawn if name == "dropout" else (drawn,), generator.get_offset() - OFFSET

    rarer = {"dropout": [torch.float64], "bernoulli": [torch.uint8]}.get(name, [])
    for dtype in (torch.float32, torch.bfloat16, torch.float16, *rarer):
        for layout, make in layouts(dtype).items():
            x, (expected, offset) = make(), run(make())
            with serving(device), gems.record() as log:
                actual, moved = run(x)
            faults = [f"offset {moved}, not {offset}"] * (moved != offset)
            if outcomes(log) != {"served"} and (name != "bernoulli of each" or x.is_contiguous()):
                faults.append(f"not served: {[call.reason for call in log.calls]}")
            for want, got in zip(expected, actual, strict=True):
                faults += [f"strides {got.stride()}, not {want.stride()}"] * (got.stride() != want.stride())
                want, got = want.flatten(), got.flatten()
                if wrong := (want != got).nonzero()[:2].flatten().tolist():
                    shown = ", ".join(f"[{at}] {want[at].item()} != {got[at].item()}" for at in wrong)
                    faults.append(f"{int((want != got).sum())} of {len(want)} differ: {shown}")
            lines += [f"{dtype}, {layout}: {'; '.join(faults)}"] * bool(faults)
    assert not lines, "\n".join(lines)


@pytest.mark.parametrize(("gate", "outcome"), [("1", "served"), ("0", "cannot")])
@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])
def test_no_draw_of_stocks_on_another_thread_is_forgotten(device, gate, outcome, monkeypatch):
    monkeypatch.setenv("GEMS_GATE", gate)
    generator, calls = torch.Generator(device), 3000

    def draw(function):
        for _ in range(calls):
            function(generator=generator)

    x, y = (torch.empty(4096, device=device) for _ in range(2))
    draw(x.uniform_)
    draw(y.cauchy_)
    expected = generator.get_offset()
    generator.set_offset(0)
    with gems.use("cuda", routing="always"), ThreadPoolExecutor(2) as pool:
        with gems.record() as log:
            x.uniform_()
            y.cauchy_()
        list(pool.map(draw, (x.uniform_, y.cauchy_)))
    assert [call.outcome for call in log.calls] == [outcome]
    assert generator.get_offset() == expected


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_captured_graph_draws_new_numbers_at_each_replay(device):
    x, graph = torch.ones(4096, device=device), torch.cuda.CUDAGraph()
    with serving(device), gems.record() as log:
        torch.native_dropout(x, 0.5, True)
        with torch.cuda.graph(graph):
            mask = torch.native_dropout(x, 0.5, True)[1]
    masks = [(graph.replay(), mask.clone())[1] for _ in range(2)]
    assert [call.outcome for call in log.calls] == ["served", "cannot"]
    assert not torch.equal(*masks)


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_seeded_program_draws_stocks_numbers_through_the_gate(device):
    """cuDNN's LSTM seeds its own dropout again whenever the generator's offset is set."""
    lstm, graph = torch.nn.LSTM(8, 8, 2, dropout=0.5, device=device), torch.cuda.CUDAGraph()
    x = torch.ones(64, 8, 8, device=device)

    def program():
        torch.manual_seed(SEED)
        results = [lstm(torch.native_dropout(x[:n], 0.5, True)[0])[0] for n in (64, 64, 56, 48)]
        with ThreadPoolExecutor(1) as pool:
            return [*results, pool.submit(torch.native_dropout, x, 0.5, True).result()[0]]

    expected = program()
    with serving(device):
        assert all(map(torch.equal, program(), expected))
        with torch.cuda.graph(graph):
            mask = torch.native_dropout(x, 0.5, True)[1]
        with gems.record() as log:
            assert all(map(torch.equal, program(), expected))
    assert outcomes(log) == {"served"}
    assert not torch.equal(*[(graph.replay(), mask.clone())[1] for _ in range(2)])
