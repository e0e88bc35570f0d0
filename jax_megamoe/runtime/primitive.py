"""Makes an op into a JAX primitive whose operands are a pytree and whose options are static."""

import functools
import itertools
from collections.abc import Callable, Hashable
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir, partial_eval

from jax_megamoe.runtime import account, axes
from jax_megamoe.runtime.derivatives import Derivative


def define_primitive(
    name: str,
    *,
    result: Callable[[Any, Any], Any],
    lower: Callable[[Any, Any, str], Any],
    batch: Callable[[Any, Any, Any], Any],
    title: Callable[[Any, Any], str] = lambda operands, options: "",
    replicated: Callable[[Any], axes.Axes] = lambda options: (),
    derivative: Derivative | None = None,
    partition: Callable[..., tuple[Any, Any]] = lambda context, lower, options: (context, lower),
    pruned: Callable[[Any, Any], tuple[Hashable, Any]] | None = None,
) -> Callable[[Any, Any], Any]:
    """Defines a primitive whose result is a pytree too, and returns `bind(operands, options)`.

    Args:
        name: What jaxprs call the primitive.
        result: `(operands, options)` gives the result's `ShapeDtypeStruct`s. The result varies
            over the mesh axes that the operands do.
        lower: `(operands, options, platform)` computes the result with JAX functions.
        batch: `(operands, batched, options)` computes the result with a leading `vmap` axis.
            `batched` has the structure of `operands`, and says which leaves lead with that axis.
        title: `(operands, options)` gives its heading in `explain`, which skips an empty one.
        replicated: `(options)` gives the mesh axes over which all ranks get the same result.
        derivative: With one, JAX can differentiate the primitive itself.
        partition: `(context, lower, options)` gives the lowering's context and `lower` anew, for
            an op that XLA can divide among devices.
        pruned: `(options, is_used)` gives the options that compute only those leaves of the result
            which the program uses, and says of each leaf whether it is still computed.
    """
    primitive = Primitive(name)
    primitive.multiple_results = True
    if derivative is not None:
        derivative.register(primitive)

    def bind(operands: Any, options: Hashable) -> Any:
        leaves, tree = jax.tree.flatten(axes.vary_alike(operands))
        results = primitive.bind(*leaves, tree=tree, options=options)
        return jax.tree.unflatten(jax.tree.structure(result(operands, options)), results)

    compiled = jax.jit(primitive.bind, static_argnames=("tree", "options"))

    @primitive.def_impl
    def run_eagerly(*leaves: jax.Array, **params: Any) -> list[jax.Array]:
        # On a NaN, JAX would run `compiled` again without jit, and so come back here without end.
        with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
            return compiled(*leaves, **params)

    @primitive.def_abstract_eval
    def evaluate(*avals: Any, tree: Any, options: Hashable) -> list[Any]:
        first, axis_type = avals[0], avals[0].manual_axis_type
        varying = axis_type.varying - frozenset(replicated(options))
        return [
            first.update(
                shape=out.shape,
                dtype=out.dtype,
                weak_type=False,
                sharding=first.sharding.update(spec=jax.P(*[None] * len(out.shape))),
                manual_axis_type=axis_type.update(varying=varying),
            )
            for out in jax.tree.leaves(result(tree.unflatten(avals), options))
        ]

    def lower_for(platform: str, context: Any, *values: Any, tree: Any, options: Hashable) -> Any:
        context, compute = partition(context, lower, options)

        def in_jax(*leaves: jax.Array) -> list[jax.Array]:
            return jax.tree.leaves(compute(tree.unflatten(leaves), options, platform))

        with account.opened(title(tree.unflatten(context.avals_in), options)):
            return mlir.lower_fun(in_jax)(context, *values)

    for platform in ("cpu", "cuda", "rocm", "tpu", None):
        rule = functools.partial(lower_for, platform or "another platform")
        mlir.register_lowering(primitive, rule, platform=platform)

    def map_over(leaves: Any, dims: Any, *, tree: Any, options: Hashable) -> tuple[Any, list[int]]:
        pairs = zip(leaves, dims, strict=True)
        moved = [leaf if dim is None else jax.numpy.moveaxis(leaf, dim, 0) for leaf, dim in pairs]
        batched = tree.unflatten([dim is not None for dim in dims])
        mapped = _where_it_lies(lambda *a: batch(tree.unflatten(a), batched, options), moved, dims)
        results = jax.tree.leaves(mapped)
        return results, [0] * len(results)

    batching.primitive_batchers[primitive] = map_over
    if pruned is not None:
        partial_eval.dce_rules[primitive] = functools.partial(_without_unused, result, pruned)
    return bind


def _without_unused(result: Callable, pruned: Callable, is_used: list[bool], *others: Any) -> Any:
    eqn = others[-1]  # Newer JAX passes which inputs are live before it.
    if not any(is_used):
        return [False] * len(eqn.invars), None
    operands = eqn.params["tree"].unflatten([each.aval for each in eqn.invars])
    structure = jax.tree.structure(result(operands, eqn.params["options"]))
    options, stays = pruned(eqn.params["options"], jax.tree.unflatten(structure, is_used))
    outvars = list(itertools.compress(eqn.outvars, jax.tree.leaves(stays)))
    params = eqn.params | {"options": options}
    return [True] * len(eqn.invars), eqn.replace(outvars=outvars, params=params)


def _where_it_lies(rule: Callable[..., Any], leaves: list[jax.Array], dims: Any) -> Any:
    """Applies a batching rule on each rank, if the mapped axis is sharded over Explicit axes."""
    # The other axes of an operand are never sharded, so any name here is the mapped axis's.
    shardings = (jax.typeof(leaf).sharding for leaf in leaves)
    if (sharding := next((each for each in shardings if any(each.spec)), None)) is None:
        return rule(*leaves)
    mesh, split = sharding.mesh, jax.P(sharding.spec[0])

    def placed(tree: Any, spec: jax.P) -> Any:
        return jax.reshard(tree, jax.NamedSharding(mesh, spec))

    if mesh.manual_axes:  # JAX cannot differentiate a second shard_map here, so all ranks do all.
        return placed(rule(*(placed(leaf, jax.P()) for leaf in leaves)), split)
    specs = tuple(jax.P() if dim is None else split for dim in dims)
    names = set(axes.as_axes(split[0]))
    on_each_rank = jax.shard_map(rule, mesh=mesh, in_specs=specs, out_specs=split, axis_names=names)
    return on_each_rank(*map(placed, leaves, specs))


def one_call_each(call: Callable[[Any], Any], operands: Any, batched: Any) -> Any:
    """The batching rule of last resort: a loop over the mapped axis."""
    pairs = zip(jax.tree.leaves(operands), jax.tree.leaves(batched), strict=True)

    def step(slices: list[jax.Array]) -> Any:
        taken = iter(slices)
        return call(jax.tree.map(lambda leaf, m: next(taken) if m else leaf, operands, batched))

    return jax.lax.map(step, [leaf for leaf, mapped in pairs if mapped])
