"""The settings that move cached work off a device: `kv_offloading_size`, `kv_transfer_config`."""

import os
from typing import Annotated, Literal

from msgspec import Meta, Struct

from headrace.config.checking import Invalid, build_record, refuse_unknown
from headrace.config.engine import EngineConfig, Positive
from headrace.errors import StartupError

SECRET = "HEADRACE_KV_SECRET"  # not a setting, since those show in command lines and logs
LEAST_SECRET_BYTES = 16
PRODUCER_KEYS = ("kv_ip", "kv_port")
CONSUMER_KEYS = ("prefill_peers", "encode_peers", "min_tokens", "timeout")


class KVTransfer(Struct, frozen=True, kw_only=True):
    kv_role: Literal["kv_producer", "kv_consumer", "kv_both"]
    kv_ip: Annotated[str, Meta(min_length=1)] = "127.0.0.1"
    kv_port: Annotated[int, Meta(ge=0, le=65535)] = 14579
    prefill_peers: list[str] = []
    encode_peers: list[str] = []
    min_tokens: Positive = 256
    timeout: Annotated[float, Meta(gt=0, le=3600)] = 30.0

    @property
    def produces(self) -> bool:
        return self.kv_role != "kv_consumer"

    @property
    def consumes(self) -> bool:
        return self.kv_role != "kv_producer"


def transfer_setting(config: EngineConfig) -> str | None:
    """The name of a setting that calls for connectors, if there is one."""
    if config.kv_transfer_config:
        return "kv_transfer_config"
    return "kv_offloading_size" if config.kv_offloading_size else None


def check_transfer(config: EngineConfig) -> None:
    """Refuse what can be refused before the model is loaded."""
    if not (name := transfer_setting(config)):
        return
    if not config.enable_prefix_caching:
        raise StartupError(f"{name} needs enable_prefix_caching. Turn that on, or leave it out.")
    if not (settings := read_transfer(config)):
        return
    ranks = config.tensor_parallel_size * config.pipeline_parallel_size
    if settings.encode_peers and (ranks > 1 or config.distributed_executor_backend):
        raise StartupError(
            "kv_transfer_config: encode_peers does not work with tensor_parallel_size, "
            "pipeline_parallel_size or distributed_executor_backend. Leave one of them out."
        )
    read_secret()


def read_transfer(config: EngineConfig) -> KVTransfer | None:
    """The checked entries of `kv_transfer_config`, if it has any."""
    if not (given := config.kv_transfer_config):
        return None
    refuse_unknown(given, KVTransfer.__struct_fields__, "kv_transfer_config key")
    if "kv_role" not in given:
        raise StartupError("kv_transfer_config needs kv_role: kv_producer, kv_consumer or kv_both.")
    try:
        settings = build_record(KVTransfer, given)
    except Invalid as error:
        raise StartupError(f"kv_transfer_config: {error}") from None
    for keys, apply in (PRODUCER_KEYS, settings.produces), (CONSUMER_KEYS, settings.consumes):
        if foreign := [key for key in keys if key in given and not apply]:
            raise StartupError(
                f"kv_transfer_config: a {settings.kv_role} has no use for {foreign[0]}. "
                "Leave it out, or set kv_role to kv_both."
            )
    peers = settings.prefill_peers + settings.encode_peers
    if settings.consumes and not peers:
        raise StartupError(
            f"kv_transfer_config: a {settings.kv_role} needs prefill_peers or encode_peers."
        )
    for address in peers:
        split_address(address)
    return settings


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or not 0 < int(port[:6]) < 2**16:
        raise StartupError(f"kv_transfer_config: the peer {address!r} is not a host:port.")
    return host.strip("[]"), int(port)


def read_secret() -> bytes:
    if len(secret := os.fsencode(os.environ.get(SECRET, ""))) < LEAST_SECRET_BYTES:
        raise StartupError(
            f"kv_transfer_config needs a secret of at least {LEAST_SECRET_BYTES} characters in "
            f"{SECRET}, the same for all peers. `openssl rand -hex 32` makes one."
        )
    return secret
