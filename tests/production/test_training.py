"""The usual ways to train give stock's results with every operator on. Run as a script, this is one rank."""

import contextlib
import copy
import os
import socket
import subprocess
import sys
from functools import partial

import pytest
import torch
from torch import distributed, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import gems_core as gems
from gems_core.planning.recording import Log, listening

on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])

VOCABULARY, WIDTH = 11, 8
IN_EVERY_STEP = {"embedding", "native_layer_norm", "gelu_backward", "nll_loss_backward", "mm"}


class Model(nn.Module):
    def __init__(self, device, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(VOCABULARY, WIDTH)
        self.block = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Dropout(dropout)
        )
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.to(device)

    def forward(self, tokens, run=lambda block, x: block(x)):
        x = self.table(tokens)
        return functional.cross_entropy(self.head(x + run(self.block, x)), tokens.roll(1))


def batch(device, number=0):
    return torch.tensor([(3 * i * i + number) % VOCABULARY for i in range(6)], device=device)


def gradients(model):
    return {name: weight.grad for name, weight in model.named_parameters()}


def every_operator(device):
    return gems.use("cuda" if device == "cuda" else "interpreter", routing="always")


def served(log):
    return {call.op for call in log.calls if call.outcome == "served"}


def assert_trains_as_stock(train, model, device, also_served=(), tolerance=1e-5):
    expected = train(copy.deepcopy(model))
    with every_operator(device):
        with gems.record() as log:
            runs = [train(copy.deepcopy(model))]
        if device == "cuda":  # Only calls that nobody records take the gate.
            runs += [train(copy.deepcopy(model)) for _ in range(2)]
    torch.testing.assert_close(runs, [expected] * len(runs), rtol=tolerance, atol=tolerance)
    assert not {*IN_EVERY_STEP, *also_served} - served(log)
    return runs[0]


@on_each_device
def test_checkpointing_gives_stocks_gradients(device):
    def train(model):
        model(batch(device), partial(checkpoint, use_reentrant=False)).backward()
        return gradients(model)

    assert_trains_as_stock(train, Model(device), device)


@on_each_device
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_draws_the_same_dropout_mask_again(device, use_reentrant):
    x = torch.ones(64, device=device, requires_grad=True)
    with every_operator(device), gems.record() as log:
        y = checkpoint(functional.dropout, x, use_reentrant=use_reentrant)
        y.backward(torch.ones_like(y))
    assert torch.equal(x.grad, y) and set(y.tolist()) == {0, 2}
    # Stock keeps the draw where a kernel's numbers would be others.
    assert ("native_dropout" if device == "cuda" else "mul") in served(log)


@on_each_device
def test_a_gradient_scaler_skips_the_step_that_overflows_and_takes_the_next(device):
    def train(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=1, foreach=True)
        scaler, scales = torch.amp.GradScaler(device, init_scale=2.0**24, backoff_factor=2.0**-14), []
        for number in range(2):
            optimizer.zero_grad()
            with torch.autocast(device, torch.float16):
                loss = model(batch(device, number))
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        return scales, model.state_dict()

    model = Model(device)
    scales, weights = assert_trains_as_stock(train, model, device, {"_to_copy", "_foreach_add"}, 5e-3)
    assert scales == [2**10] * 2 and not torch.allclose(weights["head.weight"], model.head.weight, atol=0.02)


@on_each_device
def test_lora_trains_its_adapters_alone_and_merges_them(device):
    peft = pytest.importorskip("peft")

    def train(model):
        model(batch(device)).backward()
        torch.optim.SGD(model.parameters(), lr=1).step()
        return gradients(model), model.merge_and_unload().state_dict()

    config = peft.LoraConfig(r=2, target_modules=["block.1"], init_lora_weights=False)
    found, _ = assert_trains_as_stock(train, peft.get_peft_model(Model(device), config), device)
    assert [("lora" in name) for name, gradient in found.items() if gradient is not None] == [True] * 2


@pytest.mark.gpu
def test_a_whole_step_is_captured_in_a_cuda_graph_and_replayed_on_new_batches():
    def train(model, while_capturing=contextlib.nullcontext):
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3, capturable=True)
        tokens, graph, stream, losses = batch("cuda"), torch.cuda.CUDAGraph(), torch.cuda.Stream(), []

        def step():
            optimizer.zero_grad()
            loss = model(tokens)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            return loss.detach()

        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(3):
                step()
        torch.cuda.current_stream().wait_stream(stream)
        with torch.cuda.graph(graph, stream=stream), while_capturing():
            loss = step()
        for number in range(1, 4):
            tokens.copy_(batch("cuda", number))
            graph.replay()
            losses.append(loss.item())
        return losses, model.state_dict()

    losses, _ = assert_trains_as_stock(train, Model("cuda"), "cuda", tolerance=1e-4)
    captured = Log()
    with every_operator("cuda"):
        train(Model("cuda"), partial(listening, captured.calls.append))
    assert len(set(losses)) == 3 and served(captured) >= IN_EVERY_STEP


@on_each_device
def test_ddp_and_fsdp2_give_stocks_gradients_and_weights_on_every_rank(device, tmp_path):
    count = 2 if device == "cpu" else min(torch.cuda.device_count(), 2)
    environment = os.environ | {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank in range(count):
            command = [sys.executable, __file__, device, (tmp_path / "store").as_uri(), str(rank), str(count)]
            ranks.append(stack.enter_context(subprocess.Popen(command, env=environment)))
            stack.callback(ranks[-1].kill)
        assert [rank.wait(timeout=300) for rank in ranks] == [0] * count


def run_rank(device, store, rank, count):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    def replicated(model):
        wrapped = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
        wrapped(batch(device, rank)).backward()
        return gradients(model)

    def sharded(model):
        fully_shard(model.block, mesh=mesh)
        fully_shard(model, mesh=mesh)
        model(batch(device, rank)).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5, foreach=True)
        torch.optim.SGD(model.parameters(), lr=1, foreach=True).step()
        return [x.full_tensor() for x in (norm, *model.parameters())]

    if device == "cuda":
        torch.cuda.set_device(rank)
    distributed.init_process_group("nccl" if device == "cuda" else "gloo", store, rank=rank, world_size=count)
    mesh = init_device_mesh(device, (count,))
    assert_trains_as_stock(replicated, Model(device), device)
    assert_trains_as_stock(sharded, Model(device), device, {"_foreach_add"})
    distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    run_rank(*sys.argv[1:3], *map(int, sys.argv[3:]))
