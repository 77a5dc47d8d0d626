#!/usr/bin/env bash
# Launches the template. Each NAME=VALUE is an option of its command; later flags are gcloud's.
#   templates/run.sh gs://BUCKET/shardwright.json NAME=VALUE... --project P --region R [flags]
set -euo pipefail

if [[ $# -lt 2 || $1 != gs://* || $2 != [a-z]*=* ]]; then
  sed -n '2,3s/^# //p' "$0" >&2
  exit 2
fi
template=$1
shift

parameters=()
while [[ $# -gt 0 && $1 == [a-z]*=* ]]; do
  # gcloud splits at commas, unless it is given another separator. Find one that the value lacks.
  separator=';'
  while [[ $1 == *"$separator"* ]]; do separator+='~'; done
  parameters+=("--parameters=^$separator^$1")
  shift
done

exec gcloud dataflow flex-template run "${JOB_NAME:-shardwright-$(date -u +%Y%m%d-%H%M%S)}" \
  --template-file-gcs-location "$template" "${parameters[@]}" "$@"
