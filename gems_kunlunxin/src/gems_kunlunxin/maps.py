"""The plan for Map: by rows where they are long, and otherwise by elements."""

from __future__ import annotations

import math

from gems_core.plugin import Config, Decline, Hardware, Kernel, Launch, Map, Plan
from gems_kunlunxin import operands, tiling
from gems_kunlunxin.kernels import loops
from gems_kunlunxin.tiling import COMPUTED_WIDTH, Space, outer


def plan(problem: Map, hardware: Hardware, config: Config) -> Plan | Decline:
    return tiling.plan_of([launch(problem, hardware, config)], hardware)


def launch(problem: Map, hardware: Hardware, config: Config) -> Launch:
    shared = {"scalars": operands.scalars(problem), "BODY": operands.body(problem.body), "WIDE": problem.wide}
    if not _goes_by_rows(problem):
        args = {
            "inputs": operands.arguments(problem.inputs),
            "outputs": operands.arguments(problem.outputs),
            "shape": problem.shape,
            "DENSE": operands.dense(problem.outputs, problem.shape),
        }
        return tiling.over_elements(loops.map_elements, problem.elements, args | shared, hardware, config)
    rows, length, forms = math.prod(problem.shape[:-1]), problem.shape[-1], _forms(problem)
    args = {
        "inputs": operands.arguments(problem.inputs, tiling.outer_and_last),
        "outputs": operands.arguments(problem.outputs, tiling.outer_and_last),
        "shape": outer(problem.shape, 1),
        "INPUTS": operands.forms(problem.inputs),
        "OUTPUTS": operands.output_forms(problem.outputs),
    }
    lanes = tiling.row_block(rows, length, max(problem.width, COMPUTED_WIDTH), forms, hardware, config)
    return tiling.over_rows(loops.map_rows, rows, length, lanes, forms, args | shared)


def _goes_by_rows(problem: Map) -> bool:
    return len(problem.shape) == 1 or problem.shape[-1] * problem.width >= tiling.SHORTEST_RUN_BYTES


def _forms(problem: Map) -> tuple[str, ...]:
    reached = operands.forms(problem.inputs) + operands.output_forms(problem.outputs)
    return reached + operands.table_forms(problem)


def _space(problem: Map, hardware: Hardware) -> Space:
    return tiling.row_space(_forms(problem)) if _goes_by_rows(problem) else tiling.space("lanes")


KERNELS = (Kernel("kunlunxin.map", Map, plan, space=_space),)
