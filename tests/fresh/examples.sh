#!/usr/bin/env bash
# examples.sh PYTHON: runs every example in that interpreter's environment, and installs nothing.
set -euo pipefail
python=$1
here=$(dirname "$0")

has_granite=$("$python" "$here/granite_is_served.py")

for example in "$here"/../../examples/*.py; do
  name=$(basename "$example")
  echo "== examples/$name"
  if ! $has_granite && grep --quiet '^import granite' "$example"; then
    "$python" "$example" --help >/dev/null
  elif [ "$name" = generate.py ]; then
    answer=$("$python" "$example" --max-tokens 16)
    echo "$answer"
    grep --quiet Paris <<<"$answer"
    grep --quiet --extended-regexp 'implementation="(cpu|cuda)"' <<<"$answer"
  elif [ "$name" = finetune.py ]; then
    folder=$(mktemp -d)
    "$python" "$example" --steps 2 --batch 32 --held-out 32 --output "$folder"
    rm -r "$folder"
  elif [ "$name" = distill.py ]; then
    "$python" "$example" --layer 1 --steps 2
  elif [ "$name" = many_hosts.py ]; then
    "$python" "$example" --steps 3
  else
    "$python" "$example"
  fi
done
