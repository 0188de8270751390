#!/usr/bin/env bash
# Usage: versions.sh PYTHON SET...   Runs the tests that touch the libraries' internals, on all sets at once.
set -euo pipefail
python=$1
shift
jobs=()
for set in "$@"; do
  # The newest packages register pytest plug-ins that the older ones lack.
  PYTHONPATH=".stacks/$set" HF_HUB_OFFLINE=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
    "$python" -m pytest -q -p no:cacheprovider tests/test_versions.py \
    tests/optim tests/integrations/test_{hook,hosts}.py -k "not mixtral" &  # their experts are not fused
  jobs+=($!)
done
for job in "${jobs[@]}"; do wait "$job"; done
