"""The examples as a user runs them, and their decoder against transformers'."""

import functools
import pathlib
import re
import subprocess
import sys

import generate
import granite
import jax
import numpy as np
import pytest
import tokenizers
from support import tiny_models as tiny
from support.hlo import Program
from support.implementations import make_mesh
from support.tolerance import assert_tokens_close

from jax_megamoe.layers.moe import experts as experts_part
from jax_megamoe.runtime import choice

SETTINGS = {
    # Distilling halves this, and a router that picks one expert gets no gradient from its weight.
    "num_experts_per_tok": 4,
    "embedding_multiplier": 0.5,
    "attention_multiplier": 1.0,  # Much flatter attention repeats one token for ever.
    "residual_multiplier": 0.7,
    "logits_scaling": 2.0,
}
TOKENS = np.arange(3, 60, 5, dtype=np.int32)


def run(script, *arguments):
    path = pathlib.Path(granite.__file__).with_name(script)
    command = [sys.executable, path, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=1800)


def output(script, *arguments):
    result = run(script, *arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A tiny Granite, whose tokens are characters."""
    folder = tmp_path_factory.mktemp("granite")
    tiny.build("granitemoe", **SETTINGS).save_pretrained(folder)
    vocabulary = {chr(ord("A") + token): token for token in range(tiny.VOCABULARY)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"chat_template": "{{ messages[0].content }}"}')
    return folder


def test_the_capital_of_france_is_paris(checkpoint):
    text = output("generate.py", "What is the capital of France?", "--max-tokens", 12)
    assert "Paris" in text
    assert f'implementation="{choice.default_platform()}"' in text
    assert re.search(r"decoded 11 tokens at [\d.]+ tokens/s", text)


@pytest.mark.long
def test_the_capital_of_france_is_paris_on_four_ranks(checkpoint):
    text = output("generate.py", "--max-tokens", 12, "--expert-parallel", 4)
    assert "Paris" in text and " on 4 x " in text


@pytest.mark.long
@pytest.mark.parametrize("format", ["bf16", "mxfp4", "int4", "int8"])
def test_the_capital_of_france_is_paris_in_each_format(checkpoint, format):
    assert "Paris" in output("generate.py", "--max-tokens", 12, "--format", format)


def run_here(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["generate.py", *map(str, arguments)])
    generate.main()


@pytest.mark.parametrize(
    ("format", "rows", "weights"),
    [
        ("bf16", None, "bfloat16"),
        ("fp8", "bf16", "float8_e4m3fn"),
        ("mxfp4", "e4m3", "float4_e2m1fn"),
        ("int4", None, "int4"),
        ("int8", "f16", "int8"),
    ],
)
def test_the_flags_choose_the_format(folder, monkeypatch, capsys, format, rows, weights):
    calls, mega_moe = set(), granite.mm.mega_moe

    def record(x, ids, topk_weights, experts, *, compute_dtype, **options):
        calls.add((experts.gate.dtype.name, compute_dtype))
        return mega_moe(x, ids, topk_weights, experts, compute_dtype=compute_dtype, **options)

    monkeypatch.setattr(experts_part, "mega_moe", record)
    flags = ["--format", format, *(["--rows", rows] if rows else [])]
    run_here(monkeypatch, "A", "--model", folder, "--max-tokens", 2, *flags)
    is_in_bytes = format == "int4" and jax.default_backend() == "cpu"
    assert calls == {(weights, generate.ROWS[rows or ("int8" if is_in_bytes else "bf16")])}
    assert f'implementation="{choice.default_platform()}"' in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--format", "int4", "--rows", "e4m3"], "compute_dtype must be .* int4 .* float8_e4m3fn"),
        (["--implementation", "fastest"], "implementation must be .* 'fastest'"),
        (["--rows", "f32", "--implementation", "interpret"], '"interpret" cannot run'),
    ],
)
def test_flags_that_cannot_work_fail_before_loading(folder, monkeypatch, flags, message):
    monkeypatch.delattr(granite, "load")
    with pytest.raises(SystemExit, match=message):
        run_here(monkeypatch, "--model", folder, *flags)


def test_the_examples_import_only_public_names():
    scripts = pathlib.Path(granite.__file__).parent.glob("*.py")
    text = "\n".join(script.read_text() for script in scripts)
    modules = set(re.findall(r"(?:from|import) jax_megamoe\.([\w.]+)", text))
    assert {"checkpoints"} <= modules <= {"checkpoints", "linen", "nnx"}


def test_a_wrong_folder_is_a_one_line_error(tmp_path):
    result = run("generate.py", "--model", tmp_path)
    assert result.returncode == 1
    assert result.stderr.endswith(f"error: {tmp_path / 'config.json'} is missing\n")


def test_the_decoder_matches_transformers(folder):
    model = granite.load(folder, fp8_experts=False, round_dense=False)
    theirs = tiny.build("granitemoe", **SETTINGS)(tiny.torch.from_numpy(TOKENS)[None].long())
    with jax.default_matmul_precision("highest"):
        assert_tokens_close(granite.logits(model, TOKENS), theirs.logits[0], (1e-4, 1e-4))


def test_a_long_text_is_attended_to_in_parts():
    q, k, v = np.random.default_rng(0).standard_normal((3, 300, 2, 8), np.float32)
    with jax.default_matmul_precision("highest"):
        whole = jax.nn.dot_product_attention(q, k, v, scale=1, is_causal=True)
        ours = granite._attend(q.swapaxes(0, 1)[:, None], k.swapaxes(0, 1), v.swapaxes(0, 1))
    np.testing.assert_allclose(ours[:, 0].swapaxes(0, 1), whole, atol=1e-5)


def test_a_step_copies_neither_a_layers_weights_nor_the_cache(folder):
    with jax.default_device(jax.devices("cpu")[0]):
        model = granite.load(folder, format="int4", compute_dtype=np.int8)
        cache = granite.empty_cache(model, 1 << 12)
        compiled = granite._decode.lower(model, cache, TOKENS[:1], 5).compile()
    program = Program(compiled)
    written = {array.dtype for array in program.arrays_written(at_least=1 << 12)}
    assert not written & {"s4", "s8"}
    assert compiled.memory_analysis().temp_size_in_bytes < cache.keys.nbytes


def test_decoding_from_the_cache_on_four_ranks_matches_reading_the_whole_text(folder):
    mesh = make_mesh("cpu", (4,), (granite.EXPERT_AXIS,))
    load = functools.partial(granite.load, folder, fp8_experts=False, round_dense=False)
    answer = list(granite.generate(load(mesh=mesh), TOKENS, 6))
    logits = granite.logits(load(), np.append(TOKENS, answer))
    assert np.argmax(logits, axis=-1)[len(TOKENS) - 1 : -1].tolist() == answer
    assert len(set(answer)) > 1


def held_out_losses(*arguments):
    losses = re.search(r"([\d.]+) before, ([\d.]+) after", output("finetune.py", *arguments))
    return map(float, losses.groups())


@pytest.mark.parametrize(
    "flags", [(), pytest.param(("--devices", 2, "--format", "int4"), marks=pytest.mark.long)]
)
def test_tuned_adapters_teach_a_tiny_model_its_text(folder, tmp_path, monkeypatch, capsys, flags):
    (text := tmp_path / "text").write_text("DEFGH" * 20)
    short = ("--steps", 12, "--batch", 16, "--held-out", 20, "--learning-rate", 1e-2, *flags)
    before, after = held_out_losses("--model", folder, "--text", text, "--output", tmp_path, *short)
    assert after < 0.7 * before
    run_here(monkeypatch, "DEF", "--model", folder, "--max-tokens", 4, "--adapters", tmp_path)
    printed = capsys.readouterr().out
    assert "G H D E" in printed
    assert f"experts in {flags[-1] if flags else 'fp8'}, rows in bf16" in printed
    assert "holds earlier results" in run("finetune.py", "--output", tmp_path).stderr


@pytest.mark.long
def test_tuned_adapters_lower_the_real_models_loss(checkpoint, tmp_path):
    short = ("--steps", 6, "--batch", 128, "--held-out", 256)
    before, after = held_out_losses("--output", tmp_path, *short)
    assert after < before
    assert "Paris" in output("generate.py", "--max-tokens", 12, "--adapters", tmp_path)


@pytest.mark.long
def test_distilling_lowers_the_loss_of_a_tiny_layer(folder):
    options = ("--layer", 0, "--steps", 8, "--batch", 32, "--devices", 2, "--learning-rate", 1e-4)
    losses = re.findall(r"loss ([\d.]+)", output("distill.py", "--model", folder, *options))
    assert float(losses[7]) < 0.95 * float(losses[0])  # the eighth step has the first one's batch


@pytest.mark.long
def test_distilling_lowers_the_loss_of_a_real_layer(checkpoint):
    errors = re.search(r"([\d.]+) before, ([\d.]+) after", output("distill.py"))
    before, after = map(float, errors.groups())
    assert after < 0.8 * before
