#!/usr/bin/env bash
# cpu_only.sh PYTHON: installs the last commit from a git URL with CUDA off, and tests its CPU kernel.
source "$(dirname "$0")/common.sh"

new_environment
MEGAMOE_CUDA=OFF install "git+file://$work/clone"
quickstart "From a git URL with CUDA off"
"$python" -m jax_megamoe info | grep MEGAMOE_CUDA=OFF

# The package's source goes, so that the tests cannot import it.
rm -r clone/jax_megamoe
cd clone
install hypothesis pytest pytest-xdist
run_tests tests/cpu
