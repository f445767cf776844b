"""What becomes of vLLM's settings that Headrace lacks. docs/from-vllm.md is written from this."""

import logging
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from headrace.errors import StartupError

logger = logging.getLogger(__name__)

ANY = ("any value",)
ON, OFF = (True,), ()


class Difference(NamedTuple):
    flags: str
    advice: str
    harmless: tuple[Any, ...] = OFF
    """The values that ask for what Headrace does anyway. So does turning off what it lacks."""


# fmt: off
DIFFERENCES = {
    "Tools and chat": [
        Difference("enable-auto-tool-choice", "Tool calls are always on.", ON),
        Difference("tool-call-parser reasoning-parser",
                   "The format is chosen from the chat template.", ANY),
        Difference("tool-parser-plugin reasoning-parser-plugin reasoning-config",
                   "Formats are built in, and chosen from the chat template."),
        Difference("chat-template-content-format",
                   "Headrace tries the template to see what it takes.", ("auto",)),
        Difference("default-chat-template-kwargs",
                   "Send chat_template_kwargs with each request, or edit a --chat-template."),
        Difference("trust-request-chat-template", "Give the server a --chat-template."),
        Difference("exclude-tools-when-tool-choice-none", "Leave tools out of such a request."),
        Difference("tool-server", "The client runs the tools."),
        Difference("response-role", "Answers have the role assistant.", ("assistant",)),
    ],
    "Answers": [
        Difference("override-generation-config",
                   "Set the values in each request, or in the model's generation_config.json."),
        Difference("enable-prompt-tokens-details", "Usage always counts cached tokens.", ON),
        Difference("enable-force-include-usage", "Send stream_options.include_usage."),
        Difference("return-tokens-as-token-ids", "Send return_token_ids."),
        Difference("tokens-only", "Use --skip-tokenizer-init."),
        Difference("logprobs-mode", "Logprobs are the model's own.", ("raw_logprobs",)),
        Difference("logits-processors",
                   "Use logit_bias, allowed_token_ids, bad_words or structured_outputs."),
        Difference("guided-decoding-backend", "Use --structured-outputs-config.backend."),
        Difference("stream-interval", "A chunk carries all that is new.", (1,)),
        Difference("use-fp64-gumbel", "The sampler has no such choice."),
        Difference("enable-prompt-embeds enable-mm-embeds io-processor-plugin",
                   "Send text, token ids, images or recordings."),
        Difference("enable-return-routed-experts enable-per-request-metrics fingerprint-mode "
                   "fingerprint-value", "Answers have no such field."),
    ],
    "Loading": [
        Difference("hf-token", "Set HF_TOKEN in the environment."),
        Difference("tokenizer-mode config-format",
                   "Files are read in Hugging Face's format, or GGUF.", ("auto", "hf")),
        Difference("tokenizer-revision", "Download that revision, and give it as --tokenizer."),
        Difference("code-revision", "Code comes from the model's --revision."),
        Difference("hf-config-path rope-scaling rope-theta disable-sliding-window",
                   "Change the model's config with --hf-overrides."),
        Difference("task", "Use --runner and --convert.", ("auto",)),
        Difference("model-class-overrides", "Use --model-impl, or a plugin."),
        Difference("quantization-config allow-deprecated-quantization",
                   "A checkpoint says how it is quantized. --quantization rounds a plain one."),
        Difference("ignore-patterns model-loader-extra-config pt-load-map-location "
                   "max-parallel-loading-workers safetensors-load-strategy "
                   "safetensors-prefetch-block-size safetensors-prefetch-num-threads "
                   "enable-ep-weight-filter", "The loader has nothing to tune."),
        Difference("use-tqdm-on-load", "Progress bars follow --log-level.", ANY),
        Difference("diffusion-config", "Diffusion models do not run."),
        Difference("enable-sleep-mode enable-cumem-allocator weight-transfer-config",
                   "List models in a --config file, and idle ones are stopped."),
    ],
    "Memory and scheduling": [
        Difference("enable-chunked-prefill",
                   "Prompts are always chunked, by --max-num-batched-tokens.", ON),
        Difference("max-num-scheduled-tokens long-prefill-token-threshold max-num-partial-prefills "
                   "max-long-partial-prefills prefill-schedule-interval",
                   "Use --max-num-batched-tokens."),
        Difference("scheduling-policy", "Requests run by priority, then by arrival.",
                   ("fcfs", "priority")),
        Difference("scheduler-reserve-full-isl", "Pages are taken for the whole prompt.", ON),
        Difference("scheduler-cls watermark", "There is one scheduler, with nothing to tune."),
        Difference("num-gpu-blocks-override", "Use --kv-cache-memory-bytes."),
        Difference("swap-space",
                   "Nothing is swapped. --kv-offloading-size keeps prefixes on the host.", ANY),
        Difference("kv-offloading-backend", "--kv-offloading-size is enough.", ("native",)),
        Difference("cpu-offload-gb cpu-offload-params offload-backend offload-group-size "
                   "offload-num-in-group offload-params offload-prefetch-step",
                   "Weights stay on the device. Use --quantization or --tensor-parallel-size.",
                   (0,)),
        Difference("prefix-caching-hash-algo", "Pages are keyed by SHA-256.", ("sha256",)),
        Difference("prefix-match-unit", "Prefixes match by the page. Use --block-size."),
        Difference("calculate-kv-scales kv-cache-dtype-skip-layers override-attention-dtype",
                   "--kv-cache-dtype is the one choice."),
        Difference("disable-hybrid-kv-cache-manager kv-sharing-fast-prefill mamba-block-size "
                   "mamba-cache-dtype mamba-cache-mode mamba-ssm-cache-dtype "
                   "mamba-cache-philox-rounds enable-mamba-cache-stochastic-rounding",
                   "Each layer declares its own cache.", ("auto",)),
        Difference("kv-events-config", "Cache events are not published. Replicas under "
                   "--data-parallel-size are routed by prefix."),
        Difference("ec-transfer-config mm-encoder-only", "Use --kv-transfer-config."),
        Difference("spec-method spec-model spec-tokens speculative-model num-speculative-tokens",
                   "Give method, model and num_speculative_tokens in --speculative-config."),
    ],
    "Kernels": [
        Difference("compilation-config optimization-level performance-mode",
                   "The default needs no compiler. See --compile and --enforce-eager."),
        Difference("cudagraph-capture-sizes max-cudagraph-capture-size",
                   "Graph sizes are chosen for you. --enforce-eager records none."),
        Difference("attention-backend attention-config kernel-config moe-backend linear-backend "
                   "mamba-backend gdn-prefill-backend ir-op-priority enable-flashinfer-autotune "
                   "enable-bf16x3-router-gemm enable-flash-late-interaction",
                   "Kernels are chosen for the device. See --kernels.", ("auto",)),
        Difference("disable-cascade-attn", "There is no cascade attention.", ON),
        Difference("worker-cls worker-extension-cls additional-config", "Write a plugin."),
    ],
    "Several devices": [
        Difference("nnodes node-rank master-addr master-port headless",
                   "Span machines with --distributed-executor-backend ray."),
        Difference("data-parallel-address data-parallel-backend data-parallel-external-lb "
                   "data-parallel-hybrid-lb data-parallel-multi-port-external-lb "
                   "data-parallel-rank data-parallel-rpc-port data-parallel-size-local "
                   "data-parallel-start-rank data-parallel-supervisor-port "
                   "dp-supervisor-probe-failure-threshold dp-supervisor-probe-interval-s "
                   "dp-supervisor-probe-timeout-s disable-nccl-for-dp-synchronization",
                   "--data-parallel-size is enough on one machine. Beyond it, use Ray Serve."),
        Difference("decode-context-parallel-size prefill-context-parallel-size dcp-comm-backend "
                   "cp-kv-cache-interleave-size dcp-kv-cache-interleave-size",
                   "A context is not split. Use --tensor-parallel-size.", (1,)),
        Difference("all2all-backend enable-eplb eplb-config enable-elastic-ep "
                   "expert-placement-strategy enable-dbo dbo-decode-token-threshold "
                   "dbo-prefill-token-threshold ubatch-size",
                   "--enable-expert-parallel has nothing to tune."),
        Difference("disable-custom-all-reduce", "Collectives have nothing to tune."),
        Difference("distributed-timeout-seconds cpu-distributed-timeout-seconds",
                   "Use --step-timeout."),
        Difference("numa-bind numa-bind-cpus numa-bind-nodes", "Start it under numactl."),
    ],
    "Images and adapters": [
        Difference("language-model-only", 'Use --limit-mm-per-prompt \'{"image": 0}\'.'),
        Difference("media-io-kwargs interleave-mm-strings video-pruning-rate",
                   "Images stand where the message has them, and video is not read. "
                   "See --mm-processor-kwargs."),
        Difference("disable-chunked-mm-input skip-mm-profiling mm-encoder-attn-backend "
                   "mm-encoder-attn-dtype mm-encoder-fp8-scale-path mm-encoder-tp-mode "
                   "mm-encoder-fp8-scale-save-margin mm-encoder-fp8-scale-save-path "
                   "mm-ipc-gpu-memory-gb mm-processor-cache-gb mm-processor-cache-type "
                   "mm-shm-cache-max-object-size-mb mm-tensor-ipc",
                   "Encoders and their caches have nothing to tune."),
        Difference("lora-dtype fully-sharded-loras specialize-active-lora enable-moe-shared-loras "
                   "enable-mixed-moe-lora-format enable-tower-connector-lora default-mm-loras",
                   "Use --enable-lora, --max-loras and --lora-target-modules.", ("auto",)),
    ],
    "The server": [
        Difference("grpc", "Use --grpc-port."),
        Difference("uds", "Listen on a --host and --port."),
        Difference("api-server-count renderer-num-workers", "There is one front end.", (1,)),
        Difference("enable-ssl-refresh ssl-ciphers",
                   "Restart for a new certificate, or end TLS in a reverse proxy."),
        Difference("root-path middleware", "Put a reverse proxy in front."),
        Difference("h11-max-header-count h11-max-incomplete-event-size",
                   "Headers are not read by h11."),
        Difference("disable-fastapi-docs", "There are no docs pages, only /openapi.json.", ON),
        Difference("enable-offline-docs", "There are no docs pages, only /openapi.json."),
        Difference("enable-tokenizer-info-endpoint", "/tokenizer_info is always served.", ON),
        Difference("fail-on-environ-validation", "Only VLLM_API_KEY is read."),
    ],
    "Logs and metrics": [
        Difference("uvicorn-log-level", "Use --log-level.", ANY),
        Difference("disable-uvicorn-access-log disable-access-log-for-endpoints "
                   "disable-log-requests", "By default no request is logged.", ANY),
        Difference("disable-log-stats aggregate-engine-logging",
                   "Statistics are at /metrics, not in the log.", ANY),
        Difference("enable-request-id-headers", "Answers always carry X-Request-Id.", ON),
        Difference("enable-log-outputs enable-log-deltas max-log-len",
                   "Prompts and answers are never logged."),
        Difference("log-config-file log-error-stack enable-logging-iteration-details "
                   "jit-monitor-mode jit-monitor-verbose", "Use --log-level."),
        Difference("cudagraph-metrics enable-mfu-metrics kv-cache-metrics kv-cache-metrics-sample "
                   "enable-server-load-tracking show-hidden-metrics-for-version",
                   "/metrics always has all that is measured."),
        Difference("collect-detailed-traces enable-layerwise-nvtx-tracing ray-workers-use-nsight",
                   "Trace steps with --profiler-config."),
    ],
}
# fmt: on
BY_NAME = {
    flag.replace("-", "_"): difference
    for topic in DIFFERENCES.values()
    for difference in topic
    for flag in difference.flags.split()
}
SWITCHES = ("aggregate_engine_logging", "scheduler_reserve_full_isl", "use_tqdm_on_load")
SHORT_FLAGS = {
    "-q": "--quantization",
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-sc": "--speculative-config",
    "-ac": "--attention-config",
    "-cc": "--compilation-config",
    "-O": "--optimization-level",
    "-dcp": "--decode-context-parallel-size",
    "-pcp": "--prefill-context-parallel-size",
}


def excuse(name: str, value: Any, ours: Collection[str], joiner: str = "_") -> bool:
    """Whether `name` is a setting of vLLM's that can be dropped. Raises if it is one that cannot.

    `joiner` is what the user would write between the words of a name.
    """
    if name.startswith("no_") and name not in BY_NAME:
        name, value = name.removeprefix("no_"), not value
    if name in ours or not (difference := BY_NAME.get(name)):
        return False
    harmless, shown = difference.harmless, name.replace("_", joiner)
    turned_off = value is None or (value is False and harmless is not ON)
    if not (harmless is ANY or turned_off or str(value) in map(str, harmless)):
        lacks = "cannot be turned off" if value is False else "is a setting of vLLM's alone"
        raise StartupError(f"{shown} {lacks}. {difference.advice}")
    logger.warning("%s changes nothing here. %s", shown, difference.advice)
    return True


def takes_value(name: str, following: Sequence[str]) -> bool:
    """Whether the next word is the value of vLLM's flag. After a switch it may be MODEL."""
    switch = name in SWITCHES or name.startswith(("no_", "enable_", "disable_"))
    switch = switch and name != "disable_access_log_for_endpoints"
    return bool(following) and not (switch or following[0].startswith("--"))


def put_dotted(into: dict[str, Any], path: str, value: Any) -> None:
    """vLLM's `--hf-overrides.rope_scaling.factor 2` sets one entry of a JSON object."""
    *outer, last = path.split(".")
    for key in outer:
        if not isinstance(into := into.setdefault(key, {}), dict):
            raise StartupError(f"{path} names an entry of {key}, which is not an object.")
    into[last] = value
