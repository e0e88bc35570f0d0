"""The tables of model types in docs/reference/families.md. Run this file to rewrite them."""

import pathlib
import re
from collections import defaultdict

import jax_megamoe as mm
from jax_megamoe.checkpoints import FAMILIES
from jax_megamoe.checkpoints.families import LEFT_OUT

# Only what a config.json must have, so that every other key has the family's default.
_WIDTHS = """hidden_size intermediate_size moe_intermediate_size expert_ffn_hidden_size
    shared_expert_intermediate_size moe_shared_expert_intermediate_size share_expert_dim"""
_SIZES = dict.fromkeys(_WIDTHS.split(), 64) | {
    "num_experts": 64,
    "num_experts_per_tok": 2,
    "ffn_config": {"ffn_hidden_size": 64, "moe_num_experts": 64},
}


def _listed(phrases):
    return ", ".join(phrase for phrase, applies in phrases.items() if applies)


def _routing(block):
    if block.sparsemixer_eps is not None:
        return "SparseMixer"
    return _listed(
        {
            block.score.replace("_", " "): True,
            "renormalised": block.renormalize,
            "biased logits": block.use_router_bias,
            "choice bias": block.use_choice_bias and block.choose_by == "scores",
            "choice bias on the logits": block.choose_by == "logits",
            "groups": block.num_groups > 1,
            "learned scale": block.use_expert_scale or block.use_global_scale,
            "identity experts": block.identity_experts,
            "weighs the input": block.weigh_inputs,
        }
    )


def _experts(block):
    activation = block.activation
    clamped = isinstance(activation, mm.SwiGLU) and activation.limit
    return _listed(
        {
            "clamped " * bool(clamped) + type(activation).__name__: True,
            "no gate": not block.gated,
            "biases": block.use_bias,
            "shared": block.shared_intermediate and not block.shared_weighting,
            "weighted shared": block.shared_weighting,
            "output bias": block.use_output_bias,
            "norms": block.norms,
        }
    )


def _table(header, rows):
    types_of = defaultdict(list)
    for model_type, cells in sorted(rows.items()):
        types_of[cells].append(f"`{model_type}`")
    lines = [" | ".join([", ".join(types), *cells]) for cells, types in sorted(types_of.items())]
    rule = "|---" * len(header) + "|"
    return "\n".join([f"| {' | '.join(header)} |", rule, *(f"| {line} |" for line in lines)])


def tables():
    blocks = {name: family.describe(_SIZES, name, 0) for name, family in FAMILIES.items()}
    loaded = {name: (_routing(block), _experts(block)) for name, block in blocks.items()}
    return [
        _table(["`model_type`", "Routing", "Experts"], loaded),
        _table(["Refused", "It would need"], {name: (need,) for name, need in LEFT_OUT.items()}),
    ]


if __name__ == "__main__":
    path = pathlib.Path(__file__).parents[2] / "docs/reference/families.md"
    page = path.read_text()
    for table in tables():
        header = re.escape(table.partition("\n")[0])
        page = re.sub(rf"{header}(\n\|.*)*", table, page)
    path.write_text(page)
