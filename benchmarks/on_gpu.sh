#!/usr/bin/env bash
# The CUDA tests and every speed table on a GPU. Arguments go to versus.py, such as --jaxmarl COMMAND.
set -euo pipefail
cd "$(dirname "$0")/.."

pytest -n 0 tests/run/test_cuda.py
python benchmarks/versus.py --device cuda "$@"
python benchmarks/combat_steps.py --device cuda --envs 8192
python benchmarks/speed.py --device cuda
python benchmarks/seeds_at_once.py --device cuda
