-- Applies one step of an entry to one partition, at most once and in order.
-- The fence keeps a stalled writer from restoring what a later entry removed.
-- The step's keys are KEYS[state_key] to KEYS[last_key], and its arguments begin at ARGV[first_argument].
local function apply_step(state_key, last_key, first_argument)
  local KEYS, ARGV, call = KEYS, ARGV, redis.call
  local state, ids, first_key = KEYS[state_key], KEYS[state_key + 1], state_key + 2
  local version, previous, step, required_step, is_last, kind = unpack(ARGV, first_argument, first_argument + 5)
  local WEIGHT_MARK = 254 -- first byte of a weight entry, which is not counted as a half-edge

  local fence = call('HMGET', state, 'version', 'step')
  local fence_version, fence_step = fence[1] or '', fence[2] or 'done'
  if fence_version == version then
    if fence_step == 'done' or tonumber(fence_step) >= tonumber(step) then return 'applied' end
  elseif fence_version == previous and fence_step == 'done' then
    fence_step = 0
  else
    return 'elsewhere'
  end
  if tonumber(fence_step) < tonumber(required_step) then return 'early' end

  local value, edge_delta = first_argument + 6, 0
  local linking = kind == 'link' or kind == 'link-outgoing'
  if linking or kind == 'unlink' or kind == 'unlink-outgoing' then
    -- The first value holds each key's number of members. The members follow, after their scores if linking.
    local counts, command, values_each = ARGV[value], linking and 'ZADD' or 'ZREM', linking and 2 or 1
    for key = first_key, last_key do
      local low, high = string.byte(counts, 2 * (key - first_key) + 1, 2 * (key - first_key) + 2)
      local last = value + (low + 256 * high) * values_each
      local changed = call(command, KEYS[key], unpack(ARGV, value + 1, last))
      if string.byte(ARGV[last]) ~= WEIGHT_MARK then edge_delta = edge_delta + changed end
      value = last
    end
    if not linking then edge_delta = -edge_delta end
  elseif kind == 'put' then
    for key = first_key, last_key do
      call('SADD', ids, ARGV[value])
      call('SET', KEYS[key], ARGV[value + 1])
      value = value + 2
    end
  elseif kind == 'drop' then
    for key = first_key, last_key, 3 do
      if string.byte(ARGV[value]) ~= WEIGHT_MARK then edge_delta = edge_delta - call('ZCARD', KEYS[key]) end
      call('UNLINK', KEYS[key], KEYS[key + 1], KEYS[key + 2])
      call('SREM', ids, ARGV[value])
      value = value + 1
    end
  end

  if edge_delta ~= 0 and not string.find(kind, 'outgoing') then call('HINCRBY', state, 'ends', edge_delta) end
  call('HSET', state, 'version', version, 'step', is_last == '1' and 'done' or step)
  return 'applied'
end
