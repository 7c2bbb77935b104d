"""Numbers that record what is done with them, so that one run of a planner stands for many.

Code runs once on `Traced` numbers. A `Tape` notes their arithmetic, and each branch as a guard. The
`Template` of its result then gives the result for any other inputs that pass the guards.
"""

from gems_core.symbolic.tape import Tape, Traced, gcd, specialize
from gems_core.symbolic.template import Template
from gems_core.symbolic.trees import map_traced

__all__ = ["Tape", "Template", "Traced", "gcd", "map_traced", "specialize"]
