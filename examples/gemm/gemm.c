/* Multiplies two matrices through Level Zero, four times over.
 *
 *     cc gemm.c -o gemm -lze_loader
 *     ./gemm gemm.spv     on a GPU, after: ocloc -file gemm.cl -spv_only -output_no_suffix
 *     ./gemm              on ze-sim, which takes any module, and whose kernels compute nothing
 */
#include <level_zero/ze_api.h>
#include <stdio.h>
#include <stdlib.h>

enum { SIZE = 256, REPEATS = 4 };

#define CHECK(call) check((call), #call)

static void check(ze_result_t result, const char *call) {
    if (result != ZE_RESULT_SUCCESS) {
        fprintf(stderr, "gemm: error %#x from %s\n", result, call);
        exit(1);
    }
}

static ze_module_handle_t load_module(ze_context_handle_t context, ze_device_handle_t device, const char *path) {
    static uint8_t bytes[1 << 20];
    ze_module_desc_t descriptor = {.stype = ZE_STRUCTURE_TYPE_MODULE_DESC, .inputSize = 4, .pInputModule = bytes};
    if (path) {
        FILE *file = fopen(path, "rb");
        if (!file) {
            perror(path);
            exit(1);
        }
        descriptor.inputSize = fread(bytes, 1, sizeof bytes, file);
        fclose(file);
    }
    ze_module_handle_t module;
    CHECK(zeModuleCreate(context, device, &descriptor, &module, NULL));
    return module;
}

int main(int argc, char **argv) {
    static float a[SIZE * SIZE], b[SIZE * SIZE], c[SIZE * SIZE];
    for (int i = 0; i < SIZE * SIZE; i++) a[i] = 0.5f, b[i] = 4;

    uint32_t one = 1;
    ze_driver_handle_t driver;
    ze_device_handle_t device;
    ze_context_handle_t context;
    CHECK(zeInit(ZE_INIT_FLAG_GPU_ONLY));
    CHECK(zeDriverGet(&one, &driver));
    CHECK(zeDeviceGet(driver, &one, &device));
    CHECK(zeContextCreate(driver, &(ze_context_desc_t){.stype = ZE_STRUCTURE_TYPE_CONTEXT_DESC}, &context));

    ze_module_handle_t module = load_module(context, device, argc > 1 ? argv[1] : NULL);
    ze_kernel_desc_t kernel_descriptor = {.stype = ZE_STRUCTURE_TYPE_KERNEL_DESC, .pKernelName = "GEMM"};
    ze_kernel_handle_t kernel;
    CHECK(zeKernelCreate(module, &kernel_descriptor, &kernel));
    CHECK(zeKernelSetGroupSize(kernel, SIZE, 1, 1));

    void *matrices[3];
    ze_device_mem_alloc_desc_t memory = {.stype = ZE_STRUCTURE_TYPE_DEVICE_MEM_ALLOC_DESC};
    for (uint32_t i = 0; i < 3; i++) {
        CHECK(zeMemAllocDevice(context, &memory, sizeof a, 64, device, &matrices[i]));
        CHECK(zeKernelSetArgumentValue(kernel, i, sizeof matrices[i], &matrices[i]));
    }
    CHECK(zeKernelSetArgumentValue(kernel, 3, sizeof(int), &(int){SIZE}));

    ze_command_list_desc_t list_descriptor = {.stype = ZE_STRUCTURE_TYPE_COMMAND_LIST_DESC};
    ze_command_list_handle_t list;
    CHECK(zeCommandListCreate(context, device, &list_descriptor, &list));
    CHECK(zeCommandListAppendMemoryCopy(list, matrices[0], a, sizeof a, NULL, 0, NULL));
    CHECK(zeCommandListAppendMemoryCopy(list, matrices[1], b, sizeof b, NULL, 0, NULL));
    CHECK(zeCommandListAppendBarrier(list, NULL, 0, NULL));
    CHECK(zeCommandListAppendLaunchKernel(list, kernel, &(ze_group_count_t){1, SIZE, 1}, NULL, 0, NULL));
    CHECK(zeCommandListAppendBarrier(list, NULL, 0, NULL));
    CHECK(zeCommandListAppendMemoryCopy(list, c, matrices[2], sizeof c, NULL, 0, NULL));
    CHECK(zeCommandListClose(list));

    ze_command_queue_desc_t queue_descriptor = {.stype = ZE_STRUCTURE_TYPE_COMMAND_QUEUE_DESC};
    ze_command_queue_handle_t queue;
    CHECK(zeCommandQueueCreate(context, device, &queue_descriptor, &queue));
    for (int repeat = 0; repeat < REPEATS; repeat++) {
        CHECK(zeCommandQueueExecuteCommandLists(queue, 1, &list, NULL));
        CHECK(zeCommandQueueSynchronize(queue, UINT64_MAX));
    }
    printf("ran %d times; c[0] is %g, and a real GPU gives %g\n", REPEATS, c[0], a[0] * b[0] * SIZE);

    CHECK(zeCommandQueueDestroy(queue));
    CHECK(zeCommandListDestroy(list));
    for (int i = 0; i < 3; i++) CHECK(zeMemFree(context, matrices[i]));
    CHECK(zeKernelDestroy(kernel));
    CHECK(zeModuleDestroy(module));
    CHECK(zeContextDestroy(context));
}
