#!/usr/bin/env bash
# released.sh PYTHON: runs the examples and the manual's code of the last release on today's package.
set -euo pipefail
python=$(realpath --no-symlinks "$1")
release=0ad896e
cd "$(dirname "$0")/../.."
if ! git cat-file -e "$release" 2>/dev/null; then
  echo "Skipped: this clone's history lacks $release."
  exit
fi
has_granite=$("$python" tests/fresh/granite_is_served.py)
old=$(mktemp -d)
trap 'rm -rf "$old"' EXIT
git archive "$release" README.md docs examples tests | tar -x -C "$old"
cd "$old"

"$python" -m pytest --quiet tests/test_docs.py -k "not links"
"$python" examples/row_parallel.py
if $has_granite; then
  "$python" examples/generate.py --max-tokens 16 | grep Paris
  "$python" examples/distill.py --layer 1 --steps 2
  "$python" examples/finetune.py --steps 2 --batch 32 --held-out 32 --output "$old"
fi
