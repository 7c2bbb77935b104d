"""The portable kernels take the conformance kit, and its scatters again on chips with fewer atomics."""

from gems_core.conformance import FORMULA_FAMILIES, conformance_test
from gems_core.plugin.operators import FAMILIES

SCATTERS = ["index_reduce", "index_add", "scatter", "scatter_reduce"]
REDUCTIONS = ["*/case/*", "*/dtype/*", "*/far/*", "*/deterministic/*", "*/contention/float32-*"]
LOOPS = ["*/case/*", "*/far/*", "*/bounds/*", "*/layout/*", "*/shape/*", "*/dtype/int32", "*/dtype/float32"]

test_every_check = conformance_test("interpreter", kernels="portable.")
test_random_calls = conformance_test("interpreter", fuzz=360, seed=1, kernels="portable.")
test_a_sample = conformance_test(
    "interpreter", ops=[f for f in FAMILIES if f != "indexing"], sample=2, kernels="portable."
)
test_loops = conformance_test("interpreter", ops=FORMULA_FAMILIES, only=LOOPS, kernels="portable.")
test_compare_and_swap = conformance_test(
    "interpreter", profile="cas-only", ops=SCATTERS, only=REDUCTIONS, quick=True, kernels="portable."
)
test_without_atomics = conformance_test(
    "interpreter", profile="no-atomics", ops=SCATTERS, only=REDUCTIONS, quick=True, kernels="portable."
)
