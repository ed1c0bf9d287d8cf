"""A real model on loopback: SmolLM2-360M-Instruct, served by llama.cpp.

`python -m tests.support.llama` downloads and converts it ahead of the tests.
"""

import json
import os
import socket
import subprocess
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx2
import pytest
from filelock import FileLock

from tests.support import machine

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
# The model's own template knows no tools. This is ChatML with the tags that it was taught to call them by.
TEMPLATE = Path(__file__).with_name("llama_template.jinja")


@dataclass
class Llama:
    url: str
    log: Path

    @property
    def base_url(self):
        return f"{self.url}/v1"

    def post(self, path, **body):
        return httpx2.post(self.url + path, json=body, timeout=200, trust_env=False).raise_for_status().json()

    def text_of(self, token_ids):
        return self.post("/detokenize", tokens=token_ids)["content"]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("llama") / "server.log") as server:
        yield server


@contextmanager
def serve(log, context=2048):
    program = machine.require_program("llama-server")
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        port = reserved.getsockname()[1]
    command = [program, "--model", model_file(), "--chat-template-file", TEMPLATE, "--jinja", "--offline"]
    command += ["--host", "127.0.0.1", "--port", port, "--threads", 1, "--parallel", 1, "--ctx-size", context]
    with log.open("w") as output:
        process = subprocess.Popen([*map(str, command), "--no-warmup"], stdout=output, stderr=output)
    try:
        server = Llama(f"http://127.0.0.1:{port}", log)
        while not _is_up(server):
            assert process.poll() is None, log.read_text()
            time.sleep(0.1)
        yield server
    finally:
        process.kill()
        process.wait()


def _is_up(server):
    try:
        return httpx2.get(f"{server.url}/health", trust_env=False).is_success
    except httpx2.TransportError:
        return False


def model_file():
    path = machine.CACHE / "smollm2-360m-instruct-q8_0.gguf"
    with FileLock(machine.CACHE / "llama.lock"):
        if not path.exists():
            machine.require_module("gguf")
            machine.require_module("huggingface_hub")
            from huggingface_hub import snapshot_download

            folder = Path(
                snapshot_download(MODEL, allow_patterns=["config.json", "tokenizer.json", "model.*"])
            )
            _convert(folder, draft := path.with_suffix(".part"))
            os.replace(draft, path)
    return path


def _convert(folder, path):
    """llama.cpp's own converter needs torch."""
    import gguf

    config = json.loads((folder / "config.json").read_text())
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])

    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary, special = (
        tokenizer["model"]["vocab"],
        {token["content"] for token in tokenizer["added_tokens"]},
    )
    tokens = sorted(vocabulary, key=vocabulary.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if t in special else gguf.TokenType.NORMAL for t in tokens]
    )
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for name, tensor in gguf.utility.SafetensorsLocal(folder / "model.safetensors").tensors.items():
        weights = gguf.dequantize(tensor.mmap_bytes(), gguf.GGMLQuantizationType[tensor.dtype])
        weights = weights.reshape(tensor.shape)
        if count := heads.get(name.split(".")[-2]):  # llama.cpp rotates neighbours, and transformers halves.
            weights = weights.reshape(count, 2, -1, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
        kind = gguf.GGMLQuantizationType.Q8_0 if weights.ndim == 2 else gguf.GGMLQuantizationType.F32
        writer.add_tensor(names.get_name(name, [".weight"]), gguf.quantize(weights, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    print(model_file())
