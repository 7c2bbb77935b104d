"""The node that Dynamo records for a direct call. Importing this loads the compiler, so only it does."""

from typing import Any

import torch

from gems_core.direct.intercept import direct_operators


@torch.compiler.allow_in_graph
def call_operator(name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Dynamo stops here. The tracers after it run the call, and record its custom operator."""
    return direct_operators()[name](*args, **kwargs)
