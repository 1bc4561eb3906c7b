#!lua flags=allow-oom
-- Deletes the log up to a sequence number. XTRIM only marks some entries as deleted, so the stream is rewritten.
local meta, log = unpack(KEYS)
local graph_uid, last = ARGV[1], tonumber(ARGV[2])

local head = redis.call('HGET', meta, 'head')
if not head or not string.find(head, graph_uid, 1, true) then return end

local retained, bytes = redis.call('XRANGE', log, last + 1, '+'), 0
redis.call('DEL', log)
for _, entry in ipairs(retained) do
  redis.call('XADD', log, entry[1], unpack(entry[2]))
  bytes = bytes + #entry[2][6]
end
redis.call('HSET', meta, 'log_bytes', bytes)
