"""The conformance kit on gems-cuda's own kernels: simulated, and in full on a GPU."""

import pytest

from gems_core.conformance import FORMULA_FAMILIES, conformance_test
from gems_core.operators.registry import built_in

SIMULATED = {"simulate": True, "quick": True, "kernels": "cuda."}
ELEMENTWISE = ["scatter", "scatter_reduce"]
# The simulator sorts and reduces single elements one at a time, so their long checks are left to the GPU.
SHORT = ["*/dtype/*", "*/layout/*", "*/far/*", "*/bounds/*", "*/gradient/*"]
# Each formula once, and the loops in every layout.
LOOPS = ["*/dtype/float32", "*/dtype/int32", "*/layout/*", "*/shape/*", "*/case/*", "*/far/*", "*/bounds/*"]
INDEXING = {operator.name for operator in built_in() if operator.family == "indexing"}

test_simulated = conformance_test("cuda", ops=sorted(INDEXING - set(ELEMENTWISE)), **SIMULATED)
test_simulated_elementwise = conformance_test("cuda", ops=ELEMENTWISE, only=SHORT, **SIMULATED)
test_simulated_formulas = conformance_test(
    "cuda", simulate=True, ops=FORMULA_FAMILIES, only=LOOPS, kernels="cuda."
)


def on_gpu(**selection):
    # A worker process, since the checks of bad indices end in a device-side assert.
    return pytest.mark.gpu(conformance_test("cuda", jobs=1, kernels="cuda.", **selection))


test_on_the_gpu = on_gpu(large=True)
test_random_calls_on_the_gpu = on_gpu(fuzz=1800, seed=3)
test_formulas_on_the_gpu = on_gpu(ops=FORMULA_FAMILIES, large=True)
