/* Preloaded, it counts a program's launches without the tracer, and prints what the program reads of their times. */
#define _GNU_SOURCE
#define CL_TARGET_OPENCL_VERSION 300
#include <CL/cl.h>
#include <dlfcn.h>
#include <stdio.h>

#define NEXT(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

cl_int clEnqueueNDRangeKernel(cl_command_queue queue, cl_kernel kernel, cl_uint axes, const size_t *offset,
                              const size_t *global, const size_t *local, cl_uint count, const cl_event *waits,
                              cl_event *event) {
    cl_int status = NEXT(clEnqueueNDRangeKernel)(queue, kernel, axes, offset, global, local, count, waits, event);
    if (status == CL_SUCCESS) fputs("launch\n", stderr);
    return status;
}

cl_int clGetEventProfilingInfo(cl_event event, cl_profiling_info name, size_t size, void *value, size_t *size_out) {
    cl_int status = NEXT(clGetEventProfilingInfo)(event, name, size, value, size_out);
    cl_ulong end;
    if (status == CL_SUCCESS && name == CL_PROFILING_COMMAND_START) {
        NEXT(clGetEventProfilingInfo)(event, CL_PROFILING_COMMAND_END, sizeof end, &end, NULL);
        fprintf(stderr, "duration %lu\n", end - *(cl_ulong *)value);
    }
    return status;
}
