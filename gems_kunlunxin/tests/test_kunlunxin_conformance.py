"""The conformance kit on the simulated P800, which may decline only float64 and compaction by a mask."""

from gems_core.backends.discovery import plugins
from gems_core.conformance import FORMULA_FAMILIES, conformance_test

LACKING = ["*the hardware has no torch.float64*", "*the lanes that a mask selects*"]
OWN = {"simulate": True, "kernels": "kunlunxin.", "may_decline": LACKING}
# Each formula once, and the loops in every layout.
LOOPS = ["*/dtype/float32", "*/dtype/int32", "*/layout/*", "*/shape/*", "*/case/*", "*/far/*", "*/bounds/*"]

# Each of their many checks sorts its index. `make reports` runs them all.
SLOW = ["scatter", "scatter_reduce", "index_reduce"]
OTHERS = [op for op in plugins().families["indexing"] if op not in SLOW]

test_every_check = conformance_test("kunlunxin", ops=OTHERS, **OWN)
test_reducing_scatters = conformance_test("kunlunxin", ops=SLOW, sample=24, **OWN)
test_random_calls = conformance_test("kunlunxin", fuzz=72, seed=2, **OWN)
test_formulas = conformance_test("kunlunxin", ops=FORMULA_FAMILIES, only=LOOPS, **OWN)
