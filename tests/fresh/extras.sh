#!/usr/bin/env bash
# extras.sh PYTHON: uses the package alone, and with each extra, in an environment that holds no more.
source "$(dirname "$0")/common.sh"

code_of() { awk '/^```/ { inside = /python/; next } inside' "clone/$1"; }

start_with() {
  new_environment
  install "$wheel$1"
  "$python" -m pip check
}

find_wheel
echo "== No extra"
start_with ""
code_of README.md | "$python" -
"$python" -m jax_megamoe info
"$python" -m jax_megamoe check

extras=$("$python" -c '
from importlib.metadata import metadata
print(*metadata("jax_megamoe").get_all("Provides-Extra"))')
for extra in $extras; do
  echo "== The extra $extra"
  case $extra in
    cuda*)
      # Without a GPU, all that can be shown is that jax, its plugin and jaxlib are of one release.
      new_environment
      "$python" -m pip install --dry-run "$wheel[$extra]" |
        grep --extended-regexp '^Would install .*\bjax-([0-9]\S*) .*plugin-\1 .*jaxlib-\1 '
      ;;
    flax)
      start_with "[flax]"
      "$python" -c 'import jax_megamoe.linen, jax_megamoe.nnx'
      ;;
    checkpoints)
      start_with "[checkpoints]"
      "$python" -c 'import jax_megamoe.checkpoints'
      install "$wheel[flax,checkpoints]"
      has_granite=$("$python" clone/tests/fresh/granite_is_served.py)
      if $has_granite; then
        "$python" -c 'from jax_megamoe.nnx import MoE
MoE.from_pretrained("ibm-granite/granite-3.1-1b-a400m-instruct", 0)'
      fi
      ;;
    examples)
      start_with "[examples]"
      clone/tests/fresh/examples.sh "$python"
      has_granite=$("$python" clone/tests/fresh/granite_is_served.py)
      if $has_granite; then
        code_of docs/tutorial.md | "$python" -
      fi
      ;;
    *)
      echo "extras.sh has no check of this extra" >&2
      exit 1
      ;;
  esac
done
