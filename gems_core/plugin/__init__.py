"""The plugin API: everything that a vendor's package may import from gems-core.

Importing it loads no Triton. Kernels may also use `gems_core.plugin.language`, which does.
"""

from gems_core import expression
from gems_core.errors import ConfigError
from gems_core.expression import formulas
from gems_core.expression.body import Body
from gems_core.plugin.attention import attention_backward_launches, attention_launches, head_side
from gems_core.plugin.declarations import API_VERSION, Backend, Config, Kernel, Unavailable, hookimpl
from gems_core.plugin.drivers import Card, Driver, NativeKernel
from gems_core.plugin.hardware import Hardware
from gems_core.plugin.loops import (
    Split,
    Strided,
    body_options,
    body_scalars,
    join_columns,
    split_rows,
    strided,
)
from gems_core.plugin.lowering import (
    bits_of,
    call_device,
    declare_index,
    empty,
    output,
    output_dtype,
    prefer_stock,
    read_back,
    scalar_tensor,
    solve,
)
from gems_core.plugin.map_builder import MapBuilder
from gems_core.plugin.matmul import matmul_launches, padded_copy
from gems_core.plugin.matmul_builder import MatmulBuilder
from gems_core.plugin.matrices import Tiling, has_whole_vectors
from gems_core.plugin.operands import HostScalar, Operand, require
from gems_core.plugin.operators import Operator, Task
from gems_core.plugin.plans import Decline, Launch, Plan, Pointer, Scratch, Sort
from gems_core.plugin.pointwise_builder import PointwiseBuilder
from gems_core.plugin.pointwise_operators import pointwise
from gems_core.plugin.promotion import Promotion
from gems_core.plugin.reduce_builder import ReduceBuilder
from gems_core.plugin.schemas import with_forms
from gems_core.plugin.sizing import at_most, ceil_div, next_power_of_2, word_dtype
from gems_core.problems import (
    Attention,
    AttentionBackward,
    Compaction,
    Copy,
    Count,
    Dropout,
    Gather,
    Layout,
    Map,
    Matmul,
    Reduce,
    RowProblem,
    Scan,
    Scatter,
    Selection,
    Sorting,
    Truth,
    View,
)
from gems_core.problems.layout import contiguous_strides, is_contiguous
from gems_core.problems.reduce import Steps
from gems_core.samples.draw import Draw
from gems_core.symbolic import gcd, specialize

__all__ = [
    "API_VERSION",
    "Attention",
    "AttentionBackward",
    "Backend",
    "Body",
    "Card",
    "Compaction",
    "Config",
    "ConfigError",
    "Copy",
    "Count",
    "Decline",
    "Draw",
    "Driver",
    "Dropout",
    "Gather",
    "Hardware",
    "HostScalar",
    "Kernel",
    "Launch",
    "Layout",
    "Map",
    "MapBuilder",
    "Matmul",
    "MatmulBuilder",
    "NativeKernel",
    "Operand",
    "Operator",
    "Plan",
    "Pointer",
    "PointwiseBuilder",
    "Promotion",
    "Reduce",
    "ReduceBuilder",
    "RowProblem",
    "Scan",
    "Scatter",
    "Scratch",
    "Selection",
    "Sort",
    "Sorting",
    "Split",
    "Steps",
    "Strided",
    "Task",
    "Tiling",
    "Truth",
    "Unavailable",
    "View",
    "at_most",
    "attention_backward_launches",
    "attention_launches",
    "bits_of",
    "body_options",
    "body_scalars",
    "call_device",
    "ceil_div",
    "contiguous_strides",
    "declare_index",
    "empty",
    "expression",
    "formulas",
    "gcd",
    "has_whole_vectors",
    "head_side",
    "hookimpl",
    "is_contiguous",
    "join_columns",
    "matmul_launches",
    "next_power_of_2",
    "output",
    "output_dtype",
    "padded_copy",
    "pointwise",
    "prefer_stock",
    "read_back",
    "require",
    "scalar_tensor",
    "solve",
    "specialize",
    "split_rows",
    "strided",
    "with_forms",
    "word_dtype",
]
