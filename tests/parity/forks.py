"""A fork of the authors' PyTorch model as a user would have it: time first, with its own forward."""

import torch
from torch import nn
from torch.nn import functional as F

WIDTH, HEADS, VOCAB = 16, 2, 30


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv_net = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.r_net = nn.Linear(WIDTH, WIDTH, bias=False)
        self.o_net = nn.Linear(WIDTH, WIDTH, bias=False)
        self.layer_norm = nn.LayerNorm(WIDTH)

    def forward(self, x, memory, u, v):
        both = torch.cat([memory, x])
        q, k, values = (t.unflatten(-1, (HEADS, -1)) for t in self.qkv_net(both).chunk(3, -1))
        distance = torch.arange(len(memory), len(both))[:, None] - torch.arange(len(both))
        angles = distance[..., None] / 10000 ** (torch.arange(0, WIDTH, 2) / WIDTH)
        r = self.r_net(torch.cat([angles.sin(), angles.cos()], -1)).unflatten(-1, (HEADS, -1))
        q = q[len(memory) :]
        scores = torch.einsum("ibhd,jbhd->bhij", q + u, k) + torch.einsum(
            "ibhd,ijhd->bhij", q + v, r
        )
        weights = (scores / q.shape[-1] ** 0.5).masked_fill(distance < 0, -torch.inf).softmax(-1)
        attended = torch.einsum("bhij,jbhd->ibhd", weights, values).flatten(2)
        return self.layer_norm(x + self.o_net(attended))


class FeedForward(nn.Module):
    """Its activation is a line of code, which nothing but a call can see."""

    def __init__(self, gelu):
        super().__init__()
        self.CoreNet = nn.ModuleDict({"0": nn.Linear(WIDTH, 24), "3": nn.Linear(24, WIDTH)})
        self.layer_norm, self.drop = nn.LayerNorm(WIDTH), nn.Dropout(0.5)
        self.between = (lambda x: F.gelu(x)) if gelu else (lambda x: x.clamp(min=0))

    def forward(self, x):
        return self.layer_norm(x + self.drop(self.CoreNet["3"](self.between(self.CoreNet["0"](x)))))


class Body(nn.Module):
    def __init__(self, gelu=False):
        super().__init__()
        self.tgt_len, self.mem_len, self.clamp_len, self.same_length = 4, 6, -1, False
        self.r_w_bias, self.r_r_bias = (nn.Parameter(torch.empty(HEADS, 8)) for _ in range(2))
        self.layers = nn.ModuleList(
            nn.ModuleDict({"dec_attn": Attention(), "pos_ff": FeedForward(gelu)}) for _ in range(2)
        )

    def read(self, x, mems):
        kept = []
        for layer, memory in zip(self.layers, mems or [x[:0]] * 2, strict=True):
            kept.append(torch.cat([memory, x])[-self.mem_len :])
            x = layer["pos_ff"](layer["dec_attn"](x, memory, self.r_w_bias, self.r_r_bias))
        return x, kept

    def randomised(self):
        generator = torch.Generator().manual_seed(0)
        for name, parameter in self.named_parameters():
            noise = 0.3 * torch.randn(parameter.shape, generator=generator)
            parameter.data = noise + name.endswith("norm.weight")
        return self


class LanguageModel(Body):
    def __init__(self, gelu=False, final_norm=False):
        super().__init__(gelu)
        self.word_emb = nn.ModuleDict({"emb_layers": nn.ModuleList([nn.Embedding(VOCAB, WIDTH)])})
        self.crit = nn.ModuleDict({"out_layers": nn.ModuleList([nn.Linear(WIDTH, VOCAB)])})
        self.last_norm = nn.LayerNorm(WIDTH) if final_norm else nn.Identity()

    def forward(self, data, target, *mems):
        hidden, mems = self.read(self.word_emb["emb_layers"][0](data) * WIDTH**0.5, mems)
        logits = self.crit["out_layers"][0](self.last_norm(hidden))
        return [F.cross_entropy(logits.transpose(1, 2), target, reduction="none"), *mems]


class Critic(Body):
    MAP = (("inputs", ["encoder"]), ("outputs", {"logits": "policy", "value": "value_head"}))

    def __init__(self, gelu=False, batch_first=False):
        super().__init__(gelu)
        self.encoder, self.policy = nn.Linear(5, WIDTH), nn.Linear(WIDTH, 3)
        self.value_head, self.time_axis = nn.Linear(WIDTH, 1), int(batch_first)

    def forward(self, observations, mems=None):
        hidden, mems = self.read(self.encoder(observations.transpose(0, self.time_axis)), mems)
        hidden = hidden.transpose(0, self.time_axis)
        return self.policy(hidden), self.value_head(hidden)[..., 0], mems
