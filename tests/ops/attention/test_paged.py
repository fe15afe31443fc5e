import math

import pytest

import tiledsl as tile
from tests.ops.attention.expected import assert_close, attention, normal, torch, with_extras
from tests.ops.devices import on
from tiledsl import ops
from tiledsl.ops.attention import paged


def check(lengths, page, heads=4, kv_heads=1, head_dim=64, dtype=torch.bfloat16, device="cpu"):
    """Pages are shuffled. Whatever no sequence owns is NaN, and entries of the table that none needs are wild."""
    batch, count = len(lengths), math.ceil(max(lengths) / page)
    q = normal(batch, heads, head_dim, dtype=dtype) * 2
    whole = [normal(batch, count * page, kv_heads, head_dim, dtype=dtype, seed=seed) for seed in (1, 2)]
    table = torch.randperm(batch * count, generator=torch.Generator().manual_seed(0)).reshape(batch, count)
    expected = torch.zeros(q.shape, dtype=torch.float64)
    caches = [torch.empty(batch * count, page, kv_heads, head_dim, dtype=dtype) for _ in whole]
    for b, length in enumerate(lengths):
        expected[b] = attention(q[b, :, None], *(x[b, :length].transpose(0, 1) for x in whole))[:, 0]
        for cache, x in zip(caches, whole, strict=True):
            x[b, length:] = math.nan
            cache[table[b]] = x[b].reshape(count, page, kv_heads, head_dim)
        table[b, math.ceil(length / page) :] = (-1, 2**30)[b % 2]
    arrays = q, *caches, table.int(), torch.tensor(lengths, dtype=torch.int32)
    assert_close(ops.paged_attention(*(x.to(device) for x in arrays)).cpu(), expected, dtype)


@pytest.mark.parametrize(("lengths", "page"), [([1100], 16), ([0, 129, 256], 64)])
def test_paged_attention(everywhere, lengths, page):
    check(lengths, page)


@pytest.mark.parametrize("page", [1, 16, 48, 256, 200])
@pytest.mark.parametrize("lengths", [[1], [0], [2000], [127, 128, 1300]])
def test_any_page_and_length(lengths, page):
    check(lengths, page, heads=3, head_dim=10, dtype=torch.float32)


def test_heads_share_their_keys_in_groups():
    check([40, 300], 16, heads=6, kv_heads=3, dtype=torch.float16)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA build of torch")
@pytest.mark.parametrize("page", [16, 64])
def test_many_splits_on_the_gpu(page):
    check([20001], page, heads=8, kv_heads=2, head_dim=128, device="cuda")
    check([1, 4096, 777, 0, 2049], page, heads=32, kv_heads=8, head_dim=128, device="cuda")


ARGUMENTS = {
    "query": normal(2, 4, 8),
    "key_cache": normal(3, 16, 2, 8),
    "value_cache": normal(3, 16, 2, 8),
    "block_table": torch.tensor([[0], [2]]),
    "lengths": torch.tensor([3, 9]),
}


@pytest.mark.parametrize("name", ARGUMENTS)
@pytest.mark.parametrize("spoil", [lambda x: x.double(), lambda x: x[None, None]])
def test_wrong_arguments_are_named(name, spoil):
    with pytest.raises(tile.Error, match=f"`{name}` must"):
        ops.paged_attention(**ARGUMENTS | {name: spoil(ARGUMENTS[name])})


def spoiled(entry=5, length=700):
    """The second of two sequences has that length and, near its end, that page. Every value is 1."""
    table = torch.arange(12).repeat(2, 1)
    table[1, 10] = entry
    return (
        normal(2, 2, 16),
        normal(12, 64, 1, 16),
        torch.ones(12, 64, 1, 16).bfloat16(),
        table,
        torch.tensor([768, length]),
    )


FAULTS = [{"entry": 12}, {"entry": -1}, {"entry": 2**32 + 1}, {"length": -1}, {"length": 769}, {"length": 2**63 - 1}]


@pytest.mark.parametrize("options", [{}, {"backend": "emulator", "debug": True}], ids=str)
@pytest.mark.parametrize("fault", FAULTS, ids=str)
def test_wrong_pages_and_lengths_are_refused(fault, options):
    with ops.options(**options), pytest.raises(tile.Error, match="names a page" if "entry" in fault else "`lengths`"):
        ops.paged_attention(*spoiled(**fault))


@pytest.mark.parametrize("fault", FAULTS, ids=str)
@pytest.mark.parametrize("splits", [1, 3])
def test_wrong_pages_and_lengths_give_nan_when_compiled(compiled, monkeypatch, fault, splits):
    monkeypatch.setattr(paged, "_splits", lambda *_: splits)
    out = ops.paged_attention(*spoiled(**fault))
    assert (out[0] == 1).all() and out[1].isnan().all()


def test_a_backward_pass_is_refused():
    out = ops.paged_attention(**ARGUMENTS | {"query": normal(2, 4, 8).requires_grad_()})
    with pytest.raises(tile.Error, match="`paged_attention` has no backward"):
        out.sum().backward()


def check_several(device, query, caches, call, values=None, page=16, scales=(1, 1), sinks=None):
    lengths, (count, *_), tokens = [page * 9 - 3, 2, 0], caches[0].shape, query.shape[1]
    table = torch.randperm(count, generator=torch.Generator().manual_seed(0)).reshape(3, -1)
    found = call(*(x.to(device) for x in (query, *caches, table, torch.tensor(lengths)))).cpu()
    for b, length in enumerate(lengths):
        k, v = (x.double()[table[b]].flatten(0, 1)[:length].transpose(0, 1) for x in (caches[0], caches[-1]))
        arrays = query[b].transpose(0, 1).double(), k * scales[0], v[..., :values] * scales[1]
        expected, _ = with_extras(*arrays, sinks=sinks, is_causal=True, shift=length - tokens)
        assert_close(found[b].transpose(0, 1), expected, query.dtype)


@on("emulator")
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float8_e4m3fn])
def test_several_queries_with_sinks(device, stored):
    options = {"sinks": normal(6)}
    if stored.itemsize == 1:
        options |= {"k_scale": torch.tensor(1e-6), "v_scale": torch.tensor([2.0, 3.0])}
    query, caches = (
        normal(3, 3, 6, 32) * (1e6 if stored.itemsize == 1 else 1),
        normal(2, 27, 16, 2, 32, seed=1).to(stored),
    )
    scales = [options.get(name, torch.ones(1)).reshape(-1, 1, 1) for name in ("k_scale", "v_scale")]
    given = {name: x.to(device) for name, x in options.items()}
    check_several(
        device,
        query,
        caches,
        lambda *x: ops.paged_attention(*x, **given),
        scales=scales,
        sinks=options["sinks"].double(),
    )


@on("interpreter")
@pytest.mark.parametrize(("heads", "tokens"), [(16, 1), (50, 2)])
def test_latent_attention(device, heads, tokens):
    check_several(device, normal(3, tokens, heads, 576), [normal(27, 64, 1, 576, seed=1)], ops.mla_decode, 512, 64)


def test_latent_attention_in_the_emulator():
    with ops.options(backend="emulator"):
        check_several(
            "cpu", normal(3, 2, 4, 48), [normal(27, 16, 1, 48, seed=1)], lambda *x: ops.mla_decode(*x, 32), 32
        )
