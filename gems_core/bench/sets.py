"""The single calls by which speed is judged, by set."""

from __future__ import annotations

from collections.abc import Callable

import torch

from gems_core.bench.calls import (
    BenchCall,
    expand_copy,
    gather,
    graph,
    index_add,
    index_put,
    index_reduce,
    index_select,
    masked_fill,
    position_gradient,
    rare,
    relative_positions,
    rows,
    scatter_add,
    skewed,
    unaligned,
    unary,
    uniform,
    unsort,
    values,
)

bf16, f16, f32 = torch.bfloat16, torch.float16, torch.float32

# Common uses of gather, any, expand_copy, roll and index_reduce.
CORE: dict[str, Callable[[], BenchCall]] = {
    "gather/sorted_logits_f32": lambda: gather(values(128, 128256), 1, torch.rand(128, 128256).argsort(1)),
    "gather/relative_position_bf16": lambda: gather(
        values(192, 512, 512, dtype=bf16), 2, relative_positions()
    ),
    "gather/kept_tokens_bf16": lambda: gather(
        values(256, 196, 1024, dtype=bf16), 1, uniform(196, 256, 147, 1).expand(256, 147, 1024)
    ),
    "gather/edge_rows_f32": lambda: gather(
        values(169_343, 128), 0, skewed(169_343, 1_166_243)[:, None].expand(-1, 128)
    ),
    "gather/middle_dim_f16": lambda: gather(values(512, 64, 1024, dtype=f16), 1, uniform(64, 512, 64, 1024)),
    "gather/narrowed_f32": lambda: gather(values(64, 96, 256, 64), 2, uniform(256, 48, 64, 128, 64)),
    "any/full_none_true_bool": lambda: unary(torch.any, rare(16384, 16384)),
    "any/full_none_true_bf16": lambda: unary(torch.any, rare(8192, 16384, dtype=bf16)),
    "any/mask_rows_bool": lambda: unary(lambda x: x.any(-1), rare(8, 4096, 4096, rate=1e-4)),
    "any/columns_bool": lambda: unary(lambda x: x.any(0), rare(16384, 8192, rate=2e-5)),
    "any/short_rows_bool": lambda: unary(lambda x: x.any(-1), rare(16_000_000, 8, rate=0.05)),
    "any/middle_dim_f32": lambda: unary(lambda x: x.any(1), rare(64, 1024, 768, dtype=f32, rate=5e-4)),
    "any/split_dims_bool": lambda: unary(lambda x: x.any((0, 2)), rare(256, 1024, 512, rate=4e-6)),
    "expand_copy/kv_heads_bf16": lambda: expand_copy(
        values(8, 8, 1, 2048, 128, dtype=bf16), 8, 8, 4, 2048, 128
    ),
    "expand_copy/mask_bool": lambda: expand_copy(rare(8, 1, 1, 2048, rate=0.5), 8, 4, 2048, 2048),
    "expand_copy/last_dim_f32": lambda: expand_copy(values(32, 2048, 1), 32, 2048, 768),
    "expand_copy/transposed_f16": lambda: expand_copy(values(4096, 4096, dtype=f16).t(), 4, 4096, 4096),
    "roll/swin_stage1_bf16": lambda: unary(
        lambda x: x.roll((-3, -3), (1, 2)), values(128, 56, 56, 96, dtype=bf16)
    ),
    "roll/swin_stage3_f32": lambda: unary(lambda x: x.roll((3, 3), (1, 2)), values(128, 14, 14, 512)),
    "roll/fftshift_c64": lambda: unary(
        lambda x: x.roll((160, 160), (1, 2)), torch.randn(128, 320, 320, dtype=torch.complex64)
    ),
    "roll/volume_f32": lambda: unary(lambda x: x.roll((1, -1, 1), (0, 1, 2)), values(384, 384, 384)),
    "roll/last_dim_by_one_f16": lambda: unary(lambda x: x.roll(1, -1), values(8192, 8192, dtype=f16)),
    "roll/kv_window_bf16": lambda: unary(lambda x: x.roll(-1, 2), values(16, 8, 4096, 128, dtype=bf16)),
    "roll/flat_f32": lambda: unary(lambda x: x.roll(12345), values(4096, 8192)),
    "roll/channels_last_f16": lambda: unary(
        lambda x: x.roll((2, 2), (2, 3)),
        values(64, 128, 56, 56, dtype=f16).contiguous(memory_format=torch.channels_last),
    ),
    "index_reduce/graph_amax_f32": lambda: graph("amax", f32, 128),
    "index_reduce/graph_amax_bf16": lambda: graph("amax", bf16, 128),
    "index_reduce/graph_mean_f32": lambda: graph("mean", f32, 128),
    "index_reduce/graph_prod_f32": lambda: graph("prod", f32, 64, "uniform"),
    "index_reduce/sorted_amin_f16": lambda: graph("amin", f16, 128, "sorted"),
    "index_reduce/pool_mean_f32": lambda: index_reduce(
        values(256, 256), 0, uniform(256, 200_000).sort().values, values(200_000, 256), "mean", False
    ),
    "index_reduce/vector_amax_f32": lambda: index_reduce(
        values(100_000), 0, uniform(100_000, 8_000_000), values(8_000_000), "amax", True
    ),
    "index_reduce/last_dim_amax_f32": lambda: index_reduce(
        values(512, 4096), 1, uniform(4096, 32768), values(512, 32768), "amax", True
    ),
}

# Their backward passes, and the other indexing calls that models make beside them.
FAMILY: dict[str, Callable[[], BenchCall]] = {
    "index_add/graph_f32": lambda: graph("add", f32, 128),
    "index_add/graph_bf16": lambda: graph("add", bf16, 128),
    "index_add/expert_combine_bf16": lambda: index_add(
        values(8192, 4096, dtype=bf16), torch.randperm(16384) // 2, values(16384, 4096, dtype=bf16)
    ),
    "scatter_add/graph_f32": lambda: graph("scatter_add", f32, 128),
    "scatter_add/graph_bf16": lambda: graph("scatter_add", bf16, 128),
    "scatter_add/position_gradient_bf16": lambda: position_gradient(values(192, 512, 512, dtype=bf16)),
    "scatter_reduce/attention_amax_f32": lambda: graph("scatter_amax", f32, 8),
    "scatter_reduce/graph_amax_f32": lambda: graph("scatter_amax", f32, 128),
    "scatter_reduce/graph_mean_bf16": lambda: graph("scatter_mean", bf16, 128),
    "scatter/unsort_mask_bool": lambda: unsort(rare(128, 128256, rate=0.5)),
    "index_select/edge_rows_f32": lambda: index_select(values(169_343, 128), 0, skewed(169_343, 1_166_243)),
    "index_select/beam_cache_bf16": lambda: index_select(
        values(32, 8, 2048, 128, dtype=bf16), 0, uniform(32, 32)
    ),
    "index_select/columns_f16": lambda: index_select(values(8192, 8192, dtype=f16), 1, uniform(8192, 4096)),
    "index/edge_rows_bf16": lambda: rows(values(169_343, 128, dtype=bf16), skewed(169_343, 1_166_243)),
    "index_put/edge_gradient_f32": lambda: index_put(
        values(169_343, 128), skewed(169_343, 1_166_243), values(1_166_243, 128)
    ),
    "masked_fill/attention_bf16": lambda: masked_fill(
        values(8, 24, 512, 512, dtype=bf16), rare(8, 1, 512, 512, rate=0.3)
    ),
    "all/mask_rows_bool": lambda: unary(lambda x: x.all(-1), ~rare(8, 4096, 4096, rate=1e-4)),
    "flip/image_u8": lambda: unary(lambda x: x.flip(3), uniform(256, 256, 3, 448, 448).to(torch.uint8)),
    "flip/sequence_bf16": lambda: unary(lambda x: x.flip(1), values(32, 2048, 1024, dtype=bf16)),
    "repeat/batch_f16": lambda: unary(lambda x: x.repeat(64, 1, 1), values(1, 1024, 1024, dtype=f16)),
}

# Calls so small that only the host's time counts.
TINY: dict[str, Callable[[], BenchCall]] = {
    "gather/tiny": lambda: gather(values(8, 64), 1, uniform(64, 8, 4)),
    "any/tiny": lambda: unary(lambda x: x.any(-1), rare(8, 64)),
    "expand_copy/tiny": lambda: expand_copy(values(1, 64), 8, 64),
    "roll/tiny": lambda: unary(lambda x: x.roll(1, 1), values(8, 64)),
    "index_reduce/tiny": lambda: index_reduce(values(8, 64), 0, uniform(8, 16), values(16, 64), "amax", True),
}

# What a kernel tuned on round numbers would miss: odd extents, unaligned offsets, narrow rows and
# other element types, for each of Copy, Gather, Truth and Scatter.
ODD: dict[str, Callable[[], BenchCall]] = {
    "roll/odd_image_f16": lambda: unary(
        lambda x: x.roll((5, -7), (1, 2)), values(97, 61, 59, 101, dtype=f16)
    ),
    "roll/unaligned_bf16": lambda: unary(
        lambda x: x.roll(-3, 1), unaligned(values(48, 1500, 768, dtype=bf16))
    ),
    "flip/narrow_rgb_u8": lambda: unary(lambda x: x.flip(2), uniform(256, 96, 601, 599, 3).to(torch.uint8)),
    "expand_copy/odd_heads_f32": lambda: expand_copy(values(7, 5, 1, 1999, 81), 7, 5, 6, 1999, 81),
    "masked_fill/odd_vocabulary_f32": lambda: masked_fill(values(129, 151_937), rare(129, 151_937, rate=0.5)),
    "gather/odd_vocabulary_f16": lambda: gather(
        values(301, 50_257, dtype=f16), 1, uniform(50_257, 301, 50_257)
    ),
    "gather/unaligned_rows_f32": lambda: gather(
        unaligned(values(100_003, 96)), 0, unaligned(skewed(100_003, 700_001))[:, None].expand(-1, 96)
    ),
    "index_select/narrow_points_f32": lambda: index_select(
        values(1_000_003, 3), 0, uniform(1_000_003, 9_000_001)
    ),
    "index_select/odd_middle_dim_i64": lambda: index_select(
        uniform(1000, 37, 1009, 501), 1, uniform(1009, 777)
    ),
    "index/odd_rows_bf16": lambda: rows(values(200_003, 301, dtype=bf16), uniform(200_003, 400_009)),
    "any/odd_rows_bool": lambda: unary(lambda x: x.any(-1), rare(40_009, 3001, rate=1e-4)),
    "any/odd_columns_f16": lambda: unary(lambda x: x.any(0), rare(10_007, 7001, dtype=f16, rate=3e-5)),
    "any/unaligned_none_true_bool": lambda: unary(torch.any, unaligned(rare(150_000_001), 3)),
    "any/narrow_rows_bool": lambda: unary(lambda x: x.any(-1), rare(25_000_001, 5, rate=0.05)),
    "all/odd_middle_dim_i32": lambda: unary(lambda x: x.all(1), (~rare(51, 999, 771, rate=5e-4)).int()),
    "index_reduce/odd_amax_f32": lambda: graph("amax", f32, 101, nodes=100_003, edges=900_001),
    "index_reduce/narrow_mean_f32": lambda: graph("mean", f32, 3, "uniform", nodes=500_009, edges=8_000_009),
    "index_add/unaligned_f16": lambda: index_add(
        unaligned(values(50_021, 200, dtype=f16)),
        unaligned(uniform(50_021, 400_009)),
        unaligned(values(400_009, 200, dtype=f16)),
    ),
    "scatter_add/odd_last_dim_f32": lambda: scatter_add(
        values(1001, 1531), 1, uniform(1531, 1001, 12_007), values(1001, 12_007)
    ),
    "scatter_reduce/odd_amin_bf16": lambda: graph("scatter_amin", bf16, 47, nodes=300_007, edges=2_000_003),
}

# Each is timed at scale 10, and its time per byte is compared with that at scale 1.
LARGE: dict[str, Callable[[int], BenchCall]] = {
    "gather/edge_rows_f32_x10": lambda scale: gather(
        values(scale * 169_343, 128), 0, skewed(scale * 169_343, scale * 1_166_243)[:, None].expand(-1, 128)
    ),
    "any/mask_rows_bool_x10": lambda scale: unary(
        lambda x: x.any(-1), rare(scale * 8, 4096, 4096, rate=1e-4)
    ),
    "expand_copy/kv_heads_bf16_x10": lambda scale: expand_copy(
        values(scale * 8, 8, 1, 2048, 128, dtype=bf16), scale * 8, 8, 4, 2048, 128
    ),
    "roll/swin_stage1_bf16_x10": lambda scale: unary(
        lambda x: x.roll((-3, -3), (1, 2)), values(scale * 128, 56, 56, 96, dtype=bf16)
    ),
    "index_reduce/graph_amax_f32_x10": lambda scale: graph(
        "amax", f32, 128, nodes=scale * 169_343, edges=scale * 1_166_243
    ),
    "add/bias_bf16_x10": lambda scale: unary(
        torch.ones(3072, dtype=bf16).add, values(scale * 192, 197, 3072, dtype=bf16)
    ),
    "sum/bias_gradient_bf16_x10": lambda scale: unary(
        lambda x: x.sum(0), values(scale * 98_304, 768, dtype=bf16)
    ),
    "softmax/vocabulary_f32_x10": lambda scale: unary(lambda x: x.softmax(-1), values(scale * 528, 128_256)),
    "layer_norm/hidden_f32_x10": lambda scale: unary(
        lambda x: torch.layer_norm(x, (768,)), values(scale * 49_152, 768)
    ),
}

# Each takes a length, such as a sequence's, that changes from call to call.
SWEEPS: dict[str, Callable[[int], BenchCall]] = {
    "gather/lengths": lambda n: gather(values(32, n), 1, uniform(n, 32, n)),
    "any/lengths": lambda n: unary(lambda x: x.any(-1), rare(32, n, rate=1e-3)),
    "expand_copy/lengths": lambda n: expand_copy(values(4, 1, n), 4, 8, n),
    "roll/lengths": lambda n: unary(lambda x: x.roll(3, 1), values(32, n)),
    "index_reduce/lengths": lambda n: index_reduce(
        values(64, 32), 0, uniform(64, n), values(n, 32), "amax", True
    ),
    "index_select/lengths": lambda n: index_select(values(8, n, 16), 0, uniform(8, 8)),
    "index/lengths": lambda n: rows(values(64, 32), uniform(64, n)),
    "all/lengths": lambda n: unary(lambda x: x.all(-1), ~rare(32, n, rate=1e-3)),
    "flip/lengths": lambda n: unary(lambda x: x.flip(1), values(32, n)),
    "repeat/lengths": lambda n: unary(lambda x: x.repeat(4, 1), values(8, n)),
    "masked_fill/lengths": lambda n: masked_fill(values(32, n), rare(1, n, rate=0.5)),
    "index_add/lengths": lambda n: index_add(values(64, 32), uniform(64, n), values(n, 32)),
    "index_put/lengths": lambda n: index_put(values(64, 32), uniform(64, n), values(n, 32)),
    "scatter/lengths": lambda n: unsort(values(32, n)),
    "scatter_add/lengths": lambda n: scatter_add(values(32, n), 1, uniform(n, 32, n), values(32, n)),
    "scatter_reduce/lengths": lambda n: graph("scatter_amax", f32, 32, nodes=64, edges=n),
    "softmax/lengths": lambda n: unary(lambda x: x.softmax(-1), values(32, n)),
    "sum/lengths": lambda n: unary(lambda x: x.sum(0), values(n, 32)),
    "mul/lengths": lambda n: unary(lambda x: x.t() * (1 / n), values(32, n)),
}
