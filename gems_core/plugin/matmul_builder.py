"""What a lowering writes a Matmul with: a Map's formulas, and the product of two operands."""

from __future__ import annotations

from typing import Literal

import torch

from gems_core import expression as ex
from gems_core.expression.nodes import parameter
from gems_core.plugin.lowering import current, solve
from gems_core.plugin.map_builder import MapBuilder, Source, among, passed_scalars, supported_values
from gems_core.plugin.operands import Operand, Unsupported, require
from gems_core.plugin.promotion import FLOATS
from gems_core.problems import Layout, Matmul, View


class MatmulBuilder(MapBuilder):
    """Collects one Matmul of two operands with three axes each. The shape is that of their product.

    With `ends`, it is `Matmul.grouped` along one axis. Its formulas take no coordinates.
    """

    def __init__(
        self,
        left: Operand,
        right: Operand,
        ends: Operand | None = None,
        grouped: Literal["rows", "depth"] | None = None,
    ) -> None:
        require(left.rank == right.rank == 3, "a factor has the wrong rank")
        require(left.shape[0] == right.shape[0] and left.shape[2] == right.shape[1], "the sizes do not match")
        require(left.dtype == right.dtype, "the factors have different dtypes")
        require(left.dtype in FLOATS, "products take only floats of 16 bits or more")
        super().__init__((*left.shape[:2], right.shape[2]))
        self._left, self._right, self._ends, self._grouped = left, right, ends, grouped
        wide = ex.opmath(left.dtype)
        self.total = parameter("total", wide) if left.shape[2] else ex.constant(0, wide)
        """The element of the product, in float32 or float64."""

    def solve(self) -> None:
        """Have a kernel compute what has been written, if there are any elements."""
        left, right = self._left, self._right
        if not (left.shape[2] and all(self.shape)):
            return super().solve()
        require(left.dtype in self._hardware.dtypes, f"the hardware has no {left.dtype}")
        results = [value for _, value in self._outputs]
        used = supported_values(results)
        inputs, scalars = among(self._inputs, used), among(self._scalars, used)
        body = self._body([self.total, *inputs, *scalars], results)
        operands = {"ends": self._ends} if self._ends else {}

        def view(name: str, source: Source) -> View:
            if source.operand is None:
                raise Unsupported("a product's formula takes no coordinate")
            operands[name] = source.operand
            return View(name, source.dtype, Layout(source.strides, source.operand.alignment))

        problem = Matmul(
            batch=self.shape[0],
            rows=self.shape[1],
            columns=self.shape[2],
            depth=left.shape[2],
            left=view("left", Source(left, left.dtype, left.strides)),
            right=view("right", Source(right, right.dtype, right.strides)),
            inputs=tuple(view(f"input{n}", source) for n, source in enumerate(inputs.values())),
            outputs=tuple(view(f"output{n}", source) for n, (source, _) in enumerate(self._outputs)),
            scalars=passed_scalars(scalars.values(), operands),
            body=body,
            tf32=left.dtype == torch.float32 and current.get().allows_tf32 and self._hardware.dot_tf32,
            grouped=self._grouped,
        )
        solve(problem, **operands)
