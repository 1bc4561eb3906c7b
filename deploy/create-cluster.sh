#!/bin/sh
# Forms a Redis Cluster of the given HOST:PORT nodes, unless they are one already, and waits until it is whole.
set -eu

state() { redis-cli -h "${1%:*}" -p "${1##*:}" cluster info; }

state "$1" | grep -q cluster_slots_assigned:16384 || redis-cli --cluster create "$@" --cluster-yes
for node; do
    until state "$node" | grep -q cluster_state:ok; do sleep 1; done
done
