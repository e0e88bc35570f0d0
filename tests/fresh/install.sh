#!/usr/bin/env bash
# install.sh PYTHON: installs the last commit from its sdist, on each jax that matters.
source "$(dirname "$0")/common.sh"

find_wheel
new_environment
for jax in jax==0.10.2 jax==0.11.2 jax; do
  install --upgrade "$wheel" "$jax"
  quickstart "From the sdist's wheel"
done

# The package's source goes, so that the tests cannot import it.
rm -r clone/jax_megamoe
cd clone

# What a release of jax can change: tracing, transformations, sharding and the boundary. The kernels'
# arithmetic is the same on any.
install flatbuffers hypothesis pytest pytest-xdist
run_tests @tests/quick.txt tests/runtime tests/moe/test_{collectives,composed,reference}.py \
  tests/matmul/test_collectives.py tests/quant/test_convert.py

install "$wheel[flax,checkpoints]" optax orbax-checkpoint
run_tests tests/layers tests/test_public_api.py

# This release crashes on empty shards unless the ops leave them unused.
install jax==0.11.2
run_tests tests/{matmul,moe} -k empty
