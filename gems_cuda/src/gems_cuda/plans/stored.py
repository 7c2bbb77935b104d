"""Stored values, in a form that Triton 3.6 can lay out.

A value that is computed in another layout than its store's is converted just before that store. Triton then
takes this conversion for other values that are made from the first, even where they come earlier, and fails
with "operand does not dominate this use". So a value that has other uses is stored through a copy.
"""

from __future__ import annotations

import functools

from gems_core.plugin import Body, expression

_COPY = "copy"
# Triton cannot tell that the condition always holds, and LLVM can, so the copy takes no instruction.
_SPELLING = "tl.where(tl.program_id(0) >= 0, {0}, tl.full((), 0, {dtype}))"


@functools.lru_cache(maxsize=4096)
def through_copies(body: Body, count: int, earlier: Body | None = None) -> Body:
    """`body`, for a kernel that stores its first `count` results.

    Its first parameters may be the results of an `earlier` body, where they can have uses too.
    """
    used = _operands(body)
    if earlier:
        used_there, carried = _operands(earlier), zip(body.parameters, earlier.results, strict=False)
        used |= {parameter for parameter, result in carried if result in used_there}
    if used.isdisjoint(body.results[:count]):
        return body
    stored = (expression.Expr(_COPY, x.dtype, [x]) if x in used else x for x in body.results[:count])
    return Body(body.parameters, (*stored, *body.results[count:]), (*body.spellings, (_COPY, _SPELLING)))


def _operands(body: Body) -> set[expression.Expr]:
    return {arg for value in body.values for arg in value.args}
