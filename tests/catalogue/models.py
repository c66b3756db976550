"""Small models, their data and their losses. The data comes from the check's own seed."""

import torch
import torch.nn.functional as F
from torch import nn

WORDS = 48


def vectors(step, rank):
    return torch.randn(8, 16)


def tokens(step, rank):
    return torch.randint(WORDS, (4, 16))


def padded_tokens(step, rank):
    """Later ranks, and later rows, have fewer tokens that count."""
    ids = tokens(step, rank)
    lengths = 16 - 3 * rank - 2 * torch.arange(4)
    return ids, ids.roll(-1, 1).masked_fill(torch.arange(16) >= lengths[:, None], -100)


def images(step, rank):
    return torch.randn(4, 3, 12, 12), torch.randint(5, (4,))


def squared(model, x):
    return model(x).float().square().mean()


def next_token(model, ids):
    return F.cross_entropy(model(ids).flatten(0, 1).float(), ids.roll(-1, 1).flatten())


def labelled_tokens(model, batch, reduction="mean"):
    return F.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten(), reduction=reduction)


def classify(model, batch):
    return F.cross_entropy(model(batch[0]).float(), batch[1])


def under_autocast(loss_fn, dtype):
    def cast(model, batch):
        with torch.autocast(next(model.parameters()).device.type, dtype):
            return loss_fn(model, batch)

    return cast


def mlp(hidden=32, activation=nn.GELU, bias=True):
    return nn.Sequential(nn.Linear(16, hidden, bias), activation(), nn.Linear(hidden, 16, bias))


def normed_mlp():
    return nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.Dropout(0.3), nn.Linear(32, 4))


def conv_net(norm=nn.Identity):
    return nn.Sequential(
        *(nn.Conv2d(3, 8, 3, padding=1), norm(8), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        nn.Linear(16 * 9, 5),
    )


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(WORDS, 16)
        self.lstm = nn.LSTM(16, 24, batch_first=True)
        self.head = nn.Linear(24, WORDS)

    def forward(self, ids):
        return self.head(self.lstm(self.embed(ids))[0])


class Attention(nn.Module):
    """The gradient of `key.bias` is zero in theory, and so pure noise in practice."""

    def __init__(self, width):
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))

    def forward(self, x):
        heads = [
            layer(x).unflatten(-1, (-1, 8)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        ]
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, width, activation=F.gelu):
        super().__init__()
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.activation = activation

    def forward(self, x):
        return self.down(self.activation(self.up(x)))


class Experts(nn.Module):
    """Top-2 routing over four experts."""

    def __init__(self, width, activation=F.gelu):
        super().__init__()
        self.router = nn.Linear(width, 4, bias=False)
        self.experts = nn.ModuleList(FeedForward(width, activation) for _ in range(4))

    def forward(self, x):
        scores, chosen = self.router(x).softmax(-1).topk(2)
        gates = scores.new_zeros(*x.shape[:-1], 4).scatter(-1, chosen, scores)
        return sum(gates[..., [i]] * expert(x) for i, expert in enumerate(self.experts))


class Layer(nn.Module):
    def __init__(self, width, feed_forward, dropout):
        super().__init__()
        self.before_attention, self.attention = nn.LayerNorm(width), Attention(width)
        self.before_feed, self.feed = nn.LayerNorm(width), feed_forward
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        x = x + self.dropout(self.attention(self.before_attention(x)))
        return x + self.feed(self.before_feed(x))


class Transformer(nn.Module):
    def __init__(
        self, width=32, depth=2, activation=F.gelu, feed=FeedForward, tied=False, dropout=0
    ):
        super().__init__()
        self.embed = nn.Embedding(WORDS, width)
        self.layers = nn.ModuleList(
            Layer(width, feed(width, activation), dropout) for _ in range(depth)
        )
        self.head = nn.Linear(width, WORDS, bias=False)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, ids):
        x = self.embed(ids)
        for layer in self.layers:
            x = layer(x)
        return self.head(x).clone()  # FSDP2 warns of an output that is a view


class Centred(nn.Module):
    """Subtracts a running mean, so its buffer acts on its output."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(16, 16)
        self.register_buffer("mean", torch.zeros(16))
        self.register_buffer("gain", torch.linspace(1, 2, 16), persistent=False)

    def forward(self, x):
        centred = (x - self.mean) * self.gain
        self.mean.lerp_(x.detach().mean(0), 0.5)
        return self.linear(centred)


class Branches(nn.Module):
    """Has a parameter that is never used."""

    def __init__(self):
        super().__init__()
        self.used, self.spare = nn.Linear(16, 8), nn.Linear(16, 8)

    def forward(self, x):
        return self.used(x)


def frozen(model, name):
    model.get_submodule(name).requires_grad_(False)
    return model
