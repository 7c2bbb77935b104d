"""The table in docs/operators.md comes from the code. Run this file as a script to write it again."""

import inspect
import re
from pathlib import Path

import torch

import gems_core as gems
from gems_core.operators.registry import built_in, built_in_names
from gems_core.plugin.schemas import schema_of

PAGE = Path(__file__).parents[1] / "docs/operators.md"
TABLE = re.compile(r"(?<=<!-- table -->\n).*(?=<!-- end of table -->)", re.DOTALL)

# Calls that stock PyTorch serves and the core does not. The page explains the names.
DECLINED = (
    "z.masked_fill(x > 0, 1)",
    "x.masked_fill(x > 0, i[0])",
    "x[x > 0]",
    "x[i, i]",
    "x.to(torch.float8_e4m3fn).any()",
    "x.to(torch.float8_e4m3fn).all()",
    "z.all()",
    "z.index_reduce(0, i, z, 'prod')",
    "z.index_add(0, i, z, alpha=1j)",
    "x.index_add(0, i, x, alpha=True)",
    "z.scatter(0, i[None], 2, reduce='multiply')",
    "z.scatter_reduce(0, i[None], z, 'prod')",
    "x.index_put((x > 0,), x[0, 0])",
    "x.index_put((i, i), x[0])",
)


def declined_forms():
    x = torch.ones(2, 2)
    names = {"torch": torch, "x": x, "z": x.to(torch.complex128), "i": torch.arange(2)}
    forms = {name: [] for name in built_in_names()}
    for example in DECLINED:
        with gems.use("interpreter", fallback="allow"), gems.record() as log:
            eval(example, names)
        (call,) = log.calls
        assert call.backend is None, f"{example} is served now; take it out of DECLINED"
        forms[call.op].append(f"`{example}`: {call.reason}")
    return forms


def table():
    forms = declined_forms()
    rows = [("Operator", "Problem", "ATen overloads", "Declined forms"), ("---",) * 4]
    for name in built_in_names():
        declared = [operator for operator in built_in() if operator.name == name]
        overloads = ", ".join(f"`{schema_of(f).name}`" for operator in declared for f in operator.functions)
        rows.append((f"`{name}`", declared[0].problem.__name__, overloads, "<br>".join(forms[name])))
    return "\n" + "".join(f"| {' | '.join(row)} |\n" for row in rows) + "\n"


def test_the_table_is_current():
    assert TABLE.search(PAGE.read_text())[0] == table(), "run `python tests/test_operator_table.py`"


def test_every_operator_and_its_in_place_form_has_a_direct_call():
    names = {schema_of(f).name.partition(".")[0] for operator in built_in() for f in operator.functions}
    assert {name for name in names if not name.startswith("_")} <= set(gems.ops.__all__)


def test_the_guide_quotes_a_whole_definition():
    flip = next(each for each in built_in() if each.name == "flip")
    quoted = "\n\n".join(map(inspect.getsource, (flip.draw, flip.lower)))
    assert quoted in PAGE.with_name("add-an-operator.md").read_text()


if __name__ == "__main__":
    PAGE.write_text(TABLE.sub(lambda old: table(), PAGE.read_text()))
