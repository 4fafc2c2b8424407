"""The `"ferrule"` back end of `torch.distributed`, for CPU tensors. Importing this adds it.

import ferrule.torch
import torch.distributed as dist

dist.init_process_group("ferrule")
"""

import torch.distributed as dist

from ferrule.torch._group import ProcessGroupFerrule

__all__ = ["ProcessGroupFerrule", "register"]


def register() -> None:
    """Adds the back end. Newer versions of torch call this themselves, through an entry point."""
    dist.Backend.register_backend("ferrule", ProcessGroupFerrule, devices=["cpu"])


register()
