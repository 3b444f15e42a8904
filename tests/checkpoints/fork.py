"""A fork written as people write theirs, with every option and every bias that can be folded.

It shares no code with the reference, and reads a whole sequence at once, with no memory.
"""

import torch
from torch import nn
from torch.nn import functional as F

WIDTH, HEADS, INNER, LAYERS, VOCAB = 16, 2, 24, 2, 50

BODY_MAP = {
    "query": "blocks.*.q",
    "key": "blocks.*.k",
    "value": "blocks.*.v",
    "position": "blocks.*.pos",
    "output": "blocks.*.out",
    "u": "blocks.*.bias_u",
    "v": "blocks.*.bias_v",
    "attention_norm": "blocks.*.ln1",
    "expand": "blocks.*.mlp.0",
    "contract": "blocks.*.mlp.2",
    "feed_forward_norm": "blocks.*.ln2",
    "final_norm": "ln_f",
    "sinusoids": "interleaved",
    "settings": {"pre_norm": True, "mem_len": 32},
}
LANGUAGE_MAP = BODY_MAP | {"embedding": "tok", "head": "lm_head"}
AGENT_MAP = BODY_MAP | {
    "attention_gate": "blocks.*.gate1",
    "feed_forward_gate": "blocks.*.gate2",
    "bg": "opening",
    "inputs": ["encoder.0", "tanh", "encoder.2"],
    "outputs": [
        "trunk",
        "relu",
        {"logits": ["pi.0", "tanh", "pi.2"], "value": ["vf.0", "tanh", "vf.2"]},
    ],
}


def mlp(inputs, inner, outputs, activation):
    return nn.Sequential(nn.Linear(inputs, inner), activation, nn.Linear(inner, outputs))


class Gru(nn.Module):
    def __init__(self):
        super().__init__()
        for name in ("Wr", "Wz", "Wg", "Ur", "Uz", "Ug"):
            self.add_module(name, nn.Linear(WIDTH, WIDTH, bias=name != "Wz"))
        self.opening = nn.Parameter(torch.empty(WIDTH))

    def forward(self, x, y):
        r = torch.sigmoid(self.Wr(y) + self.Ur(x))
        z = torch.sigmoid(self.Wz(y) + self.Uz(x) - self.opening)
        return (1 - z) * x + z * torch.tanh(self.Wg(y) + self.Ug(r * x))


class Block(nn.Module):
    def __init__(self, gated):
        super().__init__()
        self.q, self.k, self.v, self.pos, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(5))
        self.bias_u, self.bias_v = (
            nn.Parameter(torch.empty(1, HEADS, WIDTH // HEADS)) for _ in "uv"
        )
        self.ln1, self.ln2 = nn.LayerNorm(WIDTH, 1e-2), nn.LayerNorm(WIDTH, 1e-2)
        self.mlp = mlp(WIDTH, INNER, WIDTH, nn.GELU())
        self.gate1, self.gate2 = (Gru(), Gru()) if gated else (torch.add, torch.add)

    def forward(self, x):
        distance = torch.arange(x.shape[1])[:, None] - torch.arange(x.shape[1])
        angles = distance[..., None] / 10000 ** (torch.arange(0, WIDTH, 2) / WIDTH)
        r = self.pos(torch.stack([angles.sin(), angles.cos()], -1).flatten(2))
        q, k, v = (linear(self.ln1(x)) for linear in (self.q, self.k, self.v))
        q, k, v, r = (t.unflatten(-1, (HEADS, -1)) for t in (q, k, v, r))
        scores = torch.einsum("bihd,bjhd->bhij", q + self.bias_u, k)
        scores = scores + torch.einsum("bihd,ijhd->bhij", q + self.bias_v, r)
        weights = (scores / q.shape[-1] ** 0.5).masked_fill(distance < 0, -torch.inf).softmax(-1)
        x = self.gate1(x, self.out(torch.einsum("bhij,bjhd->bihd", weights, v).flatten(2)))
        return self.gate2(x, self.mlp(self.ln2(x)))


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.tok, self.lm_head = nn.Embedding(VOCAB, WIDTH), nn.Linear(WIDTH, VOCAB, bias=False)
        self.blocks = nn.Sequential(*(Block(gated=False) for _ in range(LAYERS)))
        self.ln_f = nn.LayerNorm(WIDTH, 1e-2)

    def forward(self, ids):
        return F.log_softmax(self.lm_head(self.ln_f(self.blocks(self.tok(ids) * WIDTH**0.5))), -1)


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = mlp(5, 12, WIDTH, nn.Tanh())
        self.blocks = nn.Sequential(*(Block(gated=True) for _ in range(LAYERS)))
        self.ln_f, self.trunk = nn.LayerNorm(WIDTH, 1e-2), nn.Linear(WIDTH, 10)
        self.pi, self.vf = mlp(10, 7, 3, nn.Tanh()), mlp(10, 6, 1, nn.Tanh())

    def forward(self, observations):
        x = self.trunk(self.ln_f(self.blocks(self.encoder(observations)))).relu()
        return torch.cat([self.pi(x), self.vf(x)], -1)


def randomised(module):
    generator = torch.Generator().manual_seed(0)
    for parameter in module.requires_grad_(False).parameters():
        parameter.normal_(std=0.4, generator=generator)
    return module
