/* One of each OpenCL command, on each kind of queue. It prints what it can see of its queues, and the duration
 * of each command that it profiles. It uses the first platform whose name has the first argument in it. */
#define CL_TARGET_OPENCL_VERSION 300
#define CL_USE_DEPRECATED_OPENCL_1_2_APIS
#define CL_USE_DEPRECATED_OPENCL_1_1_APIS
#include <CL/cl.h>
#include <assert.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define OK(call) assert((call) == CL_SUCCESS)
enum { COUNT = 4096, BYTES = COUNT * sizeof(int) };

static cl_device_id device;
static cl_context context;
static cl_kernel add;
static cl_mem a, b;

static long long now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static void start(const char *wanted) {
    cl_platform_id platforms[8];
    cl_uint count;
    OK(clGetPlatformIDs(8, platforms, &count));
    for (cl_uint i = 0; i < count && !device; i++) {
        char name[256];
        OK(clGetPlatformInfo(platforms[i], CL_PLATFORM_NAME, sizeof name, name, NULL));
        if (strstr(name, wanted)) OK(clGetDeviceIDs(platforms[i], CL_DEVICE_TYPE_ALL, 1, &device, NULL));
    }
    context = clCreateContext(NULL, 1, &device, NULL, NULL, NULL);
    const char *source = "__kernel void add(__global int *a) { a[get_global_id(0)] += 1; }";
    cl_program program = clCreateProgramWithSource(context, 1, &source, NULL, NULL);
    OK(clBuildProgram(program, 0, NULL, "", NULL, NULL));
    add = clCreateKernel(program, "add", NULL);
    a = clCreateBuffer(context, CL_MEM_READ_WRITE, BYTES, NULL, NULL);
    b = clCreateBuffer(context, CL_MEM_READ_WRITE, BYTES, NULL, NULL);
    OK(clSetKernelArg(add, 0, sizeof a, &a));
}

static void use(cl_command_queue queue) {
    cl_command_queue_properties bits;
    cl_queue_properties list[8];
    size_t size = 0;
    OK(clGetCommandQueueInfo(queue, CL_QUEUE_PROPERTIES, sizeof bits, &bits, NULL));
    printf("queue %lu, list %d:", bits, clGetCommandQueueInfo(queue, CL_QUEUE_PROPERTIES_ARRAY, sizeof list, list, &size));
    for (size_t i = 0; i < size / sizeof *list; i++) printf(" %lu", list[i]);

    static int values[COUNT];
    size_t global = COUNT, local = 64;
    cl_event events[3];
    memset(values, 0, BYTES);
    OK(clEnqueueWriteBuffer(queue, a, CL_FALSE, 0, BYTES, values, 0, NULL, &events[0]));
    OK(clEnqueueNDRangeKernel(queue, add, 1, NULL, &global, &local, 0, NULL, &events[1]));
    OK(clEnqueueNDRangeKernel(queue, add, 1, NULL, &global, NULL, 0, NULL, NULL));
    OK(clEnqueueBarrierWithWaitList(queue, 0, NULL, NULL));
    OK(clEnqueueFillBuffer(queue, b, &(int){7}, sizeof(int), 0, BYTES, 0, NULL, NULL));
    OK(clEnqueueCopyBuffer(queue, a, b, 0, 0, 64, 0, NULL, &events[2]));
    assert(clEnqueueCopyBuffer(queue, a, b, 0, 0, 2 * BYTES, 0, NULL, NULL) == CL_INVALID_VALUE);
    OK(clEnqueueReadBuffer(queue, b, CL_TRUE, 0, 128, values, 0, NULL, NULL));
    OK(clFinish(queue));
    printf(", values %d %d", values[0], values[31]);

    for (int i = 0; i < 3; i++) {
        cl_ulong start, end;
        cl_int status = clGetEventProfilingInfo(events[i], CL_PROFILING_COMMAND_START, sizeof start, &start, NULL);
        clGetEventProfilingInfo(events[i], CL_PROFILING_COMMAND_END, sizeof end, &end, NULL);
        printf(", profiling %d", status);
        if (status == CL_SUCCESS) fprintf(stderr, "duration %lu\n", end - start);
        OK(clReleaseEvent(events[i]));
    }
    puts("");
    OK(clReleaseCommandQueue(queue));
}

static void work_late(void) {
    int value;
    cl_command_queue queue = clCreateCommandQueue(context, device, 0, NULL);
    OK(clEnqueueBarrier(queue));
    OK(clEnqueueReadBuffer(queue, a, CL_TRUE, 0, sizeof value, &value, 0, NULL, NULL));
}

static void work_behind_blocked(void) {
    int value;
    cl_command_queue queue = clCreateCommandQueue(context, device, CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE, NULL);
    cl_event never = clCreateUserEvent(context, NULL);
    for (int i = 0; i < 1100; i++) OK(clEnqueueFillBuffer(queue, b, &i, sizeof i, 0, BYTES, 1, &never, NULL));
    OK(clEnqueueReadBuffer(queue, a, CL_FALSE, 0, sizeof value, &value, 0, NULL, NULL));
    OK(clFlush(queue));
    usleep(1500000);
    raise(SIGKILL);
}

static void copy_pinned(void) {
    int pageable;
    cl_command_queue queue = clCreateCommandQueue(context, device, 0, NULL);
    cl_mem staging = clCreateBuffer(context, CL_MEM_ALLOC_HOST_PTR, 64, NULL, NULL);
    char *pinned = clEnqueueMapBuffer(queue, staging, CL_TRUE, CL_MAP_WRITE, 0, 64, 0, NULL, NULL, NULL);
    OK(clEnqueueWriteBuffer(queue, a, CL_TRUE, 0, 8, pinned + 16, 0, NULL, NULL));
    OK(clEnqueueReadBuffer(queue, a, CL_TRUE, 0, sizeof pageable, &pageable, 0, NULL, NULL));
    exit(0);
}

int main(int argc, char **argv) {
    start(argv[1]);
    size_t global = COUNT;
    if (argc > 2 && strcmp(argv[2], "late") == 0) {
        atexit(work_late);
        work_late();
        return 0;
    }
    if (argc > 2 && strcmp(argv[2], "pinned") == 0) copy_pinned();
    if (argc > 2 && strcmp(argv[2], "blocked") == 0) work_behind_blocked();
    if (argc > 2) {
        cl_command_queue queue = clCreateCommandQueue(context, device, 0, NULL);
        OK(clEnqueueNDRangeKernel(queue, add, 1, NULL, &global, NULL, 0, NULL, NULL));
        OK(clFinish(queue));
        cl_event never = clCreateUserEvent(context, NULL);
        OK(clEnqueueNDRangeKernel(queue, add, 1, NULL, &global, NULL, 1, &never, NULL));
        if (strcmp(argv[2], "kill") == 0) raise(SIGKILL);
        _exit(0);
    }
    use(clCreateCommandQueue(context, device, 0, NULL));
    use(clCreateCommandQueueWithProperties(context, device, NULL, NULL));
    use(clCreateCommandQueueWithProperties(context, device, (cl_queue_properties[]){CL_QUEUE_PROPERTIES, 0, 0}, NULL));
    use(clCreateCommandQueue(context, device, CL_QUEUE_PROFILING_ENABLE, NULL));
    fprintf(stderr, "ended %lld\n", now_ns());
}
