#!/usr/bin/env bash
# Rewrites requirements/constraints.txt. Pins that still fit are kept; pass --upgrade to move them.
set -euo pipefail
cd "$(dirname "$0")/../requirements"
uv pip compile --quiet --universal --python-version 3.11 --no-annotate --no-header "$@" \
  base.txt convert.txt array-record.txt heic.txt s3.txt search.txt train.txt test.txt \
  --output-file constraints.txt
