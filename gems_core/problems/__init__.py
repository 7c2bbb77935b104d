"""The problems that every operator is lowered to: frozen values with no tensors in them."""

from gems_core.problems.attention import Attention, AttentionBackward, Dropout
from gems_core.problems.compaction import Compaction, Count, Selection
from gems_core.problems.copy import Copy
from gems_core.problems.gather import Gather
from gems_core.problems.layout import Layout
from gems_core.problems.map import Map
from gems_core.problems.matmul import Matmul
from gems_core.problems.reduce import Reduce
from gems_core.problems.rows import RowProblem
from gems_core.problems.scan import Scan
from gems_core.problems.scatter import Scatter
from gems_core.problems.sorting import Sorting
from gems_core.problems.truth import Truth
from gems_core.problems.view import View

__all__ = [
    "Attention",
    "AttentionBackward",
    "Compaction",
    "Copy",
    "Count",
    "Dropout",
    "Gather",
    "Layout",
    "Map",
    "Matmul",
    "Reduce",
    "RowProblem",
    "Scan",
    "Scatter",
    "Selection",
    "Sorting",
    "Truth",
    "View",
]
