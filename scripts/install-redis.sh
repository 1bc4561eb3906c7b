#!/bin/sh
# Installs redis-server through the system's package manager, if it is missing.
set -eu

command -v "${REDIS_SERVER:-redis-server}" >/dev/null && exit 0
as_root=$([ "$(id -u)" = 0 ] || echo sudo)
if command -v apt-get >/dev/null; then
    $as_root apt-get update -qq
    $as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq redis-server
elif command -v dnf >/dev/null; then
    $as_root dnf install -y /usr/bin/redis-server
elif command -v brew >/dev/null; then
    brew install redis
else
    echo "The tests need redis-server 7 or later on the PATH. Install it, and run this again." >&2
    exit 1
fi
