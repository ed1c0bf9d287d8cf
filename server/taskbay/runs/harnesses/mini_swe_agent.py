"""mini-swe-agent, with its own `mini.yaml`."""

import json
import shlex
from typing import Any

import yaml

from taskbay.runs.harnesses.base import LONG_WAIT_MS, Harness, Launch, Turn
from taskbay.runs.harnesses.packages import SITE_PACKAGES, Pypi
from taskbay.runs.harnesses.platforms import Platform

# LiteLLM points this variable at its own files. Commands get the image's value, or tiktoken's default.
_TIKTOKEN = '--config="environment.env.TIKTOKEN_CACHE_DIR=${TIKTOKEN_CACHE_DIR-/tmp/data-gym-cache}"'


def _packages(version: str, platform: Platform) -> list[Pypi]:
    if platform.cpu not in ("x86_64", "aarch64") or platform.libc != "glibc":
        return []
    return [Pypi("mini-swe-agent", version, platform.cpu, "python")]


def _launch(turn: Turn) -> Launch:
    endpoint = {"api_base": f"{turn.gateway_url}/v1", "api_key": turn.token, "timeout": LONG_WAIT_MS // 1000}
    config: dict[str, Any] = {
        "run": {"task": turn.prompt},
        "model": {
            "model_name": f"openai/{turn.model}",
            "model_kwargs": endpoint,
            "cost_tracking": "ignore_errors",
        },
    }
    if turn.system_prompt:  # As a string literal, so that nothing in it is taken for Jinja.
        config["agent"] = {
            "system_template": "{{ " + json.dumps(turn.system_prompt, ensure_ascii=False) + " }}"
        }
    python = f"{turn.installed}/python"
    # With -I, neither the image's variables nor the repository's modules reach this Python.
    words = [f"{python}/bin/python", "-I", "-X", "utf8", "-m", "minisweagent.run.mini"]
    words += ["--yolo", "--exit-immediately", "--cost-limit=0"]
    # By its bare name, one in the repository would come first.
    words.append(f"--config={python}/{SITE_PACKAGES}/minisweagent/config/mini.yaml")
    words.append(f"--config={turn.folder}/task.yaml")
    variables = {
        "MSWEA_CONFIGURED": "true",
        "MSWEA_GLOBAL_CONFIG_DIR": turn.folder,
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",  # Or it downloads prices.
        "LITELLM_MODE": "PRODUCTION",  # Or it looks for a .env file.
    }
    return Launch(
        f"exec {shlex.join(words)} {_TIKTOKEN} </dev/null", variables, {"task.yaml": yaml.safe_dump(config)}
    )


HARNESS = Harness("2.4.6", _packages, _launch, has_mcp_client=False)
