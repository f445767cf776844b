"""Which models and settings go with `enable_lora`."""

from headrace.config.engine import EngineConfig
from headrace.errors import StartupError
from headrace.layers.latent import LatentAttention
from headrace.layers.linear import Linear
from headrace.layers.lora import Bank
from headrace.models.extensions import Extensions
from headrace.ops.contracts import Ops
from headrace.ops.mesh import Mesh
from headrace.protocol.lora import Adaptable


def open_bank(config: EngineConfig, ops: Ops, extensions: Extensions, pools: bool) -> Bank | None:
    """For the model's layers to list their sites in, if there is to be LoRA."""
    if not config.enable_lora:
        return None
    if (config.max_cpu_loras or config.max_loras) < config.max_loras:
        raise StartupError(f"max_cpu_loras must be at least max_loras, {config.max_loras}.")
    replaced = any(issubclass(layer, Linear | LatentAttention) for layer in extensions.layers)
    obstacles = {
        "compile": config.compile,
        "a pooling or speech model": pools,
        "a plugin that replaces linear layers": replaced,
    }
    for what in filter(obstacles.get, obstacles):
        raise StartupError(f"enable_lora does not work with {what}. Leave it out.")
    return Bank(ops, config.lora_target_modules)


def check_sites(config: EngineConfig, bank: Bank | None, mesh: Mesh) -> Bank | None:
    """Once the model is built."""
    if bank is None:
        return None
    stages = mesh.exchange(bank.adaptable, list[Adaptable])
    bank.elsewhere = [matrix for stage in stages for matrix in stage]
    names = [f".{matrix.name}" for matrix in bank.adaptable]
    for end in config.lora_target_modules:
        if not any(name.endswith(f".{end}") for name in names):
            raise StartupError(f"lora_target_modules holds {end}, and no such layer can take LoRA.")
    if not names:
        raise StartupError("No layer of this model can take a LoRA adapter. Leave enable_lora out.")
    return bank
