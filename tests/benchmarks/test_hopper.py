"""The Hopper benchmark's own code, on the interpreter and at tiny sizes."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import __main__ as script
from benchmarks import harness, layers
from benchmarks.hopper import gemm, layer, layer_data, plan, sweep, timing
from benchmarks.report import Machine

H100 = Machine("", copy_bytes_per_second=3e12, matmul_flops_per_second=1.5e15)


def test_a_step_rotates_its_launches_and_divides_by_their_calls(monkeypatch):
    launched = []
    monkeypatch.setattr(timing.time, "perf_counter", lambda: 0.004 * len(launched))
    launches = [
        lambda g=group: launched.append(g) or list(g) for group in timing.in_groups("abcde", 2)
    ]
    assert timing.back_to_back(launches, wait=len)(1) == harness.Timed("a", pytest.approx(0.002))
    assert launched == ["ab", "cd", "ab", "cd", "ab"]


@pytest.mark.parametrize(("nbytes", "flops", "calls"), [(4e7, 0, 8), (5e8, 0, 2), (4e7, 1e12, 1)])
def test_short_calls_share_a_launch(nbytes, flops, calls):
    assert timing.calls_per_launch(harness.Workload("", None, flops, nbytes), H100) == calls


@pytest.mark.parametrize("name", plan.FULL.alone.models)
def test_one_tokens_routings_fill_the_cache_several_times(name):
    model = layer_data.Model(name)
    for kind in layers.ROUTINGS:
        ids = np.stack([routing.ids for routing in model.routings(1, kind)])
        assert len(np.unique(ids)) * 3 * model.shape.hidden * model.shape.intermediate > 3 * 60e6


def test_a_sweep_reports_a_variant_that_fails_or_differs_by_a_bit():
    def ours(implementation, value=1.0):
        result = jnp.full((2, 2), 1 / value)
        return lambda index: harness.Timed(result, value)

    case = type(
        "Case", (), {"ours": staticmethod(ours), "workload": harness.Workload("w", lambda _: None)}
    )
    overrides = {"same": {}, "off": {"value": 1 + 2**-20}, "broken": {"value": 0}}
    (comparison,) = sweep._sweep("", [case], overrides, 0, plan.REHEARSAL).comparisons
    assert list(comparison.timings) == ["default", "same"]
    assert comparison.wrong == {"off": "its bits differ from the default's"}
    assert comparison.missing["broken"].startswith("ZeroDivisionError")
    assert comparison.ours_failed


def test_a_rehearsal_checks_results_and_reports_no_time(tmp_path, capsys):
    assert script.main(["hopper-layer-alone", "--out", str(tmp_path), "--rehearse"]) == 0
    (section,) = json.loads((tmp_path / "benchmarks.json").read_text())
    assert section["rows"] == [
        {"Work": "T = 1, skewed", "Contender": "mega_moe", "Result": "right"}
    ]
    assert (section["comparisons"], section["machine"]) == ([], None)
    assert " ms" not in capsys.readouterr().out


def test_a_plan_is_refused_for_a_cpu_part(capsys):
    with pytest.raises(SystemExit):
        script.main(["layer", "--short"])
    assert "must be among hopper-layer," in capsys.readouterr().err


def test_a_machine_without_the_kernel_is_refused_before_any_weight_is_made():
    absent = dataclasses.replace(
        plan.FULL, implementation="cuda" if jax.default_backend() == "cpu" else "cpu"
    )
    with pytest.raises(SystemExit, match="this part needs implementation="):
        next(layer.alone(1, absent))


@pytest.mark.long
@pytest.mark.parametrize(
    "part", ["formats", "ragged", "training", "gemm", "layer-sweep", "gemm-sweep"]
)
def test_the_other_parts_rehearse(tmp_path, part):
    assert script.main([f"hopper-{part}", "--out", str(tmp_path), "--rehearse"]) == 0


@pytest.mark.long
@pytest.mark.parametrize("num_tokens", [1, 8192])
def test_the_mosaic_peer_lowers_at_real_sizes(num_tokens):
    hidden, intermediate, count, top_k = plan.MODELS["V4-Pro"]
    of = jax.ShapeDtypeStruct
    tokens = of((num_tokens, hidden), "bfloat16"), *(of((num_tokens, top_k), d) for d in "if")
    shapes = (count, hidden, 2 * intermediate), (count, intermediate, hidden)
    matrices = tuple(of(shape, "bfloat16") for shape in shapes)
    traced = layers.ragged_dot_layer.trace(*tokens, matrices, ragged_dot=layer.mosaic_ragged_dot)
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.long
def test_the_torch_peers_are_right_given_their_gpu_only_ops(monkeypatch):
    """The stand-ins first pass their operands to PyTorch's own checks of shapes and strides."""
    torch = pytest.importorskip("torch")
    from benchmarks.hopper import torch_peers

    def checked(op, compute):
        def stand_in(*tensors, **options):
            op(
                *(
                    torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta")
                    for t in tensors
                ),
                **options,
            )
            return compute(*tensors)

        return stand_in

    def grouped(a, b, a_scale, b_scale, ends):
        a, b = a.float() * a_scale[:, None], b.float() * b_scale[:, None]
        return torch._grouped_mm(a.bfloat16(), b.bfloat16(), ends)

    def block_scaled(a, b, a_scale, b_scale):
        assert a_scale.stride(0) == b_scale.stride(0) == 1  # As cuBLAS needs them.
        b_scale = b_scale.repeat_interleave(128, 0).repeat_interleave(128, 1)
        return ((a.float() * a_scale.repeat_interleave(128, 1)) @ (b.float() * b_scale)).bfloat16()

    monkeypatch.setattr(torch, "_scaled_grouped_mm", checked(torch._scaled_grouped_mm, grouped))
    monkeypatch.setattr(torch, "_scaled_mm", checked(torch._scaled_mm, block_scaled))
    (case,) = layer_data.cases(layer_data.Model("tiny"), plan.REHEARSAL.beside_peers, H100)
    with torch.compiler.set_stance("force_eager"):
        for peer in (torch_peers.grouped_layer, torch_peers.scaled_grouped_layer):
            assert case.workload.fault(peer(case)(0).result) is None
    for name in gemm.FORMATS:
        (case,) = gemm.cases(name, plan.REHEARSAL, H100)
        assert case.workload.fault(torch_peers.cublas(case.x, case.copies, 2)(0).result) is None
