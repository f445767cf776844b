"""Everything between the QKV projection and attention."""

from torch import Tensor

from headrace.ops.batch import Batch, KVCache
from headrace.ops.rope import HeadNorms
from headrace.platforms.cpu.native.library import PARALLEL_ELEMENTS, kernels


def rope_and_store(
    qkv: Tensor, table: Tensor, norms: HeadNorms | None, batch: Batch, cache: KVCache
) -> Tensor:
    keys, values = cache
    (tokens, all_heads, head_dim), (_, kv_heads, page_size, _) = qkv.shape, keys.shape
    heads = all_heads - 2 * kv_heads
    assert qkv.is_contiguous() and qkv.dtype is keys.dtype
    norm = (norms.query.data_ptr(), norms.key.data_ptr(), norms.eps) if norms else (0, 0, 0)
    wide = norms is not None and norms.query.dtype is not qkv.dtype
    kernels(qkv.dtype).rope_and_store(
        qkv.numel() >= PARALLEL_ELEMENTS,
        qkv.data_ptr(), keys.data_ptr(), values.data_ptr(), table.data_ptr(),
        batch.positions.data_ptr(), batch.cache_indices.data_ptr(),
        tokens, heads, kv_heads, page_size, head_dim, wide, *norm,
    )  # fmt: skip
    return qkv[:, :heads]


def store_kv(key: Tensor, value: Tensor, batch: Batch, cache: KVCache) -> None:
    for entries, half in zip((key, value), cache, strict=True):
        entries = entries.to(half.dtype)
        if entries.stride(2) != 1:
            entries = entries.contiguous()
        assert entries.shape[1:] == half.shape[1::2]
        kernels(half.dtype).store_entries(
            entries.numel() >= PARALLEL_ELEMENTS,
            half.data_ptr(), entries.data_ptr(), batch.cache_indices.data_ptr(),
            *entries.shape, *entries.stride()[:2], half.shape[2], half.stride(2),
        )  # fmt: skip
