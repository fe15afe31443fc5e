"""Random shapes of the kinds that users bring, at the sizes of public models. A seed always gives the same draw.

Tune on some seeds, and report one that has never been run.
"""

import itertools
import math
import random
from typing import NamedTuple


class Decoder(NamedTuple):
    hidden: int
    mlp: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int


class Encoder(NamedTuple):
    hidden: int
    mlp: int
    heads: int
    head_dim: int
    tokens: int


DECODERS = [
    Decoder(2048, 8192, 32, 8, 64, 128256),
    Decoder(3072, 8192, 24, 8, 128, 128256),
    Decoder(4096, 14336, 32, 8, 128, 128256),
    Decoder(8192, 28672, 64, 8, 128, 128256),
    Decoder(5120, 13824, 40, 40, 128, 32000),
    Decoder(3584, 18944, 28, 4, 128, 152064),
    Decoder(1536, 8960, 12, 2, 128, 151936),
    Decoder(896, 4864, 14, 2, 64, 151936),
    Decoder(2304, 9216, 8, 4, 256, 256000),
    Decoder(3584, 14336, 16, 8, 256, 256000),
    Decoder(3072, 8192, 32, 32, 96, 32064),
    Decoder(2560, 10240, 32, 32, 80, 51200),
    Decoder(2880, 2880, 64, 8, 64, 201088),
    Decoder(1600, 6400, 25, 25, 64, 50257),
]
ENCODERS = [
    Encoder(768, 3072, 12, 64, 197),
    Encoder(1024, 4096, 16, 64, 577),
    Encoder(1152, 4304, 16, 72, 729),
    Encoder(768, 3072, 12, 64, 512),
    Encoder(1280, 5120, 20, 64, 1500),
    Encoder(3072, 12288, 24, 128, 4608),
]
MOE = [(8, 14336, 4096), (16, 6400, 4096), (32, 2880, 2880), (60, 1408, 2048), (64, 1024, 2048), (128, 768, 2048)]
"""The experts of a layer, and the N and K of each one's first GEMM."""


class Gemm(NamedTuple):
    batch: int
    M: int
    N: int
    K: int
    stored: str = "MK NK"
    """The order of the axes of A and of B in memory. The default is that of a linear layer's forward pass."""

    @property
    def flop(self):
        return 2 * self.batch * self.M * self.N * self.K

    def __str__(self):
        return f"{self.batch} of " * (self.batch > 1) + f"{self.M}x{self.N}x{self.K}, stored {self.stored}"


class Attention(NamedTuple):
    """Arrays are stored as (batch, tokens, heads, head dim)."""

    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    head_dim: int
    mask: str = "none"
    """Or "causal", or "padded": a bool mask of shape (batch, 1, 1, keys) that keeps at least half of the keys."""
    backward: bool = False

    def __str__(self):
        sizes = f"{self.batch} x {self.heads}/{self.kv_heads} heads x {self.queries}x{self.keys}"
        return f"{sizes}, head dim {self.head_dim}, mask {self.mask}"


class Sampler(random.Random):
    def log_uniform(self, low, high):
        return round(math.exp(self.uniform(math.log(low), math.log(high))))

    def aligned(self, low, high):
        """Three sizes that keep rows of 16-bit elements aligned to 16 bytes."""
        return [8 * self.log_uniform(low // 8, high // 8) for _ in "MNK"]

    def gemm(self):
        model = self.choice(DECODERS)
        hidden, qkv = model.hidden, (model.heads + 2 * model.kv_heads) * model.head_dim
        out = model.heads * model.head_dim
        N, K = self.choice([(qkv, hidden), (hidden, out), (2 * model.mlp, hidden), (hidden, model.mlp)])
        kind = self.random()
        if kind < 0.04:
            return Gemm(1, self.log_uniform(1, 8192), model.vocabulary, hidden)
        if kind < 0.45:
            return Gemm(1, self.log_uniform(1, 8192), N, K)
        if kind < 0.7:
            tokens = 64 * self.log_uniform(16, 256)
            forward, dgrad, wgrad = (tokens, N, K), (tokens, K, N, "MK KN"), (N, K, tokens, "KM KN")
            return Gemm(1, *self.choice([forward, dgrad, wgrad]))
        if kind < 0.8:
            hidden, mlp, *_, tokens = self.choice(ENCODERS)
            layer = self.choice([(3 * hidden, hidden), (hidden, hidden), (mlp, hidden), (hidden, mlp)])
            return Gemm(1, tokens * self.log_uniform(1, 64), *layer)
        if kind < 0.9:
            return Gemm(self.log_uniform(2, 512), *self.aligned(64, 2048), "MK KN")
        return Gemm(1, *self.aligned(128, 32768), self.choice(["MK NK", "MK KN"]))

    def attention(self):
        model, kind = self.choice(DECODERS), self.random()
        heads = model.heads, model.kv_heads
        if kind < 0.5:
            tokens = self.log_uniform(256, 16384)
            return Attention(self.log_uniform(1, 16), *heads, tokens, tokens, model.head_dim, "causal", kind < 0.25)
        if kind < 0.7:
            batch, queries = self.log_uniform(1, 128), self.choice([1, 1, 1, 4])
            return Attention(batch, *heads, queries, self.log_uniform(512, 32768), model.head_dim)
        *_, count, head_dim, tokens = self.choice(ENCODERS)
        keys, mask = self.choice([(tokens, "none"), (tokens, "padded"), (77, "none")])
        return Attention(self.log_uniform(4, 128), count, count, tokens, keys, head_dim, mask, self.random() < 0.4)


def _draw(sample, is_affordable, count):
    return list(itertools.islice(filter(is_affordable, iter(sample, None)), count))


def gemms(seed, count=60):
    return _draw(Sampler(seed).gemm, lambda shape: shape.flop < 3e12, count)


def attentions(seed, count=30):
    def is_affordable(x):
        elements = x.batch * max(x.heads * x.queries, x.kv_heads * x.keys) * x.head_dim
        return x.batch * x.heads * x.queries * x.keys * x.head_dim < 5e11 and elements < 2e8

    return _draw(Sampler(seed).attention, is_affordable, count)


def row_widths(seed, count=5):
    """For softmax and the norms."""
    sampler = Sampler(seed)
    return [sampler.log_uniform(64, 200_000) for _ in range(count)]


def gated_gemms(seed, count=4):
    """M, N and K."""
    sampler = Sampler(seed)
    return [(sampler.log_uniform(16, 4096), model.mlp, model.hidden) for model in sampler.sample(DECODERS, count)]


def grouped_gemms(seed, count=4):
    """The experts, and M, N and K, with 16 to 1024 rows for the mean expert."""
    sampler = Sampler(seed)
    return [(experts, experts * sampler.log_uniform(16, 1024), *rest) for experts, *rest in sampler.sample(MOE, count)]
