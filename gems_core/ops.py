"""The operators as functions, with torch's signatures. They need no `enable`.

They use the enabled backend, or else the one that the ``GEMS_*`` variables name. Two take more:
``gather(..., wrap_negative=True)`` counts negative indices from the end of the input's axis, and
``index_reduce(..., unique_indices=True)`` promises that no index repeats, which saves the atomics.
Under ``torch.compile`` they become the custom operators in ``torch.ops.gems``.
"""

import torch

from gems_core.direct.custom_ops import define_twins
from gems_core.direct.intercept import DirectOperator

define_twins()

expand_copy = DirectOperator("expand_copy", torch.expand_copy)
roll = DirectOperator("roll", torch.roll)
flip = DirectOperator("flip", torch.flip)
repeat = DirectOperator("repeat", torch.Tensor.repeat)
masked_fill = DirectOperator("masked_fill", torch.masked_fill)
masked_fill_ = DirectOperator("masked_fill_", torch.Tensor.masked_fill_)

gather = DirectOperator("gather", torch.gather)
index_select = DirectOperator("index_select", torch.index_select)
index = DirectOperator("index", torch.ops.aten.index)

any = DirectOperator("any", torch.any)
all = DirectOperator("all", torch.all)

index_reduce = DirectOperator("index_reduce", torch.index_reduce)
index_reduce_ = DirectOperator("index_reduce_", torch.Tensor.index_reduce_)
index_add = DirectOperator("index_add", torch.index_add)
index_add_ = DirectOperator("index_add_", torch.Tensor.index_add_)
index_copy = DirectOperator("index_copy", torch.index_copy)
index_copy_ = DirectOperator("index_copy_", torch.Tensor.index_copy_)
index_fill = DirectOperator("index_fill", torch.index_fill)
index_fill_ = DirectOperator("index_fill_", torch.Tensor.index_fill_)
index_put = DirectOperator("index_put", torch.index_put)
index_put_ = DirectOperator("index_put_", torch.index_put_)
scatter = DirectOperator("scatter", torch.scatter)
scatter_ = DirectOperator("scatter_", torch.Tensor.scatter_)
scatter_add = DirectOperator("scatter_add", torch.scatter_add)
scatter_add_ = DirectOperator("scatter_add_", torch.Tensor.scatter_add_)
scatter_reduce = DirectOperator("scatter_reduce", torch.scatter_reduce)
scatter_reduce_ = DirectOperator("scatter_reduce_", torch.Tensor.scatter_reduce_)
