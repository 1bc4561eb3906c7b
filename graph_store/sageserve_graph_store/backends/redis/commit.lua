-- Appends an entry if the head has not moved and its precondition holds. This is an update's commit point.
-- It then applies the steps that it is given, with `apply_step` from step.lua.
local meta, log, receipts, receipt_order, lease = unpack(KEYS, 1, 5)
local previous, head, sequence, change, fences, writer, header = unpack(ARGV, 1, 7)
local max_entries, max_bytes, max_receipts = tonumber(ARGV[8]), tonumber(ARGV[9]), tonumber(ARGV[10])
local receipt_bytes, expected_existence = tonumber(ARGV[11]), ARGV[12]

-- The other arguments are lists, each preceded by its length. This returns the next one's first and last index.
local next_key, next_argument = 6, 13
local function take_list()
  local first = next_argument + 1
  next_argument = first + tonumber(ARGV[next_argument])
  return first, next_argument - 1
end

local current = redis.call('HMGET', meta, 'head', 'fences', 'repairing')
if current[3] then return 'repairing' end
local holder = redis.call('GET', lease)
if current[1] ~= previous or (holder and holder ~= writer) then return 'moved' end

local first, last = take_list()
for i = first, last do
  if redis.call('HEXISTS', receipts, ARGV[i]) == 1 then return 'refused' end
end
first, last = take_list()
for i = first, last do
  if redis.call('SISMEMBER', KEYS[next_key], ARGV[i]) ~= expected_existence:byte(i - first + 1) then return 'refused' end
end
if first <= last then next_key = next_key + 1 end
first, last = take_list()
for i = first, last do
  if redis.call('ZSCORE', KEYS[next_key], ARGV[i]) then return 'refused' end
  next_key = next_key + 1
end

redis.call('XADD', log, sequence .. '-0', 'previous', previous, 'head', head, 'change', change)
redis.call('HSET', meta, 'head', head, 'previous_fences', current[2], 'fences', fences)
if header ~= '' then redis.call('HSET', meta, 'header', header) end
if holder then redis.call('DEL', lease) end

-- Trim the log. The newest entry is always kept, since it may be unapplied.
local bytes, entries = redis.call('HINCRBY', meta, 'log_bytes', #change), redis.call('XLEN', log)
for _ = 1, 2000 do
  if entries == 1 or (entries <= max_entries and bytes <= max_bytes) then break end
  local oldest = redis.call('XRANGE', log, '-', '+', 'COUNT', 1)[1]
  entries = entries - redis.call('XTRIM', log, 'MAXLEN', entries - 1)
  bytes = redis.call('HINCRBY', meta, 'log_bytes', -#oldest[2][6])
end

local receipt_count = 0
first, last = take_list()
for i = first, last, 2 do
  for _ = 1, #ARGV[i + 1] / receipt_bytes do redis.call('RPUSH', receipt_order, '') end
  redis.call('HSET', receipts, ARGV[i], ARGV[i + 1])
  receipt_count = redis.call('RPUSH', receipt_order, ARGV[i])
end
for _ = max_receipts + 1, receipt_count do
  redis.call('HDEL', receipts, redis.call('LPOP', receipt_order))
end

-- Each remaining list is a step: its number of keys, and then its arguments.
while next_argument <= #ARGV do
  first = take_list()
  local state_key = next_key
  next_key = next_key + tonumber(ARGV[first])
  if apply_step(state_key, next_key - 1, first + 1) ~= 'applied' then return 'unapplied' end
end
return 'committed'
