"""With commit 0ad896e, it wrote this folder: a random model, unmerged adapters and results."""

import json
import pathlib
import tempfile

import numpy as np
from safetensors.numpy import save_file

from jax_megamoe.nnx import MoE

folder, rng = pathlib.Path(__file__).parent, np.random.default_rng(0)
config = {"model_type": "mixtral", "hidden_size": 16, "intermediate_size": 8}
config |= {"num_local_experts": 3, "num_experts_per_tok": 2, "num_hidden_layers": 2}
shapes = {"gate": (3, 16)}
for expert in range(3):
    shapes |= {f"experts.{expert}.w{n}": (16, 8) if n == 2 else (8, 16) for n in (1, 2, 3)}
tensors = {
    f"model.layers.{layer}.block_sparse_moe.{name}.weight": np.float32(rng.normal(0, 0.3, shape))
    for layer in range(2)
    for name, shape in shapes.items()
}
with tempfile.TemporaryDirectory() as source:
    pathlib.Path(source, "config.json").write_text(json.dumps(config))
    save_file(tensors, f"{source}/model.safetensors")
    stack = MoE.from_pretrained(source, range(2), quantize=False, lora_rank=2, lora_alpha=6)
    for b in (stack.gate_lora_b, stack.up_lora_b, stack.down_lora_b):
        b[...] = np.float32(rng.normal(0, 0.1, b.shape))
    stack.save_pretrained(folder, source, range(2), merge=False)
x = np.float32(rng.normal(0, 1, (5, 16)))
np.save(folder / "results.npy", [stack(x, layer=0), stack(x, layer=1), x])
