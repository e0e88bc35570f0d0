"""Whatever a layer accepts takes effect, or is refused."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from jax.tree_util import Partial
from support.blocks import SIZES, assert_trees_close, make, tokens
from support.implementations import make_mesh
from support.tolerance import assert_same_bits

import jax_megamoe as mm
from jax_megamoe import linen
from jax_megamoe.layers.moe import MoEConfig
from jax_megamoe.layers.moe.norms import NORMS
from jax_megamoe.moe.experts import MATRICES
from jax_megamoe.nnx import RowParallelLinear
from jax_megamoe.runtime.tuning import tuned

X, KEY = tokens(4), jax.random.key(0)
SHARED = {"shared_intermediate": 64}


def linear(**options):
    return RowParallelLinear(128, 16, rngs=nnx.Rngs(0), **options)


def abstract(maker, **options):
    """With a state of zeros, which is quick to make."""
    graph, state = nnx.split(nnx.eval_shape(lambda: maker(**options)))
    return nnx.merge(graph, jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), state))


@pytest.mark.parametrize(
    ("common", "more"),
    [
        ({}, {"lora_rank": 2}),
        ({}, {"use_choice_bias": True}),
        ({}, {"hash_vocab_size": 3}),
        ({}, {"latent": 128}),
        ({}, {"norms": ("output",)}),
        ({"quantize": "int4"}, SHARED),
        (SHARED, {"use_shared_bias": True}),
        (SHARED, {"shared_weighting": "sigmoid"}),
    ],
    ids=str,
)
def test_an_entry_that_a_block_would_not_read_names_its_option(common, more):
    block, state = abstract(make, **common), nnx.state(abstract(make, **common, **more))
    message = f"the state holds .* which a layer with {next(iter(more))}="
    nnx.update(block, state)
    with pytest.raises(ValueError, match=message):
        block(X)
    params, constants = map(nnx.to_pure_dict, nnx.split_state(state, nnx.Param, ...))
    with pytest.raises(ValueError, match=message):
        linen.MoE(*SIZES, **common).apply({"params": params, "constants": constants}, X)


def test_every_entry_that_a_block_can_have_is_known():
    plain = MoEConfig(*SIZES, gated=False, activation=mm.ReLU2())
    switches = {name: True for name, value in vars(plain).items() if value is False}
    del switches["quantize"]
    sizes = dict.fromkeys(["hash_vocab_size", "shared_intermediate", "latent", "lora_rank"], 2)
    full = MoEConfig(*SIZES, **switches, **sizes, shared_weighting="sigmoid", norms=NORMS)
    for key in full.specs().keys() - plain.specs().keys():
        with pytest.raises(ValueError, match=rf"holds '{key}', which a layer with \w+="):
            plain.check_keys([*plain.specs(), key])


def test_a_linear_layer_refuses_a_bias_or_adapters_that_it_would_not_read():
    layer = abstract(linear, use_bias=False)
    nnx.update(layer, {"bias": np.ones(16, np.float32)})
    with pytest.raises(ValueError, match="'bias', which a layer with use_bias=False would ignore"):
        layer(X)
    params = {"kernel": layer.kernel[...], "kernel_lora_a": np.ones((128, 2), np.float32)}
    with pytest.raises(ValueError, match="'kernel_lora_a', which would be ignored"):
        linen.RowParallelLinear(128, 16, use_bias=False).apply({"params": params}, X)


def test_a_layer_may_hold_other_state_of_its_users():
    layer = linear()
    wanted = layer(X)
    layer.kernel_temperature, layer.tag = nnx.Param(jnp.ones(())), "mine"
    assert_same_bits(layer(X), wanted)


@pytest.mark.parametrize(
    ("maker", "option", "value"),
    [(make, "top_k", 3), (make, "lora_rank", 2), (make, "quantize", True), (linear, "dtype", "f2")],
)
def test_an_option_cannot_be_set_where_nothing_would_read_it(maker, option, value):
    layer = abstract(maker)
    for holder in (layer, layer.config):
        with pytest.raises(AttributeError, match=rf"dataclasses.replace\(layer.config, {option}="):
            setattr(holder, option, value)


@pytest.mark.parametrize("maker", [make, linear])
def test_a_config_is_frozen(maker):
    config = abstract(maker).config
    before = dict(vars(config))
    for option in [*before, "no_option"]:
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(config, option, None)
        with pytest.raises(dataclasses.FrozenInstanceError):
            delattr(config, option)
    assert vars(config) == before


@pytest.mark.parametrize(
    ("maker", "option", "value"),
    [
        (make, "axis_name", ["ep"]),
        (make, "tensor_axis", ("tp", ["sp"])),
        (make, "norms", ["output"]),
        (make, "lora_matrices", {"up"}),
        (make, "scale", np.array(2.0)),
        (make, "use_bias", []),
        (linear, "precision", ["highest", "highest"]),
    ],
)
def test_a_value_that_could_change_is_refused(maker, option, value):
    message = f"{option} must be a value that cannot change"
    with pytest.raises(TypeError, match=message):
        maker(**{option: value})
    layer = abstract(maker)
    with pytest.raises(TypeError, match=message):
        layer.config = dataclasses.replace(layer.config, **{option: value})


def test_a_variable_is_no_number():
    with pytest.raises(ValueError, match="scale must be a finite number"):
        make(scale=nnx.Variable(2.0))


def test_a_promote_dtype_that_has_changed_gives_the_new_result():
    chosen = [jnp.float32]
    layer = linear(promote_dtype=lambda arrays, dtype: [a.astype(chosen[0]) for a in arrays])
    assert layer(X).dtype == jnp.float32
    chosen[0] = jnp.bfloat16
    assert layer(X).dtype == jnp.bfloat16


@pytest.mark.parametrize("shape", [(), (8, 8)], ids=["number", "array"])
def test_an_initialiser_that_has_changed_draws_the_new_values(shape):
    held = [1.0]

    def initialiser(key, matrix, dtype):
        return jnp.broadcast_to(held[0], matrix).astype(dtype)

    for value in (1.0, 2.0):
        held[0] = np.full(shape, value, np.float32) if shape else value
        assert np.all(make((8, 8, 2, 2), kernel_init=initialiser).up[...] == value)


def test_an_option_that_is_set_on_a_linen_module_takes_effect():
    module = linen.MoE(*SIZES)
    module.top_k = 3
    run = functools.partial(module.init_with_output, return_routing=True)
    (_, routing), _ = jax.eval_shape(run, KEY, X)
    assert routing.topk_ids.shape == (4, 3)


def test_a_new_config_is_checked_and_takes_effect():
    block = abstract(make)
    chosen = jax.jit(lambda block: block(X, return_routing=True)[1].topk_ids)
    assert chosen.eval_shape(block).shape == (4, 2)
    block.config = dataclasses.replace(block.config, top_k=3)
    assert chosen.eval_shape(block).shape == (4, 3)
    with pytest.raises(ValueError, match="top_k=9 must be at most"):
        block.config = dataclasses.replace(block.config, top_k=9)
    block.config = dataclasses.replace(block.config, lora_rank=2)
    with pytest.raises(ValueError, match=r"the layer lacks \['gate_lora_a', "):
        block(X)


def test_quantize_does_not_pass_over_float_kernels():
    block = abstract(make, quantize=tuple((f"shared_{m}", "int8") for m in MATRICES), **SHARED)
    block.quantize("int8")
    assert block.experts.up.qtype == block.shared.up.qtype == jnp.int8


@pytest.mark.parametrize("maker", [make, linear])
def test_tuned_reaches_a_layer_that_has_run_before(maker):
    layer = abstract(maker, dtype=jnp.bfloat16, implementation="interpret")

    def band():
        text = jax.jit(lambda x: layer(x)).lower(X).as_text()
        return max(map(int, re.findall(r"band = (\d+)", text)))  # A router's product has none.

    assert band() == 0
    with tuned(band=4):
        assert band() == 4


class Gained:
    gain = 1.0

    def __call__(self, gate, up):
        return self.gain * gate * up


@pytest.mark.parametrize("option", ["activation", "shared_activation"])
def test_an_activation_that_has_changed_gives_the_new_result(option):
    activation = Gained()
    block = make(**{option: activation}, **SHARED)
    if option == "shared_activation":
        block.down[...] = jnp.zeros_like(block.down[...])
    before, activation.gain = block(X), 2.0
    assert_same_bits(block(X), 2 * before)


def gained(gain, gate, up):
    return gain * gate * up


class Learned(nnx.Module):
    def __init__(self):
        self.gain = nnx.Param(jnp.ones(()))

    def __call__(self, gate, up):
        return self.gain[...] * gate * up


@pytest.mark.parametrize("option", ["activation", "shared_activation"])
def test_a_parameter_that_would_not_train_is_refused(option):
    module = Learned()
    partials = Partial(gained, module.gain), functools.partial(module)
    for activation in (module, module.__call__, Partial(module.__call__), *partials):
        with pytest.raises(TypeError, match=f"{option} holds an nnx.Param"):
            make(**{option: activation}, **SHARED)
    with pytest.raises(TypeError, match=f"{option} cannot be a linen Module"):
        linen.MoE(*SIZES, **{option: nn.PReLU()}, **SHARED).init(KEY, X)


def test_in_linen_the_arrays_of_a_partial_train():
    mesh = make_mesh("cpu", (2,), ("ep",), jax.sharding.AxisType.Auto)

    class Parent(nn.Module):
        @nn.compact
        def __call__(self, x):
            activation = Partial(gained, self.param("gain", nn.initializers.ones, ()))
            return linen.MoE(*SIZES, activation=activation, mesh=mesh)(x).sum()

    variables = jax.jit(Parent().init)(KEY, X)
    total, gradients = jax.jit(jax.value_and_grad(Parent().apply))(variables, X)
    np.testing.assert_allclose(gradients["params"]["gain"], total, rtol=1e-4)


def test_an_activation_that_sums_its_row_must_sum_over_the_tensor_axis():
    def normed(total, gate, up):
        return gate * up / jnp.sqrt(total(jnp.sum(up**2, axis=-1, keepdims=True)))

    mesh = make_mesh("cpu", (2,), ("tp",), jax.sharding.AxisType.Auto)
    over_ranks = functools.partial(normed, functools.partial(jax.lax.psum, axis_name="tp"))
    alone, split = functools.partial(normed, lambda part: part), {"mesh": mesh, "tensor_axis": "tp"}
    assert_trees_close(make(activation=over_ranks, **split)(X), make(activation=alone)(X))
    for activation in (alone, lambda gate, up: jax.jit(jax.nn.softmax)(gate) * up):
        with pytest.raises(ValueError, match="activation reduces along its row"):
            make(activation=activation, **split)(X)


def test_with_one_expert_a_token_renormalize_must_be_given():
    sizes = (*SIZES[:3], 1)
    with pytest.raises(ValueError, match="with top_k=1, renormalize must be given"):
        make(sizes)
    with pytest.raises(ValueError, match="with top_k=1, renormalize must be given"):
        linen.MoE(*sizes).init(KEY, X)
    assert MoEConfig(*SIZES) == MoEConfig(*SIZES, renormalize=True)

    def weights_gradient(**options):
        gradient = nnx.grad(lambda block: block(X, return_routing=True)[1].topk_weights.sum())
        return nnx.jit(gradient)(make(sizes, **options))["router"][...]

    assert np.any(weights_gradient(renormalize=False))
    assert np.any(weights_gradient(shared_weighting="joint", **SHARED))


def test_no_loss_on_any_result_lets_padding_reach_a_gradient():
    def steep_at_zero(gate, up):
        return jnp.sqrt(jnp.abs(gate)) * up

    options = {"use_router_bias": True, "use_expert_scale": True, "norms": ("router", "output")}
    block = make(activation=steep_at_zero, shared_weighting="sigmoid", **options, **SHARED)

    @nnx.jit
    @nnx.grad
    def gradient(block, x, mask):
        y, (_, weights, logits) = block(x, return_routing=True, mask=mask)
        return jnp.sum(y**3) + jnp.sum(weights**2) + jnp.sum(jax.nn.logsumexp(logits, -1) ** 2)

    padded = np.concatenate([X[:2], np.full_like(X[2:], np.nan)])
    assert_trees_close(gradient(block, padded, np.arange(4) < 2), gradient(block, X[:2], None))


def test_a_token_outside_the_hash_table_has_no_weights():
    block = make(hash_vocab_size=3, shared_weighting="joint", **SHARED)

    @nnx.jit
    @nnx.grad(has_aux=True)
    def gradient(block):
        y, routing = block(X, np.full(4, 3), return_routing=True)
        return jnp.sum(y**2), routing.topk_weights

    gradients, weights = gradient(block)
    assert not np.any(weights) and not np.any(gradients["router"][...])


@pytest.mark.parametrize("x64", [False, True])
def test_no_integer_of_a_call_wraps(x64):
    block, wide = make(hash_vocab_size=3), np.array([2**32, 2**32 + 1, -(2**32), 1])
    with jax.enable_x64(x64):
        given = jnp.asarray(wide) if x64 else wide
        y, routing = block(X, given, return_routing=True, mask=given)
    assert routing.topk_ids.tolist() == [[-1, -1]] * 3 + [[2, 3]]
    assert np.all(np.any(routing.logits, axis=-1)) and np.any(y[3])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_shared": 2}, "num_shared, .* need a shared_intermediate above 0"),
        ({"sparsemixer_eps": 0.01, "renormalize": True}, "it excludes .* renormalize"),
        ({"norms": ("output",), "norm_eps": 0}, "norm_eps must be above 0"),
        ({"hash_vocab_size": 2**31}, r"hash_vocab_size must be below 2\^31"),
    ],
)
def test_an_option_that_could_not_act_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        make(**options)
