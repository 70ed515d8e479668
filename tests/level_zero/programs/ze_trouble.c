/* Programs that hang, crash or break the rules. */
#include "ze_common.h"

#include <lanescope.h>
#include <level_zero/zes_api.h>
#include <level_zero/zet_api.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/wait.h>

/* Runs until the device gives an error, and prints that. */
static void ten_kernels(void) {
    List list = immediate();
    ze_kernel_handle_t tick = kernel("tick");
    Event own = event(), gate = event();
    for (int i = 0; i < 10; i++) OK(zeCommandListAppendLaunchKernel(list, tick, &GROUPS, i == 9 ? own : NULL, 1, &gate));
    OK(zeEventHostSignal(gate));
    printf("%#x\n", zeEventHostSynchronize(own, FOREVER));
    OK(zeEventHostReset(own));
    OK(zeCommandListDestroy(list));
    OK(zeContextDestroy(context));
}

static void hang(void) {
    List list = regular(COMPUTE, 0);
    launch(list, "before", NULL, NULL);
    launch(list, "stuck", NULL, NULL);
    launch(list, "after", NULL, NULL);
    OK(zeCommandListClose(list));
    Queue on = queue(COMPUTE);
    OK(zeCommandQueueExecuteCommandLists(on, 1, &list, NULL));
    launch(immediate(), "elsewhere", NULL, NULL);
    puts("waiting");
    zeCommandQueueSynchronize(on, FOREVER);
}

static void leave_running(void) {
    List list = immediate();
    launch(list, "before", NULL, NULL);
    drain(list);
    launch(list, "stuck", NULL, NULL);
}

static void crash(void) {
    List list = immediate();
    for (int i = 0; i < 3; i++) launch(list, "tick", NULL, NULL);
    drain(list);
    raise(SIGSEGV);
}

/* The driver follows none of these pointers: it refuses each call for its null handle first. */
static void wild_pointers(void) {
    char *pages = mmap(NULL, 8192, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    munmap(pages + 4096, 4096);
    memset(pages, 'x', 4096);
    void *wild[] = {NULL, (void *)8, (void *)0xdead0000beef, (void *)-1, pages + 4094};
    ze_result_t refused = ZE_RESULT_ERROR_INVALID_NULL_HANDLE;
    for (size_t i = 0; i < sizeof wild / sizeof *wild; i++) {
        void *p = wild[i];
        ze_kernel_desc_t named = {ZE_STRUCTURE_TYPE_KERNEL_DESC, .pKernelName = p};
        EXPECT(refused, zeKernelCreate(NULL, &named, p));
        EXPECT(refused, zeKernelCreate(NULL, p, p));
        EXPECT(refused, zeDeviceGet(NULL, p, p));
        EXPECT(refused, zeEventPoolCreate(NULL, p, 1u << 31, p, p));
        EXPECT(refused, zeCommandQueueExecuteCommandLists(NULL, 1u << 31, p, p));
        EXPECT(refused, zeCommandListAppendLaunchKernel(NULL, p, p ? p : &GROUPS, p, 3, p));
        EXPECT(refused, zeCommandListAppendMemoryCopyRegion(NULL, p, p, 1, 1, p, p, 1, 1, p, 3, p));
    }
}

/* What the specification forbids. */
static void forbidden(void) {
    ze_result_t invalid = ZE_RESULT_ERROR_INVALID_ARGUMENT, unfit = ZE_RESULT_ERROR_INVALID_SYNCHRONIZATION_OBJECT;
    ze_result_t wrong_list = ZE_RESULT_ERROR_INVALID_COMMAND_LIST_TYPE;
    ze_event_pool_handle_t pool;
    ze_kernel_timestamp_result_t stamps;
    Event made, plain = event(), counter = event_with(ZE_EVENT_POOL_FLAG_HOST_VISIBLE, 1);
    List now = immediate(), copies = regular(COPY, 0), open = regular(COMPUTE, 0);
    Queue on = queue(COMPUTE);
    ze_fence_handle_t foreign;
    char bytes[128];
    EXPECT(invalid, try_pool(ZE_EVENT_POOL_FLAG_KERNEL_TIMESTAMP | POOL_MAPPED_TIMESTAMP, 0, &pool));
    OK(try_pool(0, 0, &pool));
    EXPECT(invalid, zeEventCreate(pool, &(ze_event_desc_t){ZE_STRUCTURE_TYPE_EVENT_DESC, .index = 1}, &made));
    EXPECT(unfit, zeEventQueryKernelTimestamp(plain, &stamps));
    EXPECT(unfit, zeEventQueryStatus(event_with(0, 0)));
    EXPECT(ZE_RESULT_ERROR_UNSUPPORTED_FEATURE, zeEventHostReset(counter));
    EXPECT(invalid, zeCommandListAppendBarrier(now, counter, 0, NULL));
    EXPECT(wrong_list, zeCommandListAppendLaunchKernel(copies, kernel("tick"), &GROUPS, NULL, 0, NULL));
    EXPECT(ZE_RESULT_ERROR_INVALID_GROUP_SIZE_DIMENSION, zeKernelSetGroupSize(kernel("tick"), 1024, 2, 1));
    EXPECT(ZE_RESULT_ERROR_HANDLE_OBJECT_IN_USE, zeModuleDestroy(module));
    EXPECT(ZE_RESULT_ERROR_INVALID_SIZE, zeCommandListAppendMemoryCopy(now, on_device(64), bytes, 65, 0, 0, 0));
    EXPECT(ZE_RESULT_ERROR_INVALID_SIZE, zeCommandListAppendMemoryFill(now, on_device(64), bytes, 3, 63, 0, 0, 0));
    EXPECT(invalid, zeCommandQueueExecuteCommandLists(on, 1, &open, NULL));
    EXPECT(wrong_list, zeCommandQueueExecuteCommandLists(on, 1, &now, NULL));
    OK(zeCommandListClose(copies));
    EXPECT(wrong_list, zeCommandQueueExecuteCommandLists(on, 1, &copies, NULL));
    OK(zeFenceCreate(queue(COMPUTE), &(ze_fence_desc_t){ZE_STRUCTURE_TYPE_FENCE_DESC}, &foreign));
    OK(zeCommandListClose(open));
    EXPECT(unfit, zeCommandQueueExecuteCommandLists(on, 1, &open, foreign));
    EXPECT(ZE_RESULT_NOT_READY, zeFenceHostSynchronize(foreign, 1000));
    OK(zeContextCreate(driver, &(ze_context_desc_t){ZE_STRUCTURE_TYPE_CONTEXT_DESC}, &context));
    EXPECT(unfit, zeCommandListAppendBarrier(now, event(), 0, NULL));
    OK(zeEventDestroy(plain));
    EXPECT(invalid, zeEventHostSignal(plain));
}

static void other_apis(void) {
    uint32_t count = 0;
    zetMetricGroupGet(device, &count, NULL);
    zesDeviceEnumPowerDomains(device, &count, NULL);
    zesFrequencyOcSetVoltageTarget(NULL, 1.25, -0.5);
}

/* Fills a list while collection is off, and runs it with it off, on, and off again. */
static void in_stretches(void (*turn_on)(void), void (*turn_off)(void)) {
    List list = regular(COMPUTE, 0), now = immediate();
    Queue on = queue(COMPUTE);
    Event own = event();
    launch(list, "listed", NULL, NULL);
    OK(zeCommandListClose(list));
    for (int stretch = 0; stretch < 3; stretch++) {
        (stretch == 1 ? turn_on : turn_off)();
        OK(zeCommandQueueExecuteCommandLists(on, 1, &list, NULL));
        launch(now, stretch == 1 ? "wanted" : "unwanted", own, NULL);
    }
    OK(zeCommandQueueSynchronize(on, FOREVER));
    drain(now);
}

static void extension(void) {
    ze_result_t (*run)(List, uint32_t, List *, Event, uint32_t, Event *);
    OK(zeDriverGetExtensionFunctionAddress(driver, "zeCommandListImmediateAppendCommandListsExp", (void **)&run));
    List list = regular(COMPUTE, 0), now = immediate();
    launch(list, "tick", NULL, NULL);
    OK(zeCommandListClose(list));
    OK(run(now, 1, &list, NULL, 0, NULL));
    drain(now);
}

/* Two kernels are captured, and replayed three times among others. */
static void graph(int is_experimental) {
    List list = immediate_on(device, COMPUTE, QUEUE_IN_ORDER, ZE_COMMAND_QUEUE_MODE_ASYNCHRONOUS);
    void *captured, *executable;
    launch(list, "before", NULL, NULL);
    if (is_experimental) OK(LOOKED_UP("zeCommandListBeginGraphCaptureExp", List, void *)(list, NULL));
    else OK(NEWER("zeCommandListBeginGraphCaptureExt", List, void *)(list, NULL));
    launch(list, "captured", NULL, NULL);
    launch(list, "captured", event(), NULL);
    OK(LOOKED_UP("zeCommandListEndGraphCaptureExp", List, void **, void *)(list, &captured, NULL));
    OK(LOOKED_UP("zeCommandListInstantiateGraphExp", void *, void **, void *)(captured, &executable, NULL));
    ze_result_t (*replay)(List, void *, void *, Event, uint32_t, Event *) =
        is_experimental ? look_up("zeCommandListAppendGraphExp") : dlsym(RTLD_DEFAULT, "zeCommandListAppendGraphExt");
    for (int i = 0; i < 3; i++) {
        launch(list, "between", NULL, NULL);
        OK(replay(list, executable, NULL, NULL, 0, NULL));
        drain(list);
    }
}
static void standard_graph(void) { graph(0); }
static void experimental_graph(void) { graph(1); }

static void long_queue(void) {
    List list = immediate();
    const char *names[] = {"first", "filler", "filler", "last"};
    for (int i = 0; i < 4; i++) launch(list, names[i], NULL, NULL);
    drain(list);
}

static void only_look_up(void) {
    look_up("zeCommandListAppendGraphExp");
    look_up("zexCommandListAppendMemoryFillWithParameters");
}

static void unknown_extension(void) {
    ze_result_t (*fill)(List, void *, const void *, size_t, size_t, void *, Event, uint32_t, Event *) =
        look_up("zexCommandListAppendMemoryFillWithParameters");
    char filled[8] = "";
    List list = immediate();
    for (int i = 0; i < 2; i++) {
        Event done = event();
        OK(fill(list, filled, "x", 1, 3, NULL, done, 0, NULL));
        OK(zeEventHostSynchronize(done, FOREVER));
    }
    puts(filled);
}

static void set_variable(void) { setenv("PTI_ENABLE_COLLECTION", "1", 1); }
static void unset_variable(void) { unsetenv("PTI_ENABLE_COLLECTION"); }
static void conditional(void) { in_stretches(set_variable, unset_variable); }
static void paused(void) { in_stretches(lanescope_resume, lanescope_pause); }

static void forks(void) {
    List list = immediate();
    launch(list, "parent", NULL, NULL);
    if (fork() == 0) {
        List own = immediate();
        launch(own, "child", NULL, NULL);
        drain(own);
        exit(0);
    }
    wait(NULL);
    drain(list);
}

int main(int argc, char **argv) {
    const struct scenario scenarios[] = {
        {"standard_graph", standard_graph}, {"experimental_graph", experimental_graph},
        {"long_queue", long_queue}, {"only_look_up", only_look_up}, {"unknown_extension", unknown_extension},
        {"ten_kernels", ten_kernels}, {"hang", hang},
        {"crash", crash},             {"leave_running", leave_running},
        {"forbidden", forbidden},     {"wild_pointers", wild_pointers},
        {"other_apis", other_apis},   {"conditional", conditional},
        {"paused", paused},           {"forks", forks},
        {"extension", extension},     {NULL, NULL},
    };
    return run_scenario(scenarios, argv[argc - 1]);
}
