"""Ties the switch to ComfyUI: its setting, its prompts and its cache. Each is found only if the host has loaded it."""

import functools
import inspect
import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...environment import setting
from ...log import logger, warn, warn_once
from .. import host
from .names import PROMPT_FLAG, ROUTE, SETTING, VARIABLE
from .vae_methods import VAEMethods

_ON, _OFF = ("1", "true", "yes", "on"), ("", "0", "false", "no", "off")


def _is_on_by_environment() -> bool:
    value = setting(VARIABLE).lower()
    if value not in _ON + _OFF:
        warn_once(f"{VARIABLE}={value} is ignored. Set it to 1 or 0.")
    return value in _ON


def _is_on_in_settings() -> bool:
    """A prompt does not say who queued it, so with --multi-user it is the default user's setting that counts."""
    path = Path(sys.modules["folder_paths"].get_user_directory(), "default", "comfy.settings.json")
    try:
        return json.loads(path.read_bytes()).get(SETTING) is True
    except FileNotFoundError:
        return False
    except (OSError, ValueError, AttributeError) as error:
        warn(f"Cannot read {path} ({error}), so the setting to accelerate every VAE counts as off for this prompt.")
        return False


def _decide_for_each_prompt(executor: Any, methods: VAEMethods) -> None:
    execute = executor.execute

    @functools.wraps(execute)
    def execute_switched(self: Any, prompt: Any, prompt_id: Any, *args: Any, **kwargs: Any) -> Any:
        extra_data = args[0] if args else kwargs.get("extra_data")
        is_asked = isinstance(extra_data, Mapping) and extra_data.get(PROMPT_FLAG) is True
        is_on = is_asked or _is_on_by_environment() or _is_on_in_settings()
        if is_on != methods.is_on:
            logger.info("[Tacit] %s", "Every VAE is accelerated." if is_on else "VAEs are back to stock.")
        methods.start_prompt(is_on)
        return execute(self, prompt, prompt_id, *args, **kwargs)

    executor.execute = execute_switched


def _takes_a_vae(prompt: Any, node_id: str) -> bool:
    classes = sys.modules["nodes"].NODE_CLASS_MAPPINGS
    for value in prompt.get_node(node_id)["inputs"].values():
        match value:
            case [str(source), int(output)] if prompt.has_node(source):
                types = getattr(classes.get(prompt.get_node(source)["class_type"]), "RETURN_TYPES", ())
                if list(types)[output : output + 1] == ["VAE"]:
                    return True
    return False


def _cache_results_apart(changes: Any, methods: VAEMethods) -> None:
    """Otherwise an unedited graph would not run again after the switch is moved."""
    get = getattr(changes, "get", None)
    if get is None or not inspect.iscoroutinefunction(get):
        return

    @functools.wraps(get)
    async def get_switched(self: Any, node_id: str) -> Any:
        fingerprint = await get(self, node_id)
        return [fingerprint, PROMPT_FLAG] if methods.is_on and _takes_a_vae(self.dynprompt, node_id) else fingerprint

    changes.get = get_switched


def _answer_clients(server: Any) -> None:
    from aiohttp import web

    async def state(_: web.Request) -> web.Response:
        return web.json_response({"environment": _is_on_by_environment(), "setting": _is_on_in_settings()})

    server.routes.get(f"/{ROUTE}")(state)


def install_switch() -> None:
    if (vae_class := getattr(sys.modules.get("comfy.sd"), "VAE", None)) is None:
        if _is_on_by_environment():
            warn(f"{VARIABLE} has no effect, since comfy.sd was not imported before this pack. Import it first.")
        return
    if hasattr(vae_class, "tacit_switch"):  # The pack is installed twice.
        return
    methods = vae_class.tacit_switch = VAEMethods(vae_class, _is_on_by_environment())
    if methods.is_on:
        logger.info("[Tacit] Every VAE is accelerated, as %s asks.", VARIABLE)
    if executor := host.prompt_executor_class():
        _decide_for_each_prompt(executor, methods)
        _cache_results_apart(getattr(sys.modules["execution"], "IsChangedCache", None), methods)
    if server := getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None):
        _answer_clients(server)
