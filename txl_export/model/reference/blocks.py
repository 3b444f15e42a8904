"""What descendants of Transformer-XL add to it: activations, gates and dense ends."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from txl_export.model import Dense

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "relu": torch.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "tanh": torch.tanh,
}


class Sum(nn.Module):
    """The residual connection."""

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y


class Gate(nn.Module):
    """A GRU that joins the stream x and a branch y (Parisotto et al., 2020, section 3.2)."""

    def __init__(self, d_model: int) -> None:
        super().__init__()
        self.branch = nn.Linear(d_model, 3 * d_model)  # W_r, W_z, W_g; z's bias is minus b_g
        self.stream = nn.Linear(d_model, 2 * d_model, bias=False)  # U_r, U_z
        self.reset = nn.Linear(d_model, d_model, bias=False)  # U_g

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        wr_y, wz_y, wg_y = self.branch(y).chunk(3, dim=-1)
        ur_x, uz_x = self.stream(x).chunk(2, dim=-1)
        r, z = (wr_y + ur_x).sigmoid(), (wz_y + uz_x).sigmoid()
        h = (wg_y + self.reset(r * x)).tanh()
        return (1 - z) * x + z * h


class Chain(nn.ModuleList):
    """Dense layers. The input's last `side` columns skip all but the last of them."""

    def __init__(self, layers: list[Dense]) -> None:
        super().__init__(nn.Linear(dense.inputs, dense.outputs) for dense in layers)
        self.layers = layers

    def forward(self, x: Tensor) -> Tensor:
        side = sum(dense.side for dense in self.layers)
        x, skipping = x.split([x.shape[-1] - side, side], dim=-1)
        for linear, dense in zip(self, self.layers, strict=True):
            x = linear(torch.cat([x, skipping], dim=-1) if dense.side else x)
            x = ACTIVATIONS[dense.activation](x)
        return x
