"""Part of the conformance kit, on every profile. `gems check --backend ascend --simulate` runs all of it."""

import functools

from gems_core.conformance import FORMULA_FAMILIES, conformance_test

own_kernels = functools.partial(
    conformance_test,
    "ascend",
    simulate=True,
    kernels=("ascend.", "portable.count", "portable.compaction"),
    may_decline=["*the chip has no torch.float64*"],
)

CASES = ("*/case/*", "*/far/*", "*/bounds/*")
# Each formula once, and the loops in every layout.
LOOPS = ["*/dtype/float32", "*/dtype/int32", "*/layout/*", "*/shape/*", "*/case/*", "*/far/*", "*/bounds/*"]

test_cases_on_a2 = own_kernels(profile="a2", only=CASES)
test_cases_on_a3 = own_kernels(profile="a3", only=CASES, sample=2)
test_cases_on_950 = own_kernels(profile="950", only=CASES)

test_random_calls_on_a2 = own_kernels(profile="a2", fuzz=36, seed=2)
test_random_calls_on_a3 = own_kernels(profile="a3", fuzz=18, seed=3)
test_random_calls_on_950 = own_kernels(profile="950", fuzz=36, seed=950)

LACKING = [
    "*the * has no torch.float64*",
    "the chip has no exact remainder of floats",
    "the compiler cannot reduce a product of integers",
    "the compiler's high product is signed*",
]
formulas = functools.partial(own_kernels, ops=FORMULA_FAMILIES, may_decline=LACKING)

test_formulas_on_a2 = formulas(profile="a2", only=LOOPS)
test_formulas_on_950 = formulas(profile="950", only=LOOPS[:2], sample=1)
