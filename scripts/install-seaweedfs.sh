#!/bin/sh
# Installs SeaweedFS, the S3-compatible server of the tests, if it is missing.
set -eu

command -v weed >/dev/null && exit 0
[ -x .venv/seaweedfs/bin/weed ] && exit 0
if conda=$(command -v micromamba || command -v mamba || command -v conda); then
    "$conda" create --yes --quiet --prefix "$PWD/.venv/seaweedfs" --override-channels --channel conda-forge seaweedfs
elif command -v brew >/dev/null; then
    brew install seaweedfs
else
    echo "The tests need SeaweedFS. Put its weed, or micromamba, on the PATH, and run this again." >&2
    exit 1
fi
