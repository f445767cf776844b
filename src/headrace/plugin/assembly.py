"""Joins the settings and the installed plugins into the platform that an engine runs on."""

import logging
from dataclasses import replace
from typing import Any, NamedTuple

from headrace.config.engine import EngineConfig
from headrace.errors import StartupError
from headrace.models.extensions import Extensions
from headrace.ops.contracts import Ops
from headrace.platforms import device_name, select_platform
from headrace.platforms.base import Platform
from headrace.platforms.invariance import make_guard
from headrace.platforms.invariance.guard import refusal
from headrace.plugin.discovery import blame, installed_plugins
from headrace.plugin.record import Plugin

logger = logging.getLogger(__name__)


class Assembly(NamedTuple):
    config: EngineConfig  # with `device` and `compile` settled
    platform: Platform
    extensions: Extensions


class Offer(NamedTuple):
    label: str  # of the plugin that makes it
    value: Any


def assemble(config: EngineConfig) -> Assembly:
    plugins = installed_plugins()
    if plugins:
        logger.info("Plugins: %s", ", ".join(plugins))
    device, platform = _open_platform(config, _offers(plugins, "platforms"))
    config = replace(config, device=device, compile=config.compile or platform.compiled_only)
    platform.page_size = config.block_size or platform.page_size

    tuned = {
        label: plugin
        for label, plugin in plugins.items()
        if config.kernels == "auto" and _is_for(plugin, device, config)
    }
    if plugins or config.compile or config.enforce_eager:
        platform.records_steps = False  # a recording sees only PyTorch's ops and our own kernels
    if config.kernels == "reference":
        platform.ops, platform.records_graphs = Ops(), False  # the references read from the device
    for name, offer in _offers(tuned, "ops").items():
        setattr(platform.ops, name, offer.value)
    if config.deterministic:
        for label, plugin in plugins.items():
            replaces = label in tuned and (plugin.ops or plugin.layers or plugin.flat_models)
            if replaces or plugin.models or device in plugin.platforms:
                raise refusal(f"the plugin {label}, whose arithmetic it cannot vouch for")
        platform.guard = make_guard(config, platform)
    if config.compile:
        from headrace.ops.opaque import OpaqueOps

        platform.ops = OpaqueOps(platform.ops)

    extensions = Extensions(
        layers={old: offer.value for old, offer in _offers(tuned, "layers").items()},
        flat_models=_makers(_offers(tuned, "flat_models")),
        models=_makers(_offers(plugins, "models")),
    )
    return Assembly(config, platform, extensions)


def _is_for(plugin: Plugin, device: str, config: EngineConfig) -> bool:
    return plugin.device is None or device_name(replace(config, device=plugin.device)) == device


def _open_platform(config: EngineConfig, added: dict[str, Offer]) -> tuple[str, Platform]:
    name = (config.device == "auto" and _detected(added)) or device_name(config)
    if name not in added:
        return name, select_platform(config, added)
    with blame(added[name].label):
        platform = added[name].value(config)
        for attribute in Platform.__annotations__:
            getattr(platform, attribute)  # missed now, while it is clear whose it is
    return name, platform


def _detected(added: dict[str, Offer]) -> str | None:
    for name, (label, platform) in added.items():
        with blame(label):
            if platform.detect():
                return name
    return None


def _offers(plugins: dict[str, Plugin], field: str) -> dict[Any, Offer]:
    """One field of all plugins. The order of installation must not decide between two."""
    offers: dict[Any, Offer] = {}
    for label, plugin in plugins.items():
        for key, value in getattr(plugin, field).items():
            if key in offers:
                raise StartupError(
                    f"Plugins {offers[key].label} and {label} both have "
                    f"{getattr(key, '__name__', key)} among their {field}. Uninstall one."
                )
            offers[key] = Offer(label, value)
    return offers


def _makers(offers: dict[str, Offer]) -> dict[str, Any]:
    return {name: blame(label)(maker) for name, (label, maker) in offers.items()}
