#!/bin/sh
# Installs each argument into a fresh environment and runs the demo there, outside the checkout.
set -eu
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
unset PYTHONPATH

"${PYTHON:-python3}" -m venv "$scratch/venv"
python=$scratch/venv/bin/python
cp "$checkout/examples/demo.py" "$scratch"

for package in "$@"; do
  echo "== $package"
  "$python" -m pip install --quiet --constraint "$checkout/requirements-dev.txt" "$package"
  (
    cd "$scratch"
    export FERRITE_CACHE_DIR="$scratch/cache"
    # Nothing imports ferrite here, so only the entry point can find it.
    "$python" -c 'import torch
assert torch.compile(lambda x: x + 1, backend="ferrite")(torch.ones(3)).tolist() == [2, 2, 2]'
    "$python" demo.py
  )
  "$python" -m pip uninstall --quiet --yes torch-ferrite
  rm -rf "$scratch/cache"
done
