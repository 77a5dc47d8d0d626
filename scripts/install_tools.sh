#!/usr/bin/env bash
# Puts what the slow tests need under .cache/, unless it is there already: gcloud, PyTorch,
# and Beam's job server for Flink. A tool that cannot be had is reported, and its tests skip.
set -euo pipefail
cd "$(dirname "$0")/.."

FLINK=1.20
beam=$(sed -n 's/^apache-beam==//p' requirements/constraints.txt)
job_server=beam-runners-flink-$FLINK-job-server

install_gcloud() {
  [[ -x .cache/gcloud/bin/gcloud ]] || command -v gcloud >/dev/null ||
    micromamba create --yes --quiet --prefix "$PWD/.cache/gcloud" --channel conda-forge google-cloud-sdk
}

install_job_server() {
  [[ -f .cache/flink/$job_server-$beam.jar ]] ||
    mvn --batch-mode --quiet dependency:copy \
      "-Dartifact=org.apache.beam:$job_server:$beam" "-DoutputDirectory=$PWD/.cache/flink"
}

# PyPI's PyTorch brings gigabytes of CUDA. Beside this one goes only what a reader needs.
install_torch() {
  [[ -f .cache/torch/installed ]] || {
    micromamba create --yes --quiet --prefix "$PWD/.cache/torch" --channel conda-forge \
      python=3.12 pip pytorch-cpu torchvision &&
      .cache/torch/bin/python -m pip install --requirement requirements/base.txt &&
      touch .cache/torch/installed
  }
}

mkdir -p .cache
install_torch >.cache/torch.log 2>&1 ||
  echo "No PyTorch, so its test will skip. It needs micromamba; see .cache/torch.log." >&2
install_gcloud >.cache/gcloud.log 2>&1 ||
  echo "No gcloud, so its tests will skip. It needs micromamba; see .cache/gcloud.log." >&2
install_job_server >.cache/flink.log 2>&1 ||
  echo "No $job_server $beam, so the Flink tests will skip. It needs mvn; see .cache/flink.log." >&2
