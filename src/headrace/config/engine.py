"""The settings of one engine. Each is a keyword argument of `LLM` and a flag of the commands."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from msgspec import Meta

Positive = Annotated[int, Meta(ge=1, le=2**31 - 1)]
DType = Literal["auto", "bfloat16", "float16", "half", "float32", "float"]


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """Which model to run, and how."""

    model: str
    """A model name on the Hugging Face Hub, a folder, a GGUF file, or a name with :Q4_K_M."""
    revision: str | None = None
    """The branch, tag or commit to take from the Hub."""
    download_dir: str | None = None
    """Where to keep downloads. Default: the Hugging Face cache."""
    hf_overrides: dict[str, Any] = field(default_factory=dict)
    """A JSON object of entries that replace those in the model's config.json."""
    tokenizer: str | None = None
    """A Hub name or folder to take the tokenizer from. Default: the model's own."""
    skip_tokenizer_init: bool = False
    """Load no tokenizer. Prompts must be token ids, and outputs have no text."""
    chat_template: Annotated[str, Meta(min_length=1)] | None = None
    """A Jinja chat template, as a file or as its text. Default: the tokenizer's own."""
    generation_config: Literal["auto", "vllm"] = "auto"
    """Where sampling defaults come from: auto reads the model's, vllm takes neutral ones."""
    structured_outputs_config: dict[str, Any] = field(default_factory=dict)
    """A JSON object whose one entry, backend, is auto, guidance or xgrammar. auto is guidance."""
    model_impl: Literal["auto", "native", "transformers"] = "auto"
    """Whose definition of the model to run. auto takes ours where it covers the config."""
    runner: Literal["auto", "generate", "pooling"] = "auto"
    """Whether the model writes text, or gives embeddings and scores. auto reads its files."""
    convert: Literal["auto", "none", "embed", "classify"] = "auto"
    """What a pooling model is to do, where its files do not say. auto embeds."""
    pooler_config: dict[str, Any] = field(default_factory=dict)
    """A JSON object that may set pooling_type, use_activation, dimensions and step_tag_id."""
    trust_remote_code: bool = False
    """Run the Python code that comes with a model, if it needs that."""
    load_format: Literal["auto", "safetensors", "gguf", "dummy"] = "auto"
    """dummy makes up random weights, for benchmarks."""
    dtype: DType = "auto"
    """The type of weights and activations. auto follows the checkpoint and the device."""
    kv_cache_dtype: Literal["auto", "fp8", "fp8_e4m3"] = "auto"
    """fp8 holds twice the tokens of a 16-bit cache, at some cost in accuracy. auto is dtype."""
    quantization: str | None = None
    """fp8, int8 or int4 rounds a plain checkpoint as it loads. Default: as it is stored."""

    limit_mm_per_prompt: dict[str, Any] = field(default_factory=dict)
    """The most images in one prompt, as in {"image": 4}. Default: 100."""
    mm_processor_kwargs: dict[str, Any] = field(default_factory=dict)
    """A JSON object of entries that replace those of the model's image processor."""
    allowed_media_domains: tuple[str, ...] = ()
    """The hosts that images may be fetched from. Default: none."""
    allowed_local_media_path: str | None = None
    """A folder that file: URLs of images may point into. Default: none."""

    max_model_len: Annotated[int, Meta(ge=2, le=2**30)] | None = None
    """The most tokens in a prompt and its answer together. Default: the longest that fits."""
    max_num_seqs: Positive | None = None
    """The most requests that run at once; the rest queue. Default: chosen for the device."""
    max_num_batched_tokens: Positive | None = None
    """The most tokens computed in one step. Default: chosen for the device."""
    max_logprobs: Annotated[int, Meta(ge=0)] = 20
    """The most alternatives a request may ask for at each position."""
    enable_prefix_caching: bool = True
    """Reuse the KV pages of earlier requests that began with the same tokens."""
    async_scheduling: bool | None = None
    """Plan the next step while this one runs. Default: on where the device runs on its own."""
    speculative_config: dict[str, Any] = field(default_factory=dict)
    """A JSON object that turns on speculative decoding, as in {"method": "suffix"}."""

    enable_lora: bool = False
    """Take requests with LoRA adapters."""
    max_loras: Annotated[int, Meta(ge=1, le=1024)] = 1
    """The most adapters on the device, and so in one step. Requests for others queue."""
    max_lora_rank: Annotated[int, Meta(ge=1, le=1024)] = 16
    """The highest rank that an adapter may have."""
    max_cpu_loras: Positive | None = None
    """The most adapters kept in host memory. Default: max_loras."""
    lora_target_modules: tuple[str, ...] = ()
    """The layers that adapters may change, such as q_proj. Default: all that can be."""

    device: str = "auto"
    """cpu, gpu, the type of another accelerator, or a plugin's device. auto prefers any to cpu."""
    device_ids: tuple[Annotated[int, Meta(ge=0)], ...] = ()
    """The GPUs to use, by index, one for each rank of each replica. Default: the first ones."""
    tensor_parallel_size: Positive = 1
    """How many devices share each layer."""
    pipeline_parallel_size: Positive = 1
    """How many stages the layers are dealt into, each on devices of its own."""
    data_parallel_size: Positive = 1
    """How many replicas of the model share the requests, each on devices or cores of its own."""
    data_parallel_routing: Literal["prefix", "round-robin"] = "prefix"
    """prefix sends a request where its beginning is cached, unless that replica is too busy."""
    enable_expert_parallel: bool = False
    """The devices that share a layer each hold some of its experts whole, not a part of each."""
    distributed_executor_backend: Literal["mp", "ray"] | None = None
    """Where ranks run: mp on this machine, or ray on a cluster. Default: mp for a split model."""
    kernels: Literal["auto", "portable", "reference"] = "auto"
    """portable leaves out code tuned for one chip; reference runs plain PyTorch."""
    compile: bool = False
    """Run the model through torch.compile, at start-up. The result is cached on disk."""
    enforce_eager: bool = False
    """Record no GPU graphs or CPU replays: a quicker start and slower steps."""
    gpu_memory_utilization: Annotated[float, Meta(gt=0, le=1)] = 0.92
    """The share of the GPU's memory that this engine may take."""
    max_memory_bytes: Annotated[int, Meta(ge=1)] | None = None
    """The device memory that the model plans for, in all its ranks and replicas together."""
    kv_cache_memory_bytes: Annotated[int, Meta(ge=1)] | None = None
    """The size of the KV cache. Default: what the memory plan leaves."""
    kv_offloading_size: Annotated[float, Meta(gt=0, le=2**20)] | None = None
    """GiB of host memory that keep prefixes after the device has evicted them. Default: none."""
    kv_transfer_config: dict[str, Any] = field(default_factory=dict)
    """A JSON object with a kv_role, to prefill and encode for other servers or have them do it."""
    block_size: Literal[4, 8, 16, 32, 64, 128, 256] | None = None
    """Tokens in one KV page. Default: chosen for the device."""

    max_engine_restarts: Annotated[int, Meta(ge=0)] | None = None
    """Restarts in a row of an engine that fails. Default: 5 in a server, and otherwise 0."""
    step_timeout: Annotated[float, Meta(ge=2, le=2**31)] | None = None
    """Seconds after which a step is taken to have hung. Default: 300, or 3600 on a CPU."""

    seed: int | None = None
    """Seeds the requests that bring no seed of their own."""
    profiler_config: dict[str, Any] = field(default_factory=dict)
    """A JSON object such as {"torch_profiler_dir": "traces"}, to trace the first steps."""
    deterministic: bool = False
    """Make tokens and logprobs bit-identical, whatever else is running. It is a little slower."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """Progress bars show at info and below."""
    log_format: Literal["text", "json"] = "text"
    """json makes each line of stderr an object, for a log collector."""

    @property
    def memory_for_each_rank(self) -> int | None:
        ranks = self.tensor_parallel_size * self.pipeline_parallel_size * self.data_parallel_size
        return self.max_memory_bytes and max(1, self.max_memory_bytes // ranks)
