"""Each operator as a function with torch's signature, and its in-place form. They need no `enable`.

They use the enabled backend, or else the one that the ``GEMS_*`` variables name. Two take more:
``gather(..., wrap_negative=True)`` counts negative indices from the end of the input's axis, and
``index_reduce(..., unique_indices=True)`` promises that no index repeats, which saves the atomics.
Under ``torch.compile`` most of the core's operators become the custom operators in ``torch.ops.gems``.
"""

from gems_core.direct.custom_ops import define_indexing_ops
from gems_core.direct.intercept import DirectOperator, direct_operators

define_indexing_ops()
__all__ = sorted(direct_operators())
# From here on, names such as max, sum and abs are gems' operators and not Python's.
globals().update(direct_operators())


def __getattr__(name: str) -> DirectOperator:
    if name not in direct_operators():
        raise AttributeError(f"gems has no operator {name!r}; docs/operators.md lists them")
    return direct_operators()[name]
