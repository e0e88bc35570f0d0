"""The steps, in order: what can be wrong first, then how fast it is."""

import dataclasses
import importlib.util
import os
import pathlib
import shutil
import sys

from hardware.runner import ROOT, Command, Step

WHEELS = ROOT / "wheels"
# What `--prepare` downloads, since a machine with JAX may well lack it, and the module of each.
CARRIED = {
    "nvidia-cutlass": "cutlass_library",
    "filelock": "filelock",
    "platformdirs": "platformdirs",
}
OPTIONAL = ("ncu",)
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
CORES = len(os.sched_getaffinity(0))

_BUILD = ROOT / "build" / "hardware" / sys.implementation.cache_tag
_PACKAGES = _BUILD / "packages"
_PATH = f"{pathlib.Path(sys.executable).parent}:{os.environ['PATH']}:/usr/local/cuda/bin"
_TESTS = [f"tests/{part}" for part in ("moe", "ragged", "matmul", "compat", "layers", "runtime")]
_TESTS_OF_REFERENCES = ("tests/moe/test_reference.py", "tests/matmul/test_reference.py")
_TESTS_OF_GRADIENTS = ("tests/moe/test_gradients.py",)
_TESTS_OF_RANKS = (
    "collectives or exchange or placement or peers or workspace or compat or layers or transform"
)
_REHEARSAL_PATIENCE = 10
_SECONDS_OF_A_TIMING = 0.06  # Six bursts or so.
_ON_DEMAND = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


@dataclasses.dataclass(frozen=True)
class Setting:
    """`gpus` are as CUDA_VISIBLE_DEVICES names them. Files in `scratch` are not kept."""

    out: pathlib.Path
    scratch: pathlib.Path
    gpus: list[str]
    rehearse: bool
    granite_folder: pathlib.Path | None = None

    @property
    def implementation(self) -> str:
        return "interpret" if self.rehearse else "cuda"

    @property
    def platform(self) -> str:
        return "cpu" if self.rehearse else "cuda"

    @property
    def flags(self) -> list[str]:
        return ["--rehearse"] if self.rehearse else []


def all_steps(setting: Setting) -> list[Step]:
    steps = [
        _build(),
        *(dataclasses.replace(step, shares_machine=True) for step in _checks(setting)),
        *_several_gpus(setting),
        _measurement("layer", 120, setting, part="hopper-layer-alone"),
        _measurement("formats", 200, setting),
        _measurement("ragged", 140, setting),
        _measurement("training", 100, setting),
        _measurement("gemm", 90, setting),
        _measurement("layer-sweep", 110, setting),
        _measurement("gemm-sweep", 60, setting),
        _timeline(setting),
        _measurement("peers", 480, setting, part="hopper-layer"),
        _ncu(setting),
    ]
    patience = _REHEARSAL_PATIENCE if setting.rehearse else 1
    common = {"PATH": _PATH, "CUDA_VISIBLE_DEVICES": "".join(setting.gpus[:1])}
    common["MEGAMOE_CACHE"] = str(setting.scratch)  # So that the defaults are what is timed.
    common |= _importing_from(ROOT)
    common |= {"JAX_PLATFORMS": "cpu"} if setting.rehearse else {}
    return [
        dataclasses.replace(
            s, limit_s=patience * s.limit_s, environment={**common, **s.environment}
        )
        for s in steps
    ]


def _python(*arguments: str | pathlib.Path) -> Command:
    return [sys.executable, "-m", *arguments]


def _importing_from(*folders: pathlib.Path) -> dict[str, str]:
    search = [*map(str, folders), os.environ.get("PYTHONPATH"), str(_PACKAGES)]
    return {"PYTHONPATH": os.pathsep.join(filter(None, search))}


def missing_packages() -> list[str]:
    """Those of `CARRIED` that this Python lacks, and that no earlier build has installed."""
    return [
        package
        for package, module in CARRIED.items()
        if not importlib.util.find_spec(module) and not (_PACKAGES / module).exists()
    ]


def _build() -> Step:
    commands = []
    if missing := missing_packages():
        offline = ["--no-index", "--no-deps", "--no-compile", "--find-links", WHEELS]
        commands = [_python("pip", "install", *offline, "--target", _PACKAGES, *missing)]
    options = ["CMAKE_BUILD_TYPE=Release", "MEGAMOE_VIRTUAL_RANKS=ON"]
    options += [f"Python_EXECUTABLE={sys.executable}"]
    commands += [
        ["cmake", "-S", ROOT, "-B", _BUILD, "-G", "Ninja", *(f"-D{option}" for option in options)],
        ["cmake", "--build", _BUILD, "--parallel", str(CORES)],
        ["cmake", "--install", _BUILD, "--prefix", _where_modules_live()],
    ]
    return Step("build", 600, commands, essential=True)


def _where_modules_live() -> pathlib.Path:
    """The checkout, unless it is installed as editable: that keeps them in site-packages."""
    package = importlib.util.find_spec("jax_megamoe")
    homes = {pathlib.Path(folder).resolve().parent for folder in package.submodule_search_locations}
    if ROOT not in homes:
        raise SystemExit(f"this Python imports jax_megamoe from {package.origin}, not from {ROOT}")
    return next(iter(homes - {ROOT}), ROOT)


def _checks(setting: Setting) -> list[Step]:
    name = setting.implementation
    check = _python("jax_megamoe", "check", "--implementation", name)
    ipc = _python("hardware.ipc", *setting.flags)
    own_steps = [f"--ignore={path}" for path in (*_TESTS_OF_REFERENCES, *_TESTS_OF_GRADIENTS)]
    on_device = ["-k", f"{setting.platform} or {name}"]
    return [
        Step(
            "check", 180, [_python("jax_megamoe", "info"), check], _ON_DEMAND, must_print="0 failed"
        ),
        _pytest("tests", 300, [*_TESTS, *own_steps, "-k", name], workers=CORES * 5 // 8),
        _pytest("reference", 120, [*_TESTS_OF_REFERENCES, *on_device], workers=1),
        _pytest("gradients", 200, [*_TESTS_OF_GRADIENTS, *on_device], workers=CORES // 4),
        _granite(setting),
        _pytest("virtual-ranks", 180, ["tests/test_virtual_ranks.py", "-k", name], workers=1),
        Step("ipc", 120, [ipc], _ON_DEMAND, must_print="saw each other's"),
        *(_sanitizer(tool, check, setting) for tool in ("memcheck", "synccheck", "racecheck")),
    ]


def _pytest(name: str, limit_s: float, selection: list[str], workers: int) -> Step:
    # With -v, a run that is cut short still shows each verdict.
    options = ["-v", "--tb=short", "-rfEs", "-p", "no:cacheprovider", "--fewer-packages"]
    if workers > 1 and importlib.util.find_spec("xdist"):
        options += ["-n", str(workers), "--max-worker-restart", "8"]
        if importlib.util.find_spec("pytest_timeout"):
            # A hung kernel then costs one test, as its worker is replaced.
            options += ["--timeout", "45", "--timeout-method", "thread"]
    commands = [_python("pytest", *options, *selection)]
    return Step(name, limit_s, commands, _ON_DEMAND, must_print=r"\d+ passed")


def _granite(setting: Setting) -> Step:
    # A named kernel cannot fall back. The CPU's stands in for the interpreter, which is too slow.
    options = ["--implementation", setting.platform, "--max-tokens", "12"]
    options += ["--model", str(setting.granite_folder or GRANITE)]
    return Step(
        "granite",
        200,
        [[sys.executable, "examples/generate.py", "What is the capital of France?", *options]],
        {"HF_HUB_OFFLINE": "1", **_ON_DEMAND},
        why_skipped=None if setting.granite_folder else _why_granite_is_not_cached(),
        must_print="Paris",
    )


def _why_granite_is_not_cached() -> str | None:
    if not importlib.util.find_spec("huggingface_hub"):
        return "it needs the examples extra"
    import huggingface_hub

    if isinstance(huggingface_hub.try_to_load_from_cache(GRANITE, "tokenizer.json"), str):
        return None
    return f"{GRANITE} is not in the Hugging Face cache: name its folder with --granite"


def _sanitizer(tool: str, check: Command, setting: Setting) -> Step:
    # XLA provokes API errors on purpose, to learn what the driver offers.
    options = ["--tool", tool, "--error-exitcode", "9", "--report-api-errors", "no"]
    options += ["--launch-timeout", "0"]  # Importing JAX may outlast the default.
    return Step(
        tool,
        180,
        [["compute-sanitizer", *options, "--kernel-name", "kns=megamoe", *check]],
        # Inside XLA's pool, a stray access would land in another valid buffer.
        {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform", **_ON_DEMAND},
        why_skipped=_why_no_tool("compute-sanitizer", setting),
        must_print="SUMMARY",
        unsupported="Device not supported",
    )


def _several_gpus(setting: Setting) -> list[Step]:
    count = 2 if setting.rehearse else len(setting.gpus)
    selection = [*_TESTS, "-k", f"{setting.implementation} and ({_TESTS_OF_RANKS})"]
    tests = _pytest("multi-gpu", 240, selection, workers=CORES // 4)
    command = [sys.executable, "tests/processes/run.py", str(count), *setting.flags]
    search = _importing_from(ROOT, ROOT / "tests")
    processes = Step("processes", 240, [command], search, must_print="processes agree")
    timings = dataclasses.replace(_measurement("exchanges", 300, setting), must_print="Exchanges")
    if count < 2:
        reason = "it needs two GPUs"
        return [dataclasses.replace(s, why_skipped=reason) for s in (tests, processes, timings)]
    environment = {"CUDA_VISIBLE_DEVICES": ",".join(setting.gpus), **_ON_DEMAND}
    if setting.rehearse:
        tests = dataclasses.replace(tests, why_skipped="the tests step has eight CPU devices")
        environment["JAX_NUM_CPU_DEVICES"] = "4"
    return [
        dataclasses.replace(step, environment={**step.environment, **environment})
        for step in (tests, processes, timings)
    ]


def _measurement(name: str, limit_s: float, setting: Setting, part: str = "") -> Step:
    """`part` is the benchmark's, if that is not named after the step."""
    out = setting.scratch / name
    plan = setting.flags or ["--short", "--seconds", str(_SECONDS_OF_A_TIMING)]
    command = _python("benchmarks", part or f"hopper-{name}", "--out", out, *plan)
    return Step(name, limit_s, [command], _compile_once(setting), data=out / "benchmarks.json")


def _timeline(setting: Setting) -> Step:
    tiny = ["--model", "tiny", "--tokens", "200", "--events", "64"]
    options = [*setting.flags, *tiny] if setting.rehearse else []
    command = _python("benchmarks.timeline", setting.out / "timeline.json.gz", *options)
    return Step("timeline", 50, [command], _compile_once(setting), must_print="spans")


def _ncu(setting: Setting) -> Step:
    profile = setting.out / "profile.ncu-rep"
    options = ["--clock-control", "none", "--set", "full", "--force-overwrite", "--export", profile]
    kernels = ["--kernel-name-base", "mangled", "--kernel-name", "regex:megamoe"]
    once = _python("hardware.once", *setting.flags)
    commands = [["ncu", *options, *kernels, *once], ["ncu", "--import", profile]]
    if setting.rehearse:
        return Step("ncu", 240, [once])
    return Step(
        "ncu",
        240,
        commands,
        _ON_DEMAND,
        why_skipped=_why_no_tool("ncu", setting),
        unsupported="ERR_NVGPUCTRPERM|Failed to initialize the profiler",
    )


def _compile_once(setting: Setting) -> dict[str, str]:
    """Several steps make the same weights and the same expected results."""
    cache = {"JAX_COMPILATION_CACHE_DIR": str(setting.scratch / "compiled")}
    return cache | {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.2"}


def _why_no_tool(tool: str, setting: Setting) -> str | None:
    if setting.rehearse:
        return f"{tool} needs a GPU"
    return None if shutil.which(tool, path=_PATH) else f"{tool} is not installed"
