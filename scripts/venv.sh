# Sourced by the run scripts, from the top of the checkout.

# ensure_venv FOLDER EXTRAS [NO_DEPS_FILE]
# Installs this checkout into a venv at the locked versions, unless that is done, and activates it.
ensure_venv() {
  local venv=$1 extras=$2 no_deps=${3:-} python=${PYTHON:-python3} wanted
  wanted=$({ echo "$PWD $extras"; cat setup.py requirements/*.txt; } | cksum)
  if [[ "$(cat "$venv/installed" 2>/dev/null)" != "$wanted" ]]; then
    if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
      echo "Shardwright needs Python 3.11 or later. Name one, as in: PYTHON=python3.12 $0" >&2
      return 1
    fi
    echo "Installing into $venv. This happens only once." >&2
    "$python" -m venv "$venv"
    # pip installs only uv, which installs the rest in a fifth of pip's time.
    "$venv/bin/python" -m pip install --quiet --disable-pip-version-check \
      --constraint requirements/constraints.txt uv >&2
    local install=("$venv/bin/uv" pip install --quiet --native-tls --python "$venv")
    "${install[@]}" -c requirements/constraints.txt --editable ".$extras" >&2
    if [[ -n "$no_deps" ]]; then
      "${install[@]}" --no-deps -r "$no_deps" >&2
    fi
    echo "$wanted" > "$venv/installed"
  fi
  PATH="$(cd "$venv/bin" && pwd):$PATH"
}
