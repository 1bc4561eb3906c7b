#!/bin/sh
# Installs PostgreSQL's server through the system's package manager, if it is missing.
set -eu

command -v initdb >/dev/null && exit 0
ls /usr/lib/postgresql/*/bin/initdb >/dev/null 2>&1 && exit 0
as_root=$([ "$(id -u)" = 0 ] || echo sudo)
if command -v apt-get >/dev/null; then
    $as_root apt-get update -qq
    $as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq postgresql
elif command -v dnf >/dev/null; then
    $as_root dnf install -y postgresql-server
elif command -v brew >/dev/null; then
    brew install postgresql@18
    brew link postgresql@18
else
    echo "The tests need PostgreSQL's initdb and postgres on the PATH. Install them, and run this again." >&2
    exit 1
fi
