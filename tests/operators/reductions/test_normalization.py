"""Norms, softmax, losses and pooling through ``torch.nn.functional``, with either pass left to stock."""

import itertools
from functools import partial

import pytest
import torch
from torch.nn import functional

import gems_core as gems
from gems_core.dispatch import overrides
from gems_core.operators import batch_norm, layer_norm, softmax

aten = torch.ops.aten

HALVES = (torch.bfloat16, torch.float16)
FORMATS = (torch.contiguous_format, torch.channels_last)
PRECISIONS = [(torch.float32, False), (torch.bfloat16, False), (torch.bfloat16, True)]
MORE_ON_A_GPU = [(torch.float16, False), (torch.float16, True), (torch.float64, False)]


def precisions(tester):
    """Each dtype of the activations, and whether autocast is on, with parameters in float32."""
    return PRECISIONS + MORE_ON_A_GPU * (tester.device == "cuda")


def step(tester, function, inputs, autocast=None):
    """What `function` returns, and the gradients of its first result."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    with torch.autocast(tester.device, autocast, enabled=autocast is not None):
        results = function(*leaves)
    first = results[0] if isinstance(results, tuple) else results
    upstream = torch.empty_like(first).copy_(tester.noise(*first.shape, seed=9))
    return results, torch.autograd.grad(first, leaves, upstream)


def each_pairing(tester, name, function, inputs, passes, dtype, autocast=False):
    """Both `passes` served, and then each alone."""
    program = partial(step, tester, function, inputs, dtype if autocast else None)
    for label, ops in zip(("forward", "backward", "both"), (*passes, ",".join(passes)), strict=True):
        tester.agrees(f"{name} {dtype} autocast={autocast} {label}", program, ops, dtype)


def operands(tester, shape, width, dtype, autocast, memory_format=torch.contiguous_format):
    x = (tester.noise(*shape) * 2 + 1).to(dtype).contiguous(memory_format=memory_format)
    return [x, *(tester.noise(*width, dtype=torch.float32 if autocast else dtype, seed=n) for n in (1, 2))]


@pytest.mark.parametrize("norm", ["layer", "batch"])
def test_a_gradient_that_runs_along_another_axis_is_transposed_first(tester, norm):
    x, weight, upstream = tester.noise(16, 24), tester.noise(24), tester.noise(24, 16).t()
    function = {
        "layer": lambda x, w: functional.layer_norm(x, (24,), w),
        "batch": lambda x, w: torch.native_batch_norm(x, w, None, None, None, True, 0.1, 1e-5)[0],
    }[norm]

    def program():
        leaves = [each.detach().requires_grad_() for each in (x, weight)]
        return torch.autograd.grad(function(*leaves), leaves, upstream)

    expected = program()
    with tester.serving(f"native_{norm}_norm_backward") as log:
        tester.compare(program(), expected)
    (call,) = log.calls
    assert call.kernel.partition(".")[2].startswith(("copy", "transpose")) and call.kernel.endswith("reduce")


def test_a_narrow_rows_rstd_does_not_magnify_the_rounding_of_subnormal_gradients(tester):
    def gradient(x, grad):
        _, *saved = aten.native_layer_norm(x, [96], None, None, 1e-5)
        return aten.native_layer_norm_backward(grad, x, [96], *saved, None, None, [True, False, False])[0]

    x, grad = tester.noise(8, 96) * 1e-3, tester.noise(8, 96, seed=1) * 1e-41
    with tester.serving("native_layer_norm_backward") as log:
        found = gradient(x, grad)
    assert [call.outcome for call in log.calls] == ["served"]
    assert (found - gradient(x.double(), grad.double())).abs().max() < 8 * 2.0**-149


def test_layer_norm(tester):
    passes = "native_layer_norm", "native_layer_norm_backward"
    for precision in precisions(tester):
        inputs = operands(tester, (3, 5, 2, 24), (2, 24), *precision)
        for count in (3, 1):
            function = lambda x, *affine: functional.layer_norm(x, (2, 24), *affine)  # noqa: E731
            each_pairing(tester, f"{count} inputs", function, inputs[:count], passes, *precision)
    no_rows = operands(tester, (0, 2, 24), (2, 24), torch.float32, False)
    each_pairing(tester, "no rows", function, no_rows, passes, torch.float32)
    assert not tester.faults, "\n".join(tester.faults)


def test_group_norm(tester):
    passes = "native_group_norm", "native_group_norm_backward"
    for precision, memory_format in itertools.product(precisions(tester), FORMATS):
        inputs = operands(tester, (3, 6, 5, 4), (6,), *precision, memory_format)
        function = lambda x, *affine: functional.group_norm(x, 2, *affine)  # noqa: E731
        each_pairing(tester, memory_format, function, inputs, passes, *precision)
    assert not tester.faults, "\n".join(tester.faults)


def normalize_batch(tester, training, x, weight, bias):
    mean, variance = (tester.noise(len(weight), dtype=weight.dtype, seed=n).abs() + 0.5 for n in (3, 4))
    y = functional.batch_norm(x, mean, variance, weight, bias, training, momentum=0.25)
    return y, mean, variance, mean._version, variance._version


@pytest.mark.parametrize("training", [True, False], ids=["training", "evaluation"])
def test_batch_norm(tester, training):
    layouts = [*(((4, 8, 5, 3), each) for each in FORMATS), ((37, 8), torch.contiguous_format)]
    for precision, (shape, memory_format) in itertools.product(precisions(tester), layouts):
        inputs = operands(tester, shape, (8,), *precision, memory_format)
        forward, backward = (f"native_batch_norm{end},cudnn_batch_norm{end}" for end in ("", "_backward"))
        name, function = f"{shape} {memory_format}", partial(normalize_batch, tester, training)
        is_cudnns = tester.device == "cuda" and precision not in (*PRECISIONS[1:], (torch.float16, False))
        if training and is_cudnns and memory_format == torch.channels_last:
            program = partial(step, tester, function, inputs)
            tester.agrees(f"{name} {precision} backward", program, backward, precision[0])
        else:
            each_pairing(tester, name, function, inputs, (forward, backward), *precision)
    assert not tester.faults, "\n".join(tester.faults)


def test_saved_statistics_are_stocks(tester):
    for dtype, mixed in precisions(tester):
        x, weight, bias = operands(tester, (4, 8, 5, 3), (8,), dtype, mixed)
        calls = [
            (aten.native_batch_norm, x, weight, bias, None, None, True, 0.1, 1e-5),
            (aten.native_batch_norm, x, None, bias, bias, weight.abs(), False, 0.1, 1e-5),
            (aten.native_group_norm, x, None, None, 4, 8, 15, 2, 1e-5),
            (aten.native_layer_norm, x, [5, 3], None, None, 1e-5),
        ]
        if tester.device == "cuda":
            calls.append((aten._fused_rms_norm, x, [5, 3], None, None))
            if dtype != torch.bfloat16 and weight.dtype not in HALVES:
                calls.append((aten.cudnn_batch_norm, x, weight, bias, None, None, True, 0.1, 1e-5))
                calls.append((aten.cudnn_batch_norm, x, weight, bias, bias, weight.abs(), False, 0.1, 1e-5))
        for function, *args in calls:
            tester.agrees(f"{function} {dtype} {mixed}", partial(function, *args), function.__name__, dtype)
    assert not tester.faults, "\n".join(tester.faults)


@pytest.mark.parametrize("tester", ["cpu"], indirect=True)
def test_the_forms_that_only_a_gpu_has(tester, monkeypatch):
    for module in (batch_norm, layer_norm, softmax):
        monkeypatch.setattr(module, "call_device", lambda: torch.device("cuda"))
    x, variance = tester.noise(6, 20, dtype=torch.float16), tester.noise(20).abs()
    with tester.serving() as log:
        _, *saved = torch.native_layer_norm(x, [20], None, None, 1e-5)
        _, *running = torch.native_batch_norm(x, None, None, -variance, variance, False, 0.1, 0.5)
        y = aten._softmax(x, 1, True)
        gradient = aten._softmax_backward_data(x.float(), y, 1, torch.float16)
    assert [call.outcome for call in log.calls] == ["served"] * 4
    tester.compare(saved, torch.native_layer_norm(x.float(), [20], None, None, 1e-5)[1:])
    tester.compare(running, [-variance, (variance + 0.5).rsqrt()])
    tester.compare(y, x.float().softmax(1))
    tester.compare(gradient, aten._softmax_backward_data(x.float(), y, 1, torch.float32).half())


def rms_norm_by_parts(x, shape, weight, eps):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    eps = torch.finfo(wide.dtype).eps if eps is None else eps
    rstd = (wide.square().mean(tuple(range(-len(shape), 0)), keepdim=True) + eps).rsqrt()
    return (wide * rstd * (1 if weight is None else weight)).to(x.dtype), rstd


@pytest.fixture
def fused_rms_norm(tester, monkeypatch):
    """Gives the CPU a kernel of its own, as CUDA has. No override may outlive that."""
    monkeypatch.setattr(overrides, "_other_threads_busy", lambda: False)
    with torch.library._scoped_library("aten", "IMPL") as library:
        if tester.device == "cpu":
            library.impl("_fused_rms_norm", rms_norm_by_parts, "CPU")
        yield


def test_rms_norm(tester, request):
    forward, backward = "_fused_rms_norm", "_fused_rms_norm_backward"
    pairings = [f"{forward},{backward}", backward, *[forward] * (tester.device == "cuda")]
    cases = []
    for (dtype, autocast), (count, eps) in itertools.product(precisions(tester), [(2, 1e-3), (1, None)]):
        inputs = operands(tester, (3, 5, 40), (40,), dtype, False)[:count]
        function = lambda x, *weight, eps=eps: functional.rms_norm(x, (40,), *weight, eps=eps)  # noqa: E731
        program = partial(step, tester, function, inputs, dtype if autocast else None)
        cases.append((f"{dtype} autocast={autocast}", program, program(), dtype))
    request.getfixturevalue("fused_rms_norm")
    for (name, program, expected, dtype), ops in itertools.product(cases, pairings):
        tester.agrees(f"{name} {ops}", program, ops, dtype, expected)
    assert not tester.faults, "\n".join(tester.faults)


@pytest.mark.parametrize("tester", ["cpu"], indirect=True)
def test_rms_norm_keeps_its_gradients_where_pytorch_decomposes_it(tester):
    inputs = operands(tester, (5, 40), (40,), torch.float32, False)[:2]
    expected = step(tester, lambda x, w: aten._fused_rms_norm(x, [40], w, None), inputs)
    with tester.serving("_fused_rms_norm") as log:
        for function in (aten._fused_rms_norm, gems.ops._fused_rms_norm):
            tester.compare(step(tester, lambda x, w, f=function: f(x, [40], w, None), inputs), expected)
        with torch.inference_mode():
            explanation = gems.explain(aten._fused_rms_norm, inputs[0], [40], None, None)
    assert "_fused_rms_norm" not in [call.op for call in log.calls] and explanation.backend is None


def test_softmax(tester):
    passes = "_softmax,_safe_softmax", "_softmax_backward_data"
    for precision in precisions(tester):
        x = tester.noise(3, 37, 4, dtype=precision[0])
        each_pairing(tester, "softmax", partial(torch.softmax, dim=1), [x], passes, *precision)
        masked = x.index_fill(0, torch.tensor([1], device=x.device), -torch.inf)
        # Stock's own backward pass fails on this operator under autocast, which attention never leaves on.
        precision = (precision[0], False)
        each_pairing(tester, "safe", lambda x: aten._safe_softmax(x, 1), [masked], passes, *precision)
    assert not tester.faults, "\n".join(tester.faults)


@pytest.mark.parametrize("samples", [(9,), (2, 3, 4)], ids=["vectors", "images"])
def test_cross_entropy(tester, samples):
    forward = "_log_softmax,nll_loss_forward,nll_loss2d_forward"
    backward = "_log_softmax_backward_data,nll_loss_backward,nll_loss2d_backward"
    target = (tester.noise(*samples) * 3).long().clamp(-1, 10)
    for (dtype, autocast), reduction in zip(precisions(tester), itertools.cycle(("none", "sum", "mean"))):
        x, weight, _ = operands(tester, (samples[0], 11, *samples[1:]), (11,), dtype, autocast)
        for scale in (None, weight.abs()):
            options = {"target": target, "weight": scale, "ignore_index": -1, "reduction": reduction}
            function = partial(functional.cross_entropy, **options)
            each_pairing(tester, reduction, function, [x], (forward, backward), dtype, autocast)
    assert not tester.faults, "\n".join(tester.faults)


@pytest.mark.parametrize("bad", [5, -1, 2**32])
def test_a_bad_class_is_an_error_and_an_ignored_one_is_not(tester, bad):
    x, target = tester.noise(3, 5), torch.tensor([0, -100, bad], device=tester.device)
    with tester.serving(check_indices=True) as log:
        with pytest.raises(gems.IndexRangeError, match=f"index {bad} is out of bounds"):
            functional.nll_loss(x, target)
        with pytest.raises(gems.IndexRangeError, match=f"index {bad} is out of bounds"):
            aten.nll_loss_backward(x[0, 0], x, target, None, 1, -100, x[0, 1])
        assert functional.nll_loss(x[:2], target[:2]) == -x[0, 0]
    assert (log.calls[-1].op, log.calls[-1].outcome) == ("nll_loss_forward", "served")


def test_simulation_does_not_show_a_bad_index_to_a_kernel_of_stocks_that_trusts_it():
    x, index = torch.ones(3, 5), torch.tensor([0, 1, -(2**30)])
    with gems.use("interpreter"):
        with pytest.raises(gems.IndexRangeError):
            aten.nll_loss_backward(x[0, 0], x, index, None, 1, -100, x[0, 1])
        with pytest.raises(gems.IndexRangeError):
            aten.embedding_dense_backward(x, index, 4, -1, False)


def test_mse_loss(tester):
    for precision, reduction in zip(precisions(tester), itertools.cycle(("none", "sum", "mean"))):
        inputs = [tester.noise(7, 9, dtype=precision[0], seed=n).t() for n in (0, 1)]
        function = partial(functional.mse_loss, reduction=reduction)
        each_pairing(tester, reduction, function, inputs, ("mse_loss", "mse_loss_backward"), *precision)
    assert not tester.faults, "\n".join(tester.faults)


def test_max_pooling(tester):
    passes = "max_pool2d_with_indices", "max_pool2d_with_indices_backward"
    windows = [
        {"kernel_size": 3, "stride": 2, "padding": 1},
        {"kernel_size": 2, "ceil_mode": True},
        {"kernel_size": (3, 2), "stride": (1, 3), "padding": (1, 0), "dilation": (2, 1), "ceil_mode": True},
    ]
    for window, (memory_format, dtype) in itertools.product(
        windows, zip(FORMATS, (torch.float32, HALVES[0]), strict=True)
    ):
        x = tester.noise(2, 8, 7, 9, dtype=dtype).round().contiguous(memory_format=memory_format)
        x[0, 0, 2:4, 2] = torch.nan
        function = partial(functional.max_pool2d, **window, return_indices=True)
        each_pairing(tester, f"{window} {memory_format}", function, [x], passes, dtype)
    assert not tester.faults, "\n".join(tester.faults)


def test_a_bad_pooling_index_adds_to_nothing(tester):
    x = tester.noise(1, 2, 8)
    indices = torch.tensor([[[1, -5, 2**32 + 4, 10**6]]], device=tester.device)
    with tester.serving() as log:
        gradient = aten.max_pool2d_with_indices_backward(x.new_ones(1, 1, 4), x, 2, 2, 0, 1, False, indices)
    assert [call.outcome for call in log.calls] == ["served"]
    assert gradient.flatten().tolist() == [0, 1, *[0] * 14]
