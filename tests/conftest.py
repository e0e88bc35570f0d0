"""Every test sees eight CPU devices, beside whatever GPUs the machine has."""

import collections
import importlib.util
import os
import pathlib
import sys
import zlib

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 8)

# What sanitized.sh built takes the installed modules' place, before another conftest loads those.
if folder := os.environ.get("SANITIZED_MODULES"):
    for path in pathlib.Path(folder).glob("_*.so"):
        name = "jax_megamoe." + path.name.split(".")[0]
        assert name not in sys.modules, f"{name} is loaded already, without the sanitizers"
        spec = importlib.util.spec_from_file_location(name, path)
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])


@pytest.fixture(autouse=True)
def default_device(request):
    """A test runs on the CPU, unless one of its parameters is "cuda"."""
    parameters = request.node.callspec.params.values() if hasattr(request.node, "callspec") else ()
    on_gpu = any(isinstance(value, str) and value == "cuda" for value in parameters)
    with jax.default_device(None if on_gpu else jax.devices("cpu")[0]):
        yield


@pytest.fixture
def quick_compilation():
    """For a test that compiles small programs and runs each once."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture(autouse=True, scope="session")
def no_measured_tunings(tmp_path_factory):
    os.environ["MEGAMOE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def checkpoint():
    """The real model. Its 2.7 GB are downloaded once, into the Hugging Face cache."""
    import huggingface_hub as hub

    from jax_megamoe.checkpoints import Checkpoint

    name = "ibm-granite/granite-3.1-1b-a400m-instruct"
    try:
        hub.hf_hub_download(name, "config.json")
    except OSError as error:
        pytest.skip(f"the Hub does not serve {name} here: {error}")
    return Checkpoint(name)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks what `make test` leaves to `make test-thorough`.

    That is all that thorough.txt lists, and all but two cases of a test that runs on each
    implementation or platform. Their names decide which two. A GPU's cases are all kept.
    """
    listed = tuple(pathlib.Path(__file__).with_name("thorough.txt").read_text().split())
    seen = collections.Counter()
    for item in sorted(items, key=lambda item: zlib.crc32(item.nodeid.encode())):
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        runs_on = parameters.get("implementation", parameters.get("platform", "cuda"))
        if runs_on != "cuda" and not item.get_closest_marker("long"):
            seen[item.function] += 1
            if seen[item.function] > 2:
                item.add_marker("thorough")
        if item.nodeid.startswith(listed):
            item.add_marker("thorough")
