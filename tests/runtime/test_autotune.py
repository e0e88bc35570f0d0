"""mm.autotune and its file, on the interpreter. A scripted clock stands in for a card's."""

import concurrent.futures
import dataclasses
import functools
import json
import multiprocessing
import pathlib
import re
import tomllib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.moe_formats import FORMS
from support.tolerance import assert_same_bits

import jax_megamoe as mm
from jax_megamoe import autotuning
from jax_megamoe.runtime import choice, tuning_file
from jax_megamoe.runtime.kernel_call import KernelCall, chosen_by
from jax_megamoe.runtime.tuning import Tuning, tuned
from jax_megamoe.version import __version__

X, W = np.ones((8, 64), jnp.bfloat16), np.ones((64, 64), jnp.bfloat16)
product = functools.partial(mm.matmul, implementation="interpret")


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("MEGAMOE_CACHE", str(tmp_path / "new"))
    monkeypatch.setattr(choice, "_warned_of", set())
    monkeypatch.setattr(autotuning, "_MOST_COPIES", 2)
    monkeypatch.setattr(jax, "clear_caches", lambda: None)  # Other tests would compile again.
    return tmp_path / "new" / "tuning.json"


@pytest.fixture
def prefer(monkeypatch):
    """Makes a program twice as fast for each of some fields that its calls are lowered with."""

    def script(**fields):
        compiled = autotuning._Program.compiled

        def timed(program, chooser):
            seen = []
            run = compiled(program, lambda call: seen.append(chooser(call)) or seen[-1])
            run.seconds = 0.5 ** len(fields.items() & dataclasses.asdict(seen[0]).items())
            return run

        monkeypatch.setattr(autotuning._Program, "compiled", timed)
        monkeypatch.setattr(autotuning, "_seconds", lambda run, burst: run.seconds)

    return script


def lowered_with(function, *args):
    text = jax.jit(lambda *args: function(*args)).lower(*args).as_text()
    return re.search(r'variant = "(\w+)"', text)[1], int(re.search(r"band = (\d+)", text)[1])


def test_the_fastest_is_chosen_printed_and_used_later(prefer, capsys):
    prefer(variant="medium", band=4)
    assert lowered_with(product, X, W) == ("small", 0)
    (chosen,) = mm.autotune(mm.matmul, X, W, implementation="interpret").values()
    assert chosen == {"band": 4, "variant": "medium"}
    printed = capsys.readouterr()
    assert (
        "'medium'}, 4.00x as fast" in printed.out and "trying {'variant': 'large'}" in printed.err
    )
    assert lowered_with(product, X, W) == ("medium", 4)
    assert lowered_with(product, X[:4], W) == ("small", 0)
    with tuned(variant="large"):
        assert lowered_with(product, X, W) == ("large", 0)


def test_a_choice_that_won_by_noise_is_not_kept(file, monkeypatch, capsys):
    gains = iter([1.5])  # Every later measurement finds the candidate slower.
    monkeypatch.setattr(autotuning, "_speedup", lambda before, after: next(gains, 0.8))
    monkeypatch.setitem(autotuning._SETTINGS, "matmul", {})
    assert list(mm.autotune(product, X, W).values()) == [{}]
    assert "the default stays" in capsys.readouterr().out
    assert list(json.loads(file.read_text())[__version__]["interpret"].values()) == [{}]


def test_the_layer_on_the_real_clock(file, monkeypatch):
    monkeypatch.setattr(autotuning, "_ROUNDS", 1)
    monkeypatch.setitem(autotuning._SETTINGS, "moe", {"routing": ("unsorted", "sorted")})
    case = FORMS["int8"].case(17, 64, 64, 1, 1)  # Too many tokens to leave unsorted.
    layer = functools.partial(mm.mega_moe, implementation="interpret")
    before = layer(*case.args)
    (key,) = mm.autotune(layer, *case.args)
    assert key.startswith("moe x=bfloat16[17,64]") and "gate=int8[1,64,64]" in key
    assert list(json.loads(file.read_text())[__version__]["interpret"]) == [key]
    assert_same_bits(jax.jit(layer)(*case.args), before)


def test_a_variant_whose_bits_differ_is_refused(prefer, monkeypatch):
    prefer(variant="medium")
    run = KernelCall.run

    def faulty(call):
        return jax.tree.map(lambda y: y + (call.attributes["variant"] == "medium"), run(call))

    monkeypatch.setattr(KernelCall, "run", faulty)
    monkeypatch.setitem(autotuning._SETTINGS, "matmul", {})
    with pytest.warns(UserWarning, match="refused {'variant': 'medium'}, which changes the result"):
        assert list(mm.autotune(product, X, W).values()) == [{}]


def test_a_program_with_nothing_to_tune(file, capsys):
    assert mm.autotune(mm.matmul, X, W, implementation="reference") == {}
    assert "no call of a kernel that has variants" in capsys.readouterr().out
    assert not file.exists()


def test_only_the_calls_that_a_kernel_takes_are_offered_for_tuning():
    """The Hopper kernel is asked for the product with its adapter, and declines."""
    case = FORMS["bf16"].case(8, 64, 64, 1, 1)
    lora = mm.LoRA(up=(np.ones((1, 8, 64), jnp.bfloat16), np.ones((1, 64, 8), jnp.bfloat16)))
    options = {"activation": lambda gate, up: gate * up, "implementation": "interpret"}
    layer = functools.partial(mm.mega_moe, lora=lora, **options)
    calls = []
    with chosen_by(lambda call: calls.append(call) or Tuning()):
        jax.jit(layer).lower(*case.args)
    assert calls and all(call.offered(Tuning()) for call in calls)


def key_of_the_product():
    calls = []
    with chosen_by(lambda call: calls.append(call) or Tuning()):
        lowered_with(product, X, W)
    return calls[0].describe()


def saved(fields, version=__version__):
    return json.dumps({version: {"interpret": {key_of_the_product(): fields}}}, indent=2)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (lambda: saved({"variant": "large"})[:-9], "cannot be read"),
        (lambda: "[1, 2]", "does not hold what autotune writes"),
        (lambda: saved({"variant": "large"}, "0.0.1"), "from another version"),
        (lambda: saved({"variant": "huge"}), "does not take its choice"),
        (lambda: saved({"band": "4"}), "does not take its choice"),
        (lambda: saved({"band": 2**70}), "does not take its choice"),
        (lambda: saved({"scratch_budget": -(2**70)}), "does not take its choice"),
        (lambda: "[" * 10**5, "cannot be read"),
        (lambda: saved({"colour": 1}), "does not take its choice"),
    ],
)
def test_a_damaged_or_stale_file_is_ignored_with_a_warning(file, content, reason):
    file.parent.mkdir()
    file.write_text(content())
    with pytest.warns(UserWarning, match=f"tuning.json is ignored, as .*{reason}"):
        assert lowered_with(product, X, W) == ("small", 0)


def test_a_file_that_an_editor_saved_is_read(file):
    file.parent.mkdir()
    file.write_text(saved({"variant": "large"}), "utf-8-sig", newline="\r\n")
    assert lowered_with(product, X, W) == ("large", 0)


def test_processes_that_write_at_once_lose_nothing(file):
    calls = [f"call {i}" for i in range(200)]
    with concurrent.futures.ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        list(
            pool.map(
                functools.partial(tuning_file.store, "interpret", tuning=Tuning(band=2)), calls
            )
        )
    assert len(json.loads(file.read_text())[__version__]["interpret"]) == len(calls)


def test_the_version_is_the_projects():
    project = tomllib.loads(
        pathlib.Path(__file__).parents[2].joinpath("pyproject.toml").read_text()
    )
    assert project["project"]["version"] == __version__
