#!/usr/bin/env bash
# run.sh PYTHON [pytest arguments]: runs this folder's tests on each jax that matters, in an
# environment that has the package installed. It replaces that environment's jax.
set -euo pipefail
python=$(realpath --no-symlinks "$1")
shift
cd "$(dirname "$0")/../.."

install() { "$python" -m pip install --quiet "$@"; }

# The compiler needs ptxas and libdevice, and none of the gigabytes of CUDA's other libraries.
install pytest pytest-xdist 'cuda-toolkit[nvcc,nvvm]==13.0.*' 'jax_megamoe[checkpoints]' tokenizers tqdm
install --upgrade jax-cuda13-plugin
newest=$("$python" -c 'from importlib.metadata import version; print(version("jax-cuda13-plugin"))')

for version in "$newest" 0.11.2 0.10.2; do
  install {jax,jaxlib,jax-cuda13-plugin}=="$version" flax
  echo "== XLA's GPU compiler, from jax $version"
  # The checkout stays off the path, since its package has no native modules.
  JAX_PLATFORMS=cpu "$python" -P -m pytest -o pythonpath=tests -n auto --maxprocesses 8 --quiet \
    tests/xla_gpu "$@"
done
