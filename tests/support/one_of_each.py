"""What gpu/programs/one_of_each.py must give, on a GPU and in a replay alike."""

KERNEL = "void scale<float>(float*)"

SQL = """
SELECT o.kind, o.name, o.bytes, o.direction, grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes,
       graph_node IS NOT NULL, s.name
FROM device_ops o LEFT JOIN spans s USING (process, correlation) ORDER BY o.start_ns
"""

NO_SHAPE = (None,) * 7
REPLAY = [
    ("kernel", KERNEL, None, None, 5, 1, 1, 32, 1, 1, 1024, 1, "cudaGraphLaunch"),
    ("fill", "fill", 5000, None, *NO_SHAPE, 1, "cudaGraphLaunch"),
]
OPS = [
    ("copy", "copy HtoD (pageable)", 1000, "HtoD", *NO_SHAPE, 0, "cudaMemcpy"),
    ("fill", "fill", 2000, None, *NO_SHAPE, 0, "cudaMemsetAsync"),
    ("kernel", KERNEL, None, None, 2, 3, 4, 8, 4, 2, 1536, 0, "cuLaunchKernel"),
    ("copy", "copy DtoD", 3000, "DtoD", *NO_SHAPE, 0, "cudaMemcpyAsync"),
    ("copy", "copy DtoH", 4000, "DtoH", *NO_SHAPE, 0, "cudaMemcpyAsync"),
    *REPLAY,
    *REPLAY,
]
