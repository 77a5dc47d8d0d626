#!/usr/bin/env bash
# Puts what the slow tests need under .cache/, unless it is there already: gcloud, PyTorch,
# and Prism, Beam's portable runner. As root, it also installs Debian's Chromium. A tool that cannot
# be had is reported, and its tests skip.
#   scripts/install_tools.sh [gcloud] [torch] [prism] [chromium]    only those
set -euo pipefail
cd "$(dirname "$0")/.."

beam=$(sed -n 's/^apache-beam==//p' requirements/constraints.txt)

install_gcloud() {
  [[ -x .cache/gcloud/bin/gcloud ]] || command -v gcloud >/dev/null ||
    micromamba create --yes --quiet --prefix "$PWD/.cache/gcloud" --channel conda-forge google-cloud-sdk
}

# Built for the shortest wait: no optimising, no debug data, no C.
install_prism() {
  [[ -x .cache/prism/$beam/prism ]] ||
    CGO_ENABLED=0 GOGC=400 GOBIN="$PWD/.cache/prism/$beam" \
      nice go install -gcflags='all=-N -l -dwarf=false' -ldflags='-s -w' \
      "github.com/apache/beam/sdks/v2/go/cmd/prism@v$beam"
}

# PyPI's PyTorch brings gigabytes of CUDA. Beside this one goes only what a reader needs.
install_torch() {
  [[ -f .cache/torch/installed ]] ||
    micromamba create --yes --quiet --prefix "$PWD/.cache/torch" --channel conda-forge \
      python=3.12 pip pytorch-cpu torchvision || return
  # The marker is a copy of the requirements, so that a new one is installed too.
  cmp --silent requirements/base.txt .cache/torch/installed || {
    .cache/torch/bin/python -m pip install --requirement requirements/base.txt &&
      cp requirements/base.txt .cache/torch/installed
  }
}

install_chromium() {
  command -v chromium chromium-browser chrome ||
    { apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends chromium; }
}

mkdir -p .cache
[[ $# -gt 0 ]] || set -- torch gcloud prism chromium
for tool in "$@"; do
  needs=micromamba
  [[ $tool != prism ]] || needs=Go
  [[ $tool != chromium ]] || needs="apt-get and root"
  "install_$tool" >".cache/$tool.log" 2>&1 ||
    echo "No $tool, so its tests will skip. It needs $needs; see .cache/$tool.log." >&2
done
