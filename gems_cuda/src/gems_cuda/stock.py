"""Where the order of updates is free in stock PyTorch's CUDA scatters."""

from gems_core.plugin import Scatter

# ATen's `indexFuncSmallIndex` gives each column to one thread, which applies so many updates in turn.
_MOST_IN_TURN = 16


def races(problem: Scatter) -> bool:
    return problem.reduce == "assign" or problem.count > _MOST_IN_TURN
