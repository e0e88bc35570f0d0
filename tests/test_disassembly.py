"""What the built Hopper kernels are made of. No GPU is needed to see it."""

import pytest

from benchmarks import sass

MODULE = sass.built_module()
needs_module = pytest.mark.skipif(MODULE is None, reason="built with MEGAMOE_CUDA=OFF")


def kernels(name_has=""):
    found = {name: code for name, code in sass.disassemble(MODULE).items() if name_has in name}
    assert found, f"no kernel's name has {name_has!r}"
    return found


def offenders(code_by_name, pattern):
    counts = {name: sass.count(code, pattern) for name, code in code_by_name.items()}
    return {name: count for name, count in counts.items() if count}


@needs_module
@pytest.mark.parametrize(
    ("name_has", "pattern"),
    [
        ("block_fp8::", "QGMMA"),
        ("folded::", "QGMMA"),
        ("floats::", "HGMMA"),
        ("decoded::", "HGMMA"),
        ("::Kernel", sass.WGMMA),
        ("::Kernel", sass.TMA_LOAD),
        ("::kLarge", r"USETMAXREG\.TRY_ALLOC"),
        ("::kLarge", r"USETMAXREG\.DEALLOC"),
    ],
)
def test_kernels_use_hoppers_own_instructions(name_has, pattern):
    assert [name for name, code in kernels(name_has).items() if not sass.count(code, pattern)] == []


@needs_module
def test_only_the_layers_adapters_use_mma_sync():
    assert offenders(kernels(), sass.MMA_SYNC).keys() == kernels("moe::").keys()
    for code in kernels("moe::").values():
        assert not any(sass.count(loop.body, sass.MMA_SYNC) for loop in sass.main_loops(code))


@needs_module
def test_no_kernel_uses_local_memory():
    launched = sass.resources(MODULE)
    assert launched.keys() == kernels().keys()
    assert {name: use.local_bytes for name, use in launched.items() if use.local_bytes} == {}
    assert offenders(kernels(), sass.LOCAL_ACCESS) == {}


@needs_module
def test_math_loops_neither_divide_nor_load_from_global_memory():
    bodies = {}
    for name, code in kernels().items():
        loops = [loop.body for loop in sass.main_loops(code) if loop.role == "math"]
        assert loops, f"{name} has no loop around its wgmmas"
        bodies[name] = [instruction for body in loops for instruction in body]
    assert offenders(bodies, sass.DIVISION) == {}
    assert offenders(bodies, sass.GLOBAL_LOAD) == {}


@needs_module
def test_the_layers_math_loops_are_known_not_to_diverge():
    """Otherwise they lose their uniform registers, and grow longer."""
    bodies = {
        name: [one for loop in sass.main_loops(code) if loop.role == "math" for one in loop.body]
        for name, code in kernels("moe::").items()
    }
    assert offenders(bodies, sass.RECONVERGENCE) == {}


@needs_module
def test_ptxas_did_not_warn():
    log = "\n".join(path.read_text() for path in MODULE.parent.glob("_ptxas/*.txt"))
    assert log.count("Compiling entry function") == len(kernels()), "the reports are incomplete"
    assert sass.ptxas_warnings(log) == []


def test_warnings_are_recognised():
    lines = [
        "ptxas info    : (C7510) Potential Performance Loss: wgmma.mma_async are serialized",
        "ptxas info    : (C7519) warpgroup.arrive is injected in around line 9",
        "ptxas info    : Used 168 registers, used 2 barriers",
    ]
    assert sass.ptxas_warnings("\n".join(lines)) == lines[:2]


def test_main_loops_are_the_innermost_ones():
    listing = [
        "LDG.E.128 R4, desc[UR4][R2.64]",  # 0x00, the loop over tiles
        "UTMALDG.3D [UR8], [UR22]",
        "BRA.U.ANY 0x10",
        "LDGSTS.E [R7], desc[UR4][R2.64]",
        "BRA 0x10",
        "BRA 0xb0",  # 0x50, out to a wait
        "MUFU.RCP R1, R1",
        "QGMMA.64x128x32.F32.E4M3.E4M3 R24, gdesc[UR32], R24",
        "QGMMA.64x128x32.F32.E4M3.E4M3 R24, gdesc[UR36], R24",
        "BRA.U !UP0, 0x50",
        "BRA 0x0",
        "BRA 0x60",  # 0xb0, back from the wait
    ]
    code = [sass.Instruction(16 * i, *line.split(" ", 1)) for i, line in enumerate(listing)]
    math, loader = sass.main_loops(code)
    assert (math, loader) == (("math", code[5:10]), ("loader", code[1:5]))
    assert [sass.count(math.body, p) for p in (sass.WGMMA, sass.DIVISION, sass.MMA_SYNC)] == [
        2,
        1,
        0,
    ]
    assert (sass.count(code, sass.GLOBAL_LOAD), sass.count(loader.body, sass.GLOBAL_LOAD)) == (1, 0)


@needs_module
def test_the_report_has_a_row_for_each_kernel():
    rows = sass.section(MODULE).rows
    assert len({row["Kernel"] for row in rows}) == len(kernels())
