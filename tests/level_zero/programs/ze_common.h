/* What the Level Zero test programs share. They are built with the headers of version 1.4. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <level_zero/ze_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#pragma GCC diagnostic ignored "-Wunused-function"
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"

#define EXPECT(result, call) expect(result, (call), #call, __LINE__)
#define OK(call) EXPECT(ZE_RESULT_SUCCESS, call)
#define FOREVER UINT64_MAX
/* A function that is newer than the headers. */
#define NEWER(name, ...) ((ze_result_t(*)(__VA_ARGS__))dlsym(RTLD_DEFAULT, name))
#define LOOKED_UP(name, ...) ((ze_result_t(*)(__VA_ARGS__))look_up(name))

enum { COMPUTE, COPY };
enum { QUEUE_IN_ORDER = 2, LIST_IN_ORDER = 8, POOL_MAPPED_TIMESTAMP = 8, COUNTER_BASED_POOL = 0x20014 };

typedef ze_command_list_handle_t List;
typedef ze_command_queue_handle_t Queue;
typedef ze_event_handle_t Event;

static ze_driver_handle_t driver;
static ze_device_handle_t device;
static ze_context_handle_t context;
static ze_module_handle_t module;

static void expect(ze_result_t expected, ze_result_t result, const char *call, int line) {
    if (result != expected) {
        fprintf(stderr, "line %d: %#x, not %#x, from %s\n", line, result, expected, call);
        exit(99);
    }
}

static void *look_up(const char *name) {
    void *function;
    OK(zeDriverGetExtensionFunctionAddress(driver, name, &function));
    return function;
}

static void start(void) {
    uint32_t one = 1;
    setvbuf(stdout, NULL, _IOLBF, 0);
    OK(zeInit(0));
    OK(zeDriverGet(&one, &driver));
    OK(zeDeviceGet(driver, &one, &device));
    OK(zeContextCreate(driver, &(ze_context_desc_t){ZE_STRUCTURE_TYPE_CONTEXT_DESC}, &context));
    ze_module_desc_t descriptor = {ZE_STRUCTURE_TYPE_MODULE_DESC, .inputSize = 4, .pInputModule = (uint8_t *)"code"};
    OK(zeModuleCreate(context, device, &descriptor, &module, NULL));
}

static ze_kernel_handle_t kernel(const char *name) {
    ze_kernel_handle_t made;
    OK(zeKernelCreate(module, &(ze_kernel_desc_t){ZE_STRUCTURE_TYPE_KERNEL_DESC, .pKernelName = name}, &made));
    OK(zeKernelSetGroupSize(made, 64, 2, 1));
    return made;
}

static const ze_group_count_t GROUPS = {5, 4, 3};

static void launch(List list, const char *name, Event signal, Event wait) {
    ze_kernel_handle_t made = kernel(name);
    OK(zeCommandListAppendLaunchKernel(list, made, &GROUPS, signal, wait != NULL, wait ? &wait : NULL));
    OK(zeKernelDestroy(made));
}

static List immediate_on(ze_device_handle_t on, uint32_t ordinal, uint32_t flags, ze_command_queue_mode_t mode) {
    List list;
    ze_command_queue_desc_t descriptor = {ZE_STRUCTURE_TYPE_COMMAND_QUEUE_DESC, NULL, ordinal, 0, flags, mode};
    OK(zeCommandListCreateImmediate(context, on, &descriptor, &list));
    return list;
}

static List immediate(void) { return immediate_on(device, COMPUTE, 0, ZE_COMMAND_QUEUE_MODE_ASYNCHRONOUS); }

static List regular(uint32_t ordinal, uint32_t flags) {
    List list;
    ze_command_list_desc_t descriptor = {ZE_STRUCTURE_TYPE_COMMAND_LIST_DESC, NULL, ordinal, flags};
    OK(zeCommandListCreate(context, device, &descriptor, &list));
    return list;
}

static Queue queue(uint32_t ordinal) {
    Queue made;
    ze_command_queue_desc_t descriptor = {ZE_STRUCTURE_TYPE_COMMAND_QUEUE_DESC, NULL, ordinal};
    OK(zeCommandQueueCreate(context, device, &descriptor, &made));
    return made;
}

static ze_result_t try_pool(uint32_t flags, int is_counter_based, ze_event_pool_handle_t *pool) {
    struct { uint32_t stype; void *next; uint32_t flags; } counter_based = {COUNTER_BASED_POOL, NULL, 3};
    ze_event_pool_desc_t descriptor = {ZE_STRUCTURE_TYPE_EVENT_POOL_DESC, NULL, flags, 1};
    descriptor.pNext = is_counter_based ? &counter_based : NULL;
    return zeEventPoolCreate(context, &descriptor, 0, NULL, pool);
}

static Event event_with(uint32_t flags, int is_counter_based) {
    ze_event_pool_handle_t pool;
    Event made;
    OK(try_pool(flags, is_counter_based, &pool));
    OK(zeEventCreate(pool, &(ze_event_desc_t){ZE_STRUCTURE_TYPE_EVENT_DESC}, &made));
    return made;
}

static Event event(void) { return event_with(ZE_EVENT_POOL_FLAG_HOST_VISIBLE, 0); }

static void *on_device(size_t bytes) {
    void *memory;
    ze_device_mem_alloc_desc_t descriptor = {ZE_STRUCTURE_TYPE_DEVICE_MEM_ALLOC_DESC};
    OK(zeMemAllocDevice(context, &descriptor, bytes, 64, device, &memory));
    return memory;
}

/* Waits for an immediate list, with a command that is no op. */
static void drain(List list) {
    Event done = event();
    OK(zeCommandListAppendSignalEvent(list, done));
    OK(zeEventHostSynchronize(done, FOREVER));
}

struct scenario {
    const char *name;
    void (*run)(void);
};

static int run_scenario(const struct scenario *scenarios, const char *name) {
    for (; scenarios->name; scenarios++) {
        if (strcmp(scenarios->name, name) == 0) {
            start();
            scenarios->run();
            puts("done");
            return 0;
        }
    }
    return 98;
}
