# Sourced by the other scripts: makes .venv, installs ortclip there with the given requirements, and activates it.
setup() {
    cd "$(dirname "${BASH_SOURCE[0]}")/.."
    [ -x .venv/bin/pip ] || "${PYTHON:-python3}" -m venv .venv
    export PATH="$PWD/.venv/bin:$PATH" ORT_DISABLE_TELEMETRY=1
    pip install --quiet --disable-pip-version-check --editable "$@" >&2
}
