-- rocpd's views. Every join also matches the GUID, so that they still hold when files are merged.
-- `top_kernels` and `top` are in microseconds.

CREATE VIEW code_objects AS
SELECT r.id, r.guid, r.nid, p.pid, a.absolute_index AS agent_abs_index, r.uri, r.load_base, r.load_size,
  r.load_delta, r.storage_type AS storage_type_str, json_extract(r.extdata, '$.size') AS code_object_size,
  json_extract(r.extdata, '$.storage_type') AS storage_type,
  json_extract(r.extdata, '$.memory_base') AS memory_base,
  json_extract(r.extdata, '$.memory_size') AS memory_size
FROM rocpd_info_code_object r
JOIN rocpd_info_process p ON p.id = r.pid AND p.guid = r.guid
JOIN rocpd_info_agent a ON a.id = r.agent_id AND a.guid = r.guid;

CREATE VIEW kernel_symbols AS
SELECT r.id, r.guid, r.nid, p.pid, r.code_object_id, r.kernel_name, r.display_name, r.kernel_object,
  r.kernarg_segment_size, r.kernarg_segment_alignment, r.group_segment_size, r.private_segment_size,
  r.sgpr_count, r.arch_vgpr_count, r.accum_vgpr_count,
  json_extract(r.extdata, '$.size') AS kernel_symbol_size,
  json_extract(r.extdata, '$.kernel_id') AS kernel_id,
  json_extract(r.extdata, '$.kernel_code_entry_byte_offset') AS kernel_code_entry_byte_offset,
  json_extract(r.extdata, '$.formatted_kernel_name') AS formatted_kernel_name,
  json_extract(r.extdata, '$.demangled_kernel_name') AS demangled_kernel_name,
  json_extract(r.extdata, '$.truncated_kernel_name') AS truncated_kernel_name,
  json_extract(r.extdata, '$.kernel_address.handle') AS kernel_address
FROM rocpd_info_kernel_symbol r
JOIN rocpd_info_process p ON p.id = r.pid AND p.guid = r.guid;

CREATE VIEW processes AS
SELECT n.id AS nid, n.machine_id, n.system_name, n.hostname, n.release AS system_release,
  n.version AS system_version, r.guid, r.ppid, r.pid, r.init, r.start, r.end, r.fini, r.command
FROM rocpd_info_process r
JOIN rocpd_info_node n ON n.id = r.nid AND n.guid = r.guid;

CREATE VIEW threads AS
SELECT n.id AS nid, n.machine_id, n.system_name, n.hostname, n.release AS system_release,
  n.version AS system_version, r.guid, p.ppid, p.pid, r.tid, r.start, r.end, r.name
FROM rocpd_info_thread r
JOIN rocpd_info_process p ON p.id = r.pid AND p.guid = r.guid
JOIN rocpd_info_node n ON n.id = r.nid AND n.guid = r.guid;

CREATE VIEW regions AS
SELECT r.id, r.guid, category.string AS category, s.string AS name, r.nid, p.pid, t.tid, r.start, r.end,
  r.end - r.start AS duration, r.event_id, e.stack_id, e.parent_stack_id, e.correlation_id AS corr_id,
  e.extdata, e.call_stack, e.line_info
FROM rocpd_region r
JOIN rocpd_event e ON e.id = r.event_id AND e.guid = r.guid
JOIN rocpd_string category ON category.id = e.category_id AND category.guid = r.guid
JOIN rocpd_string s ON s.id = r.name_id AND s.guid = r.guid
JOIN rocpd_info_process p ON p.id = r.pid AND p.guid = r.guid
JOIN rocpd_info_thread t ON t.id = r.tid AND t.guid = r.guid;

CREATE VIEW region_args AS
SELECT r.id, r.guid, r.nid, p.pid, a.type, a.name, a.value
FROM rocpd_region r
JOIN rocpd_arg a ON a.event_id = r.event_id AND a.guid = r.guid
JOIN rocpd_info_process p ON p.id = r.pid AND p.guid = r.guid;

CREATE VIEW samples AS
SELECT r.id, r.guid, category.string AS category, s.string AS name, track.nid, p.pid, t.tid, r.timestamp,
  r.event_id, e.stack_id, e.parent_stack_id, e.correlation_id AS corr_id, e.extdata, e.call_stack,
  e.line_info
FROM rocpd_sample r
JOIN rocpd_event e ON e.id = r.event_id AND e.guid = r.guid
JOIN rocpd_string category ON category.id = e.category_id AND category.guid = r.guid
JOIN rocpd_track track ON track.id = r.track_id AND track.guid = r.guid
JOIN rocpd_string s ON s.id = track.name_id AND s.guid = r.guid
JOIN rocpd_info_process p ON p.id = track.pid AND p.guid = r.guid
JOIN rocpd_info_thread t ON t.id = track.tid AND t.guid = r.guid;

CREATE VIEW sample_regions AS
SELECT id, guid, category, name, nid, pid, tid, timestamp AS start, timestamp AS "END", 0 AS duration,
  event_id, stack_id, parent_stack_id, corr_id, extdata, call_stack, line_info
FROM samples;

CREATE VIEW regions_and_samples AS
SELECT *
FROM regions
UNION ALL SELECT * FROM sample_regions;

CREATE VIEW kernels AS
SELECT r.id, r.guid, t.tid, category.string AS category, region.string AS region, k.display_name AS name,
  r.nid, p.pid, a.absolute_index AS agent_abs_index, a.logical_index AS agent_log_index,
  a.type_index AS agent_type_index, a.type AS agent_type, k.code_object_id, r.kernel_id, r.dispatch_id,
  r.stream_id, r.queue_id, q.name AS queue, s.name AS stream, r.start, r.end, r.end - r.start AS duration,
  r.grid_size_x AS grid_x, r.grid_size_y AS grid_y, r.grid_size_z AS grid_z,
  r.workgroup_size_x AS workgroup_x, r.workgroup_size_y AS workgroup_y, r.workgroup_size_z AS workgroup_z,
  r.group_segment_size AS lds_size, r.private_segment_size AS scratch_size, k.arch_vgpr_count AS vgpr_count,
  k.accum_vgpr_count, k.sgpr_count, k.group_segment_size AS static_lds_size,
  k.private_segment_size AS static_scratch_size, e.stack_id, e.parent_stack_id, e.correlation_id AS corr_id
FROM rocpd_kernel_dispatch r
JOIN rocpd_event e ON e.id = r.event_id AND e.guid = r.guid
JOIN rocpd_string category ON category.id = e.category_id AND category.guid = r.guid
JOIN rocpd_string region ON region.id = r.region_name_id AND region.guid = r.guid
JOIN rocpd_info_kernel_symbol k ON k.id = r.kernel_id AND k.guid = r.guid
JOIN rocpd_info_agent a ON a.id = r.agent_id AND a.guid = r.guid
JOIN rocpd_info_queue q ON q.id = r.queue_id AND q.guid = r.guid
LEFT JOIN rocpd_info_stream s ON s.id = r.stream_id AND s.guid = r.guid
JOIN rocpd_info_process p ON p.id = r.pid AND p.guid = r.guid
JOIN rocpd_info_thread t ON t.id = r.tid AND t.guid = r.guid;

CREATE VIEW pmc_info AS
SELECT r.id, r.guid, r.nid, p.pid, a.absolute_index AS agent_abs_index, r.is_constant, r.is_derived, r.name,
  r.description, r.block, r.expression
FROM rocpd_info_pmc r
JOIN rocpd_info_process p ON p.id = r.pid AND p.guid = r.guid
JOIN rocpd_info_agent a ON a.id = r.agent_id AND a.guid = r.guid;

CREATE VIEW pmc_events AS
SELECT r.id, r.guid, r.pmc_id, r.event_id, k.category, k.name, k.nid, k.pid, k.dispatch_id, k.start, k.end,
  k.duration, c.name AS counter_name, r.value AS counter_value
FROM rocpd_pmc_event r
JOIN rocpd_info_pmc c ON c.id = r.pmc_id AND c.guid = r.guid
JOIN rocpd_kernel_dispatch d ON d.event_id = r.event_id AND d.guid = r.guid
JOIN kernels k ON k.id = d.id AND k.guid = r.guid;

CREATE VIEW events_args AS
SELECT r.event_id, category.string AS category, e.stack_id, e.parent_stack_id, e.correlation_id,
  r.position AS arg_position, r.type AS arg_type, r.name AS arg_name, r.value AS arg_value, e.call_stack,
  e.line_info, r.extdata
FROM rocpd_arg r
JOIN rocpd_event e ON e.id = r.event_id AND e.guid = r.guid
JOIN rocpd_string category ON category.id = e.category_id AND category.guid = r.guid;

CREATE VIEW stream_args AS
SELECT r.id AS argument_id, r.event_id, r.position AS arg_position, r.type AS arg_type, r.value AS arg_value,
  s.id AS stream_id, s.nid, p.pid, s.name AS stream_name, s.extdata
FROM rocpd_arg r
JOIN rocpd_info_stream s ON s.id = json_extract(r.extdata, '$.stream_id') AND s.guid = r.guid
JOIN rocpd_info_process p ON p.id = s.pid AND p.guid = r.guid
WHERE r.name = 'stream';

CREATE VIEW memory_copies AS
SELECT r.id, r.guid, category.string AS category, r.nid, p.pid, t.tid, r.start, r.end,
  r.end - r.start AS duration, n.string AS name, region.string AS region_name, r.stream_id, r.queue_id,
  s.name AS stream_name, q.name AS queue_name, r.size, dst.name AS dst_device,
  dst.absolute_index AS dst_agent_abs_index, dst.logical_index AS dst_agent_log_index,
  dst.type_index AS dst_agent_type_index, dst.type AS dst_agent_type, r.dst_address, src.name AS src_device,
  src.absolute_index AS src_agent_abs_index, src.logical_index AS src_agent_log_index,
  src.type_index AS src_agent_type_index, src.type AS src_agent_type, r.src_address, e.stack_id,
  e.parent_stack_id, e.correlation_id AS corr_id
FROM rocpd_memory_copy r
JOIN rocpd_event e ON e.id = r.event_id AND e.guid = r.guid
JOIN rocpd_string category ON category.id = e.category_id AND category.guid = r.guid
JOIN rocpd_string n ON n.id = r.name_id AND n.guid = r.guid
LEFT JOIN rocpd_string region ON region.id = r.region_name_id AND region.guid = r.guid
JOIN rocpd_info_agent dst ON dst.id = r.dst_agent_id AND dst.guid = r.guid
JOIN rocpd_info_agent src ON src.id = r.src_agent_id AND src.guid = r.guid
LEFT JOIN rocpd_info_queue q ON q.id = r.queue_id AND q.guid = r.guid
LEFT JOIN rocpd_info_stream s ON s.id = r.stream_id AND s.guid = r.guid
JOIN rocpd_info_process p ON p.id = r.pid AND p.guid = r.guid
JOIN rocpd_info_thread t ON t.id = r.tid AND t.guid = r.guid;

CREATE VIEW memory_allocations AS
SELECT r.id, r.guid, category.string AS category, r.nid, p.pid, t.tid, r.start, r.end,
  r.end - r.start AS duration, r.type, r.level, a.name AS agent_name, a.absolute_index AS agent_abs_index,
  a.logical_index AS agent_log_index, a.type_index AS agent_type_index, a.type AS agent_type, r.address,
  r.size, r.queue_id, q.name AS queue_name, r.stream_id, s.name AS stream_name, e.stack_id,
  e.parent_stack_id, e.correlation_id AS corr_id
FROM rocpd_memory_allocate r
JOIN rocpd_event e ON e.id = r.event_id AND e.guid = r.guid
JOIN rocpd_string category ON category.id = e.category_id AND category.guid = r.guid
LEFT JOIN rocpd_info_agent a ON a.id = r.agent_id AND a.guid = r.guid
LEFT JOIN rocpd_info_queue q ON q.id = r.queue_id AND q.guid = r.guid
LEFT JOIN rocpd_info_stream s ON s.id = r.stream_id AND s.guid = r.guid
JOIN rocpd_info_process p ON p.id = r.pid AND p.guid = r.guid
JOIN rocpd_info_thread t ON t.id = r.tid AND t.guid = r.guid;

CREATE VIEW scratch_memory AS
SELECT r.id, r.guid, r.nid, p.pid, r.type AS operation, a.name AS agent_name,
  a.absolute_index AS agent_abs_index, a.logical_index AS agent_log_index, a.type_index AS agent_type_index,
  a.type AS agent_type, r.queue_id, t.tid, json_extract(r.extdata, '$.flags') AS alloc_flags, r.start, r.end,
  r.end - r.start AS duration, r.size, r.address, e.correlation_id, e.stack_id, e.parent_stack_id,
  e.correlation_id AS corr_id, category.string AS category, e.extdata AS event_extdata
FROM rocpd_memory_allocate r
JOIN rocpd_event e ON e.id = r.event_id AND e.guid = r.guid
JOIN rocpd_string category ON category.id = e.category_id AND category.guid = r.guid
LEFT JOIN rocpd_info_agent a ON a.id = r.agent_id AND a.guid = r.guid
JOIN rocpd_info_process p ON p.id = r.pid AND p.guid = r.guid
JOIN rocpd_info_thread t ON t.id = r.tid AND t.guid = r.guid
WHERE r.level = 'SCRATCH';

CREATE VIEW counters_collection AS
SELECT min(r.id) AS id, r.guid, k.dispatch_id, k.kernel_id, r.event_id, k.corr_id AS correlation_id,
  k.stack_id, k.parent_stack_id, k.pid, k.tid, d.agent_id, k.agent_abs_index, k.agent_log_index,
  k.agent_type_index, k.agent_type, k.queue_id, d.grid_size_x, d.grid_size_y, d.grid_size_z,
  k.grid_x * k.grid_y * k.grid_z AS grid_size, k.name AS kernel_name, k.region AS kernel_region,
  d.workgroup_size_x, d.workgroup_size_y, d.workgroup_size_z,
  k.workgroup_x * k.workgroup_y * k.workgroup_z AS workgroup_size, k.lds_size AS lds_block_size,
  k.scratch_size, k.vgpr_count, k.accum_vgpr_count, k.sgpr_count, c.name AS counter_name,
  c.symbol AS counter_symbol, c.component, c.description, c.block, c.expression, c.value_type,
  c.id AS counter_id, sum(r.value) AS value, k.start, k.end, c.is_constant, c.is_derived, k.duration,
  k.category, k.nid, r.extdata, k.code_object_id
FROM rocpd_pmc_event r
JOIN rocpd_info_pmc c ON c.id = r.pmc_id AND c.guid = r.guid
JOIN rocpd_kernel_dispatch d ON d.event_id = r.event_id AND d.guid = r.guid
JOIN kernels k ON k.id = d.id AND k.guid = r.guid
GROUP BY r.guid, d.id, c.id;

CREATE VIEW top_kernels AS
SELECT name, count(*) AS total_calls, sum(duration) / 1000.0 AS total_duration,
  avg(duration) / 1000.0 AS average, 100.0 * sum(duration) / sum(sum(duration)) OVER () AS percentage
FROM kernels
GROUP BY name ORDER BY total_duration DESC;

CREATE VIEW top AS
SELECT name, count(*) AS total_calls, sum(duration) / 1000.0 AS total_duration,
  avg(duration) / 1000.0 AS average, 100.0 * sum(duration) / sum(sum(duration)) OVER () AS percentage
FROM (SELECT name, duration FROM kernels
  UNION ALL SELECT name, duration FROM memory_copies
  UNION ALL SELECT name, duration FROM regions)
GROUP BY name ORDER BY total_duration DESC;

CREATE VIEW busy AS
SELECT r.agent_id, a.type, sum(r.end - r.start) AS GpuTime,
  max(max(r.end)) OVER () - min(min(r.start)) OVER () AS WallTime,
  1.0 * sum(r.end - r.start) / (max(max(r.end)) OVER () - min(min(r.start)) OVER ()) AS Busy
FROM (SELECT guid, agent_id, start, end FROM rocpd_kernel_dispatch
  UNION ALL SELECT guid, dst_agent_id, start, end FROM rocpd_memory_copy) r
JOIN rocpd_info_agent a ON a.id = r.agent_id AND a.guid = r.guid
GROUP BY r.guid, r.agent_id;
