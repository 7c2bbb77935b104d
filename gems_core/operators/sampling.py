"""Which random number goes to which element: as in ATen's CUDA kernels, on every chip.

There each thread has a subsequence of Philox to itself, and the threads take turns over the elements.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from gems_core import expression as ex
from gems_core.expression import Expr, philox
from gems_core.expression.philox import BLOCK_WORDS, Block
from gems_core.operators.memory_formats import has_strides
from gems_core.plugin import MapBuilder, Operand, ceil_div, prefer_stock
from gems_core.plugin.lowering import StateWord, current
from gems_core.problems.layout import Shape

BLOCK_FOR_EACH = "each element would compute a block of random numbers for itself"
_THREADS_IN_A_GROUP = 256

Write = Callable[..., None]
"""Takes a builder, an element's random value, and a view of each operand."""


def follows_stock() -> bool:
    """Whether the call must give stock's numbers."""
    return current.get().has_stock_stream


def random_state(loop: MapBuilder) -> list[Expr]:
    """The two words of the generator's seed, and the two of its counter. They arrive with each call."""
    return [loop.scalar(StateWord(number), torch.int32) for number in range(4)]


def reserve(blocks: int) -> None:
    """Have each call move its generator on by so many `blocks` for each thread."""
    current.get().random_offset = BLOCK_WORDS * blocks
    if not follows_stock():
        prefer_stock("stock PyTorch draws other random numbers on this device")


def _reserve_for(elements: int) -> int:
    """`reserve` a word for each of `elements`, and return the number of threads."""
    hardware = current.get().hardware
    most = hardware.stock_philox_threads or hardware.compute_units * _THREADS_IN_A_GROUP
    threads = min(ceil_div(elements, _THREADS_IN_A_GROUP) * _THREADS_IN_A_GROUP, most)
    reserve(ceil_div(elements, BLOCK_WORDS * threads))
    return threads


def uniforms(block: Block) -> Block:
    return [philox.uniform(word) for word in block]


def sample(
    operands: Sequence[Operand], order: Shape, write: Write, values: Callable[[Block], Block] = uniforms
) -> None:
    """Number the elements by the dense strides `order`. Of T threads, thread t serves t, t + T, and so on."""
    elements, done = operands[0].elements, 0
    if not elements:
        return
    threads = _reserve_for(elements)
    if all(has_strides(operand, order) for operand in operands):
        operands, order = [operand.viewed((elements,), (1,)) for operand in operands], (1,)
        if blocks := elements // (BLOCK_WORDS * threads):
            _sample_whole_blocks(operands, blocks, threads, write, values)
            done = blocks * BLOCK_WORDS * threads
            operands = [operand.narrow(0, done, elements - done) for operand in operands]
    else:
        prefer_stock(BLOCK_FOR_EACH)
    loop = MapBuilder(operands[0].shape)
    turn, thread = _turn_and_thread(loop, loop.coordinate(order, done), threads)
    write(
        loop, philox.chosen(values(philox.block_of(random_state(loop), thread, turn >> 2)), turn), *operands
    )
    loop.solve()


def _sample_whole_blocks(
    operands: Sequence[Operand], blocks: int, threads: int, write: Write, values: Callable[[Block], Block]
) -> None:
    loop, length = MapBuilder((blocks, threads)), ((blocks - 1) * BLOCK_WORDS + 1) * threads
    block = philox.block_of(random_state(loop), loop.position(1), loop.position(0))
    for word, value in enumerate(values(block)):
        parts = (operand.narrow(0, word * threads, length) for operand in operands)
        write(loop, value, *(part.viewed(loop.shape, (BLOCK_WORDS * threads, 1)) for part in parts))
    loop.solve()


def sample_in_vectors(operands: Sequence[Operand], vector: int, write: Write) -> None:
    """Give a thread's `uniforms` to `vector` neighbours at a time. The operands are dense and alike."""
    elements = operands[0].elements
    loop = MapBuilder((elements // vector, vector))
    views = [operand.viewed(loop.shape, (vector, 1)) for operand in operands]
    # These are the same for a whole vector, so a loop that takes vectors computes each block once.
    turn, thread = _turn_and_thread(
        loop, _anchored(loop.position(0), loop.read(views[-1])), _reserve_for(elements)
    )
    state, count = random_state(loop), ceil_div(vector, BLOCK_WORDS)
    words = [word for n in range(count) for word in philox.block_of(state, thread, turn * count + n)]
    value = philox.uniform(philox.chosen(words[:vector], loop.coordinate((vector, 1))))
    write(loop, value, *views)
    loop.solve()


def _anchored(index: Expr, loaded: Expr) -> Expr:
    """`index`, by way of a zero that is made of `loaded`, and that only LLVM sees through.

    Triton 3.6 then leaves a vector's lanes in one thread. Otherwise each lane computes the blocks again.
    """
    one = (ex.as_bits(ex.widen(loaded)) | 1) & 1
    return index + ex.cast(one ^ 1, index.dtype)


def _turn_and_thread(loop: MapBuilder, index: Expr, threads: int) -> tuple[Expr, Expr]:
    count = loop.scalar(threads, index.dtype)
    turn = ex.trunc_divide(index, count)
    return turn, index - turn * count
