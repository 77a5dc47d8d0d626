#!/usr/bin/env bash
# Builds the image with Cloud Build, pushes it, and writes the template that names it.
#   templates/build.sh [--attach] PROJECT IMAGE gs://BUCKET/NAME.json [flex-template build flags]
# With --attach, the template runs attach in place of convert, and its image has the extra train.
set -euo pipefail

metadata=templates/metadata.json extra=
if [[ ${1:-} == --attach ]]; then
  metadata=templates/attach_metadata.json extra=,_EXTRA=train
  shift
fi

if [[ $# -lt 3 || $3 != gs://* ]]; then
  sed -n '2,4s/^# //p' "$0" >&2
  exit 2
fi
project=$1 image=$2 template=$3
shift 3
cd "$(dirname "$0")/.."

# Only these are uploaded, whatever else lies in the checkout.
context=$(mktemp -d)
trap 'rm -rf "$context"' EXIT
tar --create --file - --exclude __pycache__ \
  setup.py pyproject.toml MANIFEST.in README.md LICENSE requirements beam_pipeline templates |
  tar --extract --file - --directory "$context"

# Beside the template, because gcloud's own bucket takes the right to list and create buckets.
gcloud builds submit "$context" --project "$project" \
  --gcs-source-staging-dir "${template%/*}/build" \
  --config templates/cloudbuild.yaml --substitutions "_IMAGE=$image$extra"
gcloud dataflow flex-template build "$template" --project "$project" \
  --image "$image" --sdk-language PYTHON --metadata-file "$metadata" "$@"
