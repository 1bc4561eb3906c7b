#!lua flags=allow-oom
-- Makes a staged generation the live graph. This is a replacement's commit point.
local building, staged_meta, staged_log, meta = unpack(KEYS, 1, 4)
local generation, expected_head = ARGV[1], ARGV[2]

if redis.call('GET', building) ~= generation then return 'superseded' end
if expected_head ~= '' and redis.call('HGET', meta, 'head') ~= expected_head then return 'superseded' end
redis.call('RENAME', staged_meta, meta)
redis.call('HSET', meta, 'log_bytes', 0)
-- The keys after the first four are the old graph's log and request ids.
redis.call('UNLINK', building, staged_log, unpack(KEYS, 5))
return 'switched'
