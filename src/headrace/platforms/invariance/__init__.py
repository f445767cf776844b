"""Arithmetic in which a token's result depends on nothing but its own request."""

from headrace.config.engine import EngineConfig
from headrace.platforms.base import Platform
from headrace.platforms.invariance.guard import Guard, refusal
from headrace.platforms.invariance.scoring import score
from headrace.platforms.invariance.substitutes import product_by_rows

# The ops that a model may call. What they leave to PyTorch passes through the guard too.
HELD = {
    "rms_norm", "add_rms_norm", "linear", "gated_linear", "silu_and_mul", "route", "run_experts",
    "quantized_rows", "rope_and_store", "fold_and_store", "store_kv", "attend",
}  # fmt: skip
HELD_ON_CPU = HELD | {
    "quantized_linear", "run_quantized_experts", "plan_lora", "add_lora", "project_experts",
    "project_quantized_experts",
}  # fmt: skip


def make_guard(config: EngineConfig, platform: Platform) -> Guard:
    """For one of our own platforms, which has chosen its invariant ops. Any other is refused."""
    if config.compile:
        raise refusal("compile, which fuses by the size of the batch")
    if config.tensor_parallel_size * config.pipeline_parallel_size > 1:
        raise refusal("a tensor_parallel_size or pipeline_parallel_size over 1")
    if config.enable_lora and config.device != "cpu":
        raise refusal("enable_lora on a GPU")
    if config.kernels == "reference":
        raise refusal("kernels='reference'")
    if config.device == "cpu":
        _check_cpu(config, platform)
        guard = Guard(HELD_ON_CPU, product_by_rows)
    elif config.device == "gpu":
        from headrace.platforms.gpu.matmul import stacked_product

        guard = Guard(HELD, stacked_product)
    else:
        raise refusal(f"device={config.device!r}")
    setattr(platform.ops, "score", score)  # noqa: B010
    guard.enclose(platform.ops)
    return guard


def _check_cpu(config: EngineConfig, platform: Platform) -> None:
    from headrace.platforms.cpu.ops import NativeOps

    if config.kernels == "portable":
        raise refusal("kernels='portable' on the CPU")
    if not isinstance(platform.ops, NativeOps):
        raise refusal("a CPU whose kernels could not be built; they need a C compiler")
    if config.kv_cache_dtype != "auto":
        raise refusal(f"kv_cache_dtype={config.kv_cache_dtype!r} on the CPU")
