"""Trains a small model compiled and eagerly under each parallel scheme. Run it with torchrun."""

import copy
import os
import sys
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import ferrite

WIDTH = 384  # so that each block fills a bucket of DDP, at which Dynamo cuts the graph
STEPS = 6


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 2 * WIDTH)
        self.down = nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


def data_parallel(model, mesh, prepare):
    return prepare(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1))


def fully_sharded(model, mesh, prepare):
    for position, block in enumerate(model):
        model[position] = fully_shard(prepare(block), mesh=mesh)
    return fully_shard(model, mesh=mesh)


def tensor_parallel(model, mesh, prepare):
    for block in model:
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return prepare(model)


def losses(model, seed, device):
    optimiser = torch.optim.SGD(model.parameters(), 0.1, foreach=False)
    x = torch.randn(16, WIDTH, generator=torch.Generator().manual_seed(seed)).to(device)
    history = []
    for _ in range(STEPS):
        optimiser.zero_grad()
        loss = F.mse_loss(model(x), x.flip(-1))
        loss.backward()
        optimiser.step()
        history.append(loss.item())
    return torch.tensor(history)


def main(device):
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    for scheme in (data_parallel, fully_sharded, tensor_parallel):
        torch.manual_seed(0)
        torch.compiler.reset()
        model = nn.Sequential(Block(), Block()).to(device)
        seed = 0 if scheme is tensor_parallel else dist.get_rank()
        want = losses(scheme(copy.deepcopy(model), mesh, lambda x: x), seed, device)
        with ferrite.explain() as report:
            ours = scheme(model, mesh, lambda x: torch.compile(x, backend="ferrite"))
            got = losses(ours, seed, device)
        torch.testing.assert_close(got, want, rtol=1e-5, atol=0)
        assert got[-1] < got[0]
        assert report.kernels
        if scheme is tensor_parallel and dist.get_world_size() > 1:
            assert report.rewrites["collective_overlap"]
        sys.stdout.write(f"{scheme.__name__} follows eager\n")
    dist.destroy_process_group()
    # A thread of gloo's frees the last collective's tensors, and aborts if Python is exiting.
    time.sleep(0.5)


if __name__ == "__main__":
    main(sys.argv[1])
