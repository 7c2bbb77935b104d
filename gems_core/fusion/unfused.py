"""A fused call that no override serves: directly if gems is not enabled, and else one operator at a time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gems_core.backends.discovery import plugins
from gems_core.direct.intercept import current_session, why_not_servable
from gems_core.dispatch.session import active
from gems_core.fusion.programs import parse
from gems_core.planning.calls import Call, with_device
from gems_core.planning.stock import as_the_program, stock_only, thread
from gems_core.plugin.schemas import schema_of


def without_an_override(*args: Any) -> list[Tensor]:
    router = None if active() or thread.needs_stock else current_session().direct_router
    call = Call(plugins().overloads["gems::fused"], _as_in_eager_mode, args, {})
    return router.serve(call) if router and not why_not_servable(router, call) else _as_in_eager_mode(*args)


def _as_in_eager_mode(*args: Any) -> list[Tensor]:
    with as_the_program():
        return _step_by_step(*args)


def on_stock(*args: Any) -> list[Tensor]:
    with stock_only():
        return _step_by_step(*args)


def _step_by_step(
    tensors: Sequence[Tensor], numbers: Sequence[Any], program: str, least: torch.dtype
) -> list[Tensor]:
    def call(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return function(*args, **with_device(schema_of(function), args, kwargs, tensors[0].device))

    with torch.no_grad():
        return parse(program).run(call, tensors, numbers, least)
