"""Trains a small classifier on CPUs with DistributedDataParallel.

torchrun --standalone --nproc-per-node 2 train_ddp.py
"""

import argparse

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import ferrule.torch  # noqa: F401  (adds the back end)


def spirals(count: int, generator: torch.Generator) -> tuple[torch.Tensor, torch.Tensor]:
    """Points on three spiral arms, and the arm that each is on."""
    arm = torch.randint(3, (count,), generator=generator)
    radius = torch.rand(count, generator=generator)
    angle = 2 * torch.pi * arm / 3 + 4 * radius + 0.2 * torch.randn(count, generator=generator)
    return torch.stack([radius * angle.cos(), radius * angle.sin()], dim=1), arm


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="ferrule")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--save", metavar="FILE", help="where to write the weights")
    args = parser.parse_args()

    dist.init_process_group(args.backend)
    torch.manual_seed(0)
    layers = nn.Linear(2, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 3)
    model = DistributedDataParallel(nn.Sequential(*layers))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)
    own_data = torch.Generator().manual_seed(dist.get_rank())

    for step in range(1, args.steps + 1):
        points, arms = spirals(128, own_data)
        loss = nn.functional.cross_entropy(model(points), arms)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step == 1 or step % 50 == 0:
            total = loss.detach()
            dist.all_reduce(total)
            if dist.get_rank() == 0:
                print(f"step {step:3}  loss {total / dist.get_world_size():.4f}")

    if args.save and dist.get_rank() == 0:
        torch.save(model.module.state_dict(), args.save)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
