"""An unmodified Llama from transformers, fused."""

import pytest
import torch

import gems_core as gems
from gems_core._compat.triton_compile import compile_offline
from gems_core.conformance.models.fused_calls import fused_llama_calls
from gems_core.conformance.models.runner import check_step
from gems_core.conformance.subject import Subject
from gems_core.direct.explain import chosen_plans
from gems_core.runtime.offline import variants

from .tiny import traced_graphs

transformers = pytest.importorskip("transformers")


def test_it_passes_the_check_of_models_on_every_simulated_vendor(monkeypatch):
    """The products and the optimiser are slow to simulate, and have checks of their own."""
    monkeypatch.setenv("GEMS_OPS", "fused,pointwise,layout,reduction,normalization")
    monkeypatch.setenv("GEMS_EXCLUDE", "add,mul,div,lerp,addcmul,addcdiv,sqrt,linalg_vector_norm")
    for backend in ("cuda", "ascend", "kunlunxin", "rocm"):
        entry = check_step(Subject.find(backend, True, None), "fused/llama_train")
        assert not entry["faults"], backend
        assert "fused" not in {each["overload"].rpartition(":")[2] for each in entry["left"]}, backend


def test_a_fused_pass_in_which_nothing_is_fused_fails(monkeypatch):
    monkeypatch.setenv("GEMS_OPS", "roll")
    (fault,) = check_step(Subject.find("interpreter", None, None), "fused/llama_train")["faults"]
    assert fault.startswith("no fused call ran") and "leave the operator fused out" in fault


def test_generation_gives_the_same_tokens_with_one_trace_for_all_layers():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "vocab_size": 23}
    config = transformers.LlamaConfig(num_hidden_layers=3, initializer_range=0.3, **sizes)
    model, prompt = transformers.LlamaForCausalLM(config).eval(), torch.arange(3, 11).view(2, 4)

    def generated(length):
        return model.generate(prompt, min_new_tokens=length, max_new_tokens=length, pad_token_id=0)

    expected, before = generated(4), traced_graphs()
    gems.fuse(model)
    with gems.use("interpreter", exclude="matmul attention order indexing"), gems.record() as log:
        generated(2)
        traced = traced_graphs()
        assert torch.equal(generated(4), expected)
    # The rotary table, the last norm and a layer's four stretches, for the prompt and for one token.
    assert traced_graphs() == traced <= before + 2 * 6
    assert {call.outcome for call in log.calls if call.op.startswith("fuse")} == {"served"}


def test_its_full_size_calls_are_served_by_default_and_compile_for_an_h200():
    with gems.use("cuda", simulate=True, routing="fastest"):
        explanations = [gems.explain(call.function, *call.args) for call in fused_llama_calls()]
    assert len(explanations) > 10
    assert {(each.reason, each.pins) for each in explanations} == {(None, ())}
    for kernel, args, launch in variants(plan for each in explanations for plan in chosen_plans(each)):
        assert compile_offline(kernel, args, launch.options, ("cuda", 90, 32)).asm["cubin"]
