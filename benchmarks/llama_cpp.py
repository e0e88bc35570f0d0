"""llama.cpp as a peer: its rounding, a Granite-MoE checkpoint as GGUF, and one timed answer."""

import pathlib
import re
import shutil
import subprocess
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

import jax_megamoe as mm
from benchmarks import host
from benchmarks.harness import Missing, Timed
from jax_megamoe.checkpoints import Checkpoint

PROGRAM = "llama-completion"


def require_program() -> None:
    if not shutil.which(PROGRAM):
        raise Missing(f"{PROGRAM} is not on PATH; conda-forge has it in the package llama.cpp")


def complete(model: pathlib.Path, prompt: str, num_tokens: int) -> Timed:
    """The likeliest continuation, and llama.cpp's own figure for the seconds of a decoding step."""
    run = _run(model, prompt, num_tokens)
    milliseconds = _find(r"(?<!prompt) eval time =.*\(\s*([\d.]+) ms per token", run.stderr)
    return Timed(run.stdout, float(milliseconds) / 1e3)


def read(model: pathlib.Path, prompt: str, num_tokens: int) -> Timed:
    """The likeliest next token, and its own figure for the seconds that the prompt took."""
    run = _run(model, prompt, 1)
    milliseconds = _find(rf"prompt eval time =\s*([\d.]+) ms /\s*{num_tokens} tokens", run.stderr)
    return Timed(run.stdout, float(milliseconds) / 1e3)


def features(model: pathlib.Path) -> list[str]:
    """What this build was compiled to use, which changes its speed severalfold."""
    return re.findall(
        r"(\w+) = 1 \|", _find(r"system_info:.*CPU :(.*)", _run(model, ".", 1).stderr)
    )


def _run(model: pathlib.Path, prompt: str, num_tokens: int) -> subprocess.CompletedProcess[str]:
    options = {"model": model, "prompt": prompt, "predict": num_tokens, "threads": host.CORES}
    options |= {"ctx-size": 1024, "temp": 0, "device": "none"}
    command = [PROGRAM, "--no-conversation", "--no-display-prompt", "--ignore-eos"]
    command += [word for name, value in options.items() for word in (f"--{name}", str(value))]
    return subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, encoding="utf-8", timeout=600
    )


def _find(pattern: str, log: str) -> str:
    if match := re.search(pattern, log):
        return match[1]
    raise Missing(f"{PROGRAM} failed, or its log has changed. It ends: {log[-300:]!r}")


def q4_0(matrix: Any) -> mm.QArray:
    """`matrix` as llama.cpp rounds it to Q4_0: int4 in groups of 32, with float16 scales."""
    import gguf

    packed = gguf.quantize(np.asarray(matrix, np.float32), gguf.GGMLQuantizationType.Q4_0)
    groups = packed.reshape(*matrix.shape[:-1], -1, 18)
    # Two bytes of scale come first. Each other byte holds code i and, above it, code i + 16.
    scale, pairs = groups[..., :2].copy().view(np.float16)[..., 0], groups[..., 2:]
    codes = np.concatenate([pairs & 0xF, pairs >> 4], axis=-1).view(np.int8) - 8
    return mm.QArray(codes.reshape(matrix.shape).astype(jnp.int4), scale, block=(1, 32))


def write_gguf(checkpoint: Checkpoint, path: pathlib.Path, kind: str) -> None:
    """All matrices go to `kind`, such as Q8_0. Norms and routers stay in float32, as is usual."""
    import gguf

    writer, qtype = gguf.GGUFWriter(path, "granitemoe"), gguf.GGMLQuantizationType[kind]
    _add_settings(writer, checkpoint.config)
    _add_vocabulary(writer, checkpoint)
    for name, tensor in _tensors(checkpoint):
        tensor = tensor.astype(np.float32)
        if tensor.ndim == 1 or name.endswith("ffn_gate_inp"):
            writer.add_tensor(f"{name}.weight", tensor)
        else:
            writer.add_tensor(f"{name}.weight", gguf.quantize(tensor, qtype), raw_dtype=qtype)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_settings(writer: Any, config: dict[str, Any]) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_expert_count(config["num_local_experts"])
    writer.add_expert_used_count(config["num_experts_per_tok"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_attention_scale(config["attention_multiplier"])
    writer.add_embedding_scale(config["embedding_multiplier"])
    writer.add_residual_scale(config["residual_multiplier"])
    writer.add_logit_scale(config["logits_scaling"])


def _add_vocabulary(writer: Any, checkpoint: Checkpoint) -> None:
    from gguf import TokenType

    tokenizer = checkpoint.read_json("tokenizer.json")
    special = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    ids = tokenizer["model"]["vocab"] | special
    tokens = sorted(ids, key=ids.get)
    merges = tokenizer["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("refact")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [TokenType.CONTROL if t in special else TokenType.NORMAL for t in tokens]
    )
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_bos_token_id(checkpoint.config["bos_token_id"])
    writer.add_eos_token_id(checkpoint.config["eos_token_id"])
    writer.add_add_bos_token(False)


def _tensors(checkpoint: Checkpoint) -> Iterator[tuple[str, np.ndarray]]:
    yield "token_embd", checkpoint["model.embed_tokens.weight"]
    yield "output_norm", checkpoint["model.norm.weight"]
    for layer in range(checkpoint.config["num_hidden_layers"]):
        for name, tensor in _layer_tensors(checkpoint, layer).items():
            yield f"blk.{layer}.{name}", tensor


def _layer_tensors(checkpoint: Checkpoint, layer: int) -> dict[str, np.ndarray]:
    def read(name: str) -> np.ndarray:
        return checkpoint[f"model.layers.{layer}.{name}.weight"]

    def rotary(matrix: np.ndarray) -> np.ndarray:
        # llama.cpp rotates neighbouring channels of a head; the checkpoint pairs its two halves.
        hidden = matrix.shape[1]
        half = hidden // checkpoint.config["num_attention_heads"] // 2
        return matrix.reshape(-1, 2, half, hidden).swapaxes(1, 2).reshape(matrix.shape)

    gate, up = np.split(read("block_sparse_moe.input_linear"), 2, axis=1)
    return {
        "attn_norm": read("input_layernorm"),
        "attn_q": rotary(read("self_attn.q_proj")),
        "attn_k": rotary(read("self_attn.k_proj")),
        "attn_v": read("self_attn.v_proj"),
        "attn_output": read("self_attn.o_proj"),
        "ffn_norm": read("post_attention_layernorm"),
        "ffn_gate_inp": read("block_sparse_moe.router.layer"),
        "ffn_gate_exps": gate,
        "ffn_up_exps": up,
        "ffn_down_exps": read("block_sparse_moe.output_linear"),
    }
