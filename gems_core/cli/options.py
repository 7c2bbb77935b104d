"""Options that several commands take, and how help shows them."""

from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

Backend = Annotated[
    str | None, typer.Option("--backend", help="A plugin's name, interpreter or auto (GEMS_BACKEND).")
]
Simulate = Annotated[
    bool | None,
    typer.Option("--simulate/--no-simulate", help="Run the kernels on CPU tensors (GEMS_SIMULATE)."),
]
Profile = Annotated[str | None, typer.Option("--profile", help="The chip to simulate (GEMS_PROFILE).")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]


def _with_bare_flags(parameters: list[Any]) -> list[Any]:
    """Typer would show ``<bool>`` after a flag, as if it took a value."""
    for parameter in parameters:
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""
    return parameters


class Command(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        return _with_bare_flags(super().get_params(ctx))


class Group(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _with_bare_flags(super().get_params(ctx))
