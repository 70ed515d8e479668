/* Each way to put work on a device. A gate is an event that holds the device back until the host has submitted
 * everything, so that no stamp can be read before it is overwritten. */
#include "ze_common.h"

#include <assert.h>
#include <pthread.h>

static void one_of_each(void) {
    enum { BYTES = 4096 };
    static char before[BYTES], after[BYTES];
    void *a = on_device(BYTES), *b = on_device(BYTES), *host, *shared;
    ze_host_mem_alloc_desc_t on_host = {ZE_STRUCTURE_TYPE_HOST_MEM_ALLOC_DESC};
    ze_device_mem_alloc_desc_t there = {ZE_STRUCTURE_TYPE_DEVICE_MEM_ALLOC_DESC};
    OK(zeMemAllocHost(context, &on_host, BYTES, 0, &host));
    OK(zeMemAllocShared(context, &there, &on_host, BYTES, 0, device, &shared));
    ze_image_handle_t image;
    ze_image_desc_t picture = {ZE_STRUCTURE_TYPE_IMAGE_DESC, .type = ZE_IMAGE_TYPE_2D, .width = 16, .height = 8};
    picture.format.layout = ZE_IMAGE_FORMAT_LAYOUT_8_8_8_8;
    OK(zeImageCreate(context, device, &picture, &image));
    for (int i = 0; i < BYTES; i++) before[i] = (char)(i % 251);

    List list = immediate();
    ze_copy_region_t rows = {0, 0, 0, 64, 32, 0};
    OK(zeCommandListAppendMemoryCopy(list, a, before, BYTES, NULL, 0, NULL));
    OK(zeCommandListAppendMemoryCopyRegion(list, b, &rows, 64, 0, a, &rows, 64, 0, NULL, 0, NULL));
    OK(zeCommandListAppendMemoryFill(list, b, "abcd", 4, 16, NULL, 0, NULL));
    OK(zeCommandListAppendBarrier(list, NULL, 0, NULL));
    launch(list, "_ZTSN4blas4AxpyE", NULL, NULL);
    OK(zeCommandListAppendMemoryCopy(list, host, b, 1024, NULL, 0, NULL));
    OK(zeCommandListAppendImageCopyFromMemory(list, image, host, NULL, NULL, 0, NULL));
    OK(zeCommandListAppendImageCopyToMemory(list, shared, image, NULL, NULL, 0, NULL));
    OK(zeCommandListAppendMemoryCopy(list, after, shared, 256, NULL, 0, NULL));
    drain(list);
    assert(memcmp(after, "abcdabcdabcdabcd", 16) == 0 && memcmp(after + 16, before + 16, 240) == 0);
    OK(zeCommandListDestroy(list));
    OK(zeContextDestroy(context));
}

static void steady(void) {
    List list = immediate();
    for (int round = 0; round < 120; round++) {
        for (int i = 0; i < 20; i++) launch(list, "tick", NULL, NULL);
        usleep(round % 40 ? 2000 : 150000);
    }
    drain(list);
}

static void synchronous(void) {
    List list = immediate_on(device, COMPUTE, 0, ZE_COMMAND_QUEUE_MODE_SYNCHRONOUS);
    Event reused = event();
    for (int i = 0; i < 50; i++) launch(list, "tick", i % 2 ? reused : NULL, NULL);
}

static void repeated_list(void) {
    List list = regular(COMPUTE, 0);
    Queue on = queue(COMPUTE);
    ze_fence_handle_t fence;
    OK(zeFenceCreate(on, &(ze_fence_desc_t){ZE_STRUCTURE_TYPE_FENCE_DESC}, &fence));
    for (int filling = 0; filling < 3; filling++) {
        launch(list, "first", NULL, NULL);
        launch(list, "second", event(), NULL);
        OK(zeCommandListClose(list));
        for (int run = 0; run < 20; run++) {
            OK(zeCommandQueueExecuteCommandLists(on, 1, &list, fence));
            OK(zeFenceHostSynchronize(fence, FOREVER));
            OK(zeFenceReset(fence));
        }
        OK(zeCommandListReset(list));
    }
    launch(list, "never run", NULL, NULL);
    OK(zeCommandListDestroy(list));
}

static void back_to_back(void) {
    Event gate = event(), own = event();
    void *a = on_device(64), *b = on_device(64);
    List lists[2];
    Queue queues[2];
    for (int ordinal = COMPUTE; ordinal <= COPY; ordinal++) {
        List list = lists[ordinal] = regular(ordinal, 0);
        OK(zeCommandListAppendMemoryCopy(list, a, b, 64, NULL, 1, &gate));
        if (ordinal == COMPUTE) {
            launch(list, "signals", own, NULL);
            launch(list, "signals again", own, NULL);
            OK(zeCommandListAppendEventReset(list, own));
            launch(list, "after the reset", own, NULL);
        }
        OK(zeCommandListClose(list));
        queues[ordinal] = queue(ordinal);
        for (int run = 0; run < 10; run++) OK(zeCommandQueueExecuteCommandLists(queues[ordinal], 1, &list, NULL));
        OK(zeCommandQueueExecuteCommandLists(queues[ordinal], 3, (List[]){list, list, list}, NULL));
    }
    OK(zeEventHostSignal(gate));
    for (int i = 0; i < 2; i++) OK(zeCommandQueueSynchronize(queues[i], FOREVER));
    for (int i = 0; i < 2; i++) OK(zeCommandListDestroy(lists[i]));
    OK(zeContextDestroy(context));
}

static void host_reset(void) {
    List list = immediate();
    Event reused = event(), mapped = event_with(ZE_EVENT_POOL_FLAG_HOST_VISIBLE | POOL_MAPPED_TIMESTAMP, 0);
    for (int i = 0; i < 100; i++) {
        Event own = i % 3 == 0 ? reused : i % 3 == 1 ? mapped : event();
        launch(list, "tick", own, NULL);
        while (zeEventQueryStatus(own) == ZE_RESULT_NOT_READY) {}
        OK(i % 3 == 2 ? zeEventDestroy(own) : zeEventHostReset(own));
    }
}

static void device_reset(void) {
    List list = immediate(), other = regular(COMPUTE, 0);
    Event gate = event(), own = event_with(0, 0), handed_over = event();
    OK(zeCommandListAppendWaitOnEvents(list, 1, &gate));
    for (int i = 0; i < 30; i++) {
        launch(list, i % 2 ? "odd" : "even", own, NULL);
        if (i % 3 == 0) OK(zeCommandListAppendEventReset(list, own));
    }
    launch(list, "producer", handed_over, NULL);
    launch(other, "consumer", NULL, handed_over);
    OK(zeCommandListAppendEventReset(other, handed_over));
    OK(zeCommandListClose(other));
    Queue on = queue(COMPUTE);
    OK(zeCommandQueueExecuteCommandLists(on, 1, &other, NULL));
    OK(zeEventHostSignal(gate));
    OK(zeCommandQueueSynchronize(on, FOREVER));
    EXPECT(ZE_RESULT_NOT_READY, zeEventQueryStatus(handed_over));
}

static void counter_based(void) {
    uint32_t visible = ZE_EVENT_POOL_FLAG_HOST_VISIBLE;
    Event gate = event(), shared = event_with(visible | ZE_EVENT_POOL_FLAG_IPC, 0);
    Event plain = event_with(visible, 1), stamped = event_with(visible | ZE_EVENT_POOL_FLAG_KERNEL_TIMESTAMP, 1);
    OK(zeEventQueryStatus(plain));
    List list = immediate_on(device, COMPUTE, QUEUE_IN_ORDER, ZE_COMMAND_QUEUE_MODE_ASYNCHRONOUS);
    for (int i = 0; i < 40; i++) launch(list, i % 2 ? "odd" : "even", i % 2 ? stamped : plain, gate);
    launch(immediate(), "shared", shared, gate);
    List idle = immediate_on(device, COMPUTE, QUEUE_IN_ORDER, ZE_COMMAND_QUEUE_MODE_SYNCHRONOUS);
    Event unhurried = event_with(visible | ZE_EVENT_POOL_FLAG_KERNEL_TIMESTAMP, 1), unstamped = event_with(visible, 1);
    for (int i = 0; i < 40; i++) launch(idle, "idle", i % 2 ? unhurried : unstamped, NULL);
    List again = regular(COMPUTE, LIST_IN_ORDER);
    launch(again, "repeated", plain, gate);
    OK(zeCommandListClose(again));
    Queue on = queue(COMPUTE);
    for (int run = 0; run < 5; run++) OK(zeCommandQueueExecuteCommandLists(on, 1, &again, NULL));
    OK(zeEventHostSignal(gate));
    OK(zeCommandQueueSynchronize(on, FOREVER));
    OK(zeEventHostSynchronize(shared, FOREVER));
    OK(zeEventHostSynchronize(stamped, FOREVER));
    ze_kernel_timestamp_result_t stamps;
    OK(zeEventQueryKernelTimestamp(stamped, &stamps));
    assert(stamps.global.kernelEnd != stamps.global.kernelStart);
    drain(list);
}

/* As SYCL does: each launch signals a counter-based event from Intel's extension. The list is idle and the host
 * is slow, so an op that was timed by writes of the clock around it would seem far too long. */
static void sycl_events(void) {
    enum { FOR_ANY_LIST_AND_THE_HOST = 7, TIMESTAMP = 16 };
    List list = immediate_on(device, COMPUTE, QUEUE_IN_ORDER, ZE_COMMAND_QUEUE_MODE_SYNCHRONOUS);
    for (int i = 0; i < 20; i++) {
        struct { uint32_t stype; void *next; uint32_t flags, signal, wait; } descriptor = {0x3001c};
        descriptor.flags = FOR_ANY_LIST_AND_THE_HOST | (i % 2 ? TIMESTAMP : 0);
        Event done;
        OK(LOOKED_UP("zexCounterBasedEventCreate2", void *, void *, void *, Event *)(context, device, &descriptor, &done));
        launch(list, "kernel", done, NULL);
        OK(zeEventHostSynchronize(done, FOREVER));
        ze_kernel_timestamp_result_t stamps;
        if (i % 2) OK(zeEventQueryKernelTimestamp(done, &stamps));
        OK(zeEventDestroy(done));
    }
}

/* The host resets an event whose next user is already queued. */
static void reset_ahead(void) {
    List list = immediate();
    Event own = event(), gate = event();
    for (int i = 0; i < 20; i++) {
        launch(list, "first", own, NULL);
        launch(list, "second", own, gate);
        OK(zeEventHostSynchronize(own, FOREVER));
        OK(zeEventHostReset(own));
        OK(zeEventHostSignal(gate));
        OK(zeEventHostSynchronize(own, FOREVER));
        OK(zeEventHostReset(own));
        OK(zeEventHostReset(gate));
    }
}

/* More resets than a list may have snapshots. */
static void many_resets(void) {
    List now = immediate(), later = regular(COMPUTE, 0);
    Event gate = event(), events[] = {event(), event()};
    for (int which = 0; which < 2; which++) {
        for (int i = 0; i < 400; i++) {
            launch(which ? later : now, "tick", events[which], gate);
            OK(zeCommandListAppendEventReset(which ? later : now, events[which]));
        }
    }
    OK(zeCommandListClose(later));
    Queue on = queue(COMPUTE);
    for (int run = 0; run < 2; run++) OK(zeCommandQueueExecuteCommandLists(on, 1, &later, NULL));
    OK(zeEventHostSignal(gate));
    OK(zeCommandQueueSynchronize(on, FOREVER));
    drain(now);
}

static void *work_on(void *on) {
    List list = immediate_on(on, COMPUTE, 0, ZE_COMMAND_QUEUE_MODE_ASYNCHRONOUS);
    List copier = immediate_on(on, COPY, 0, ZE_COMMAND_QUEUE_MODE_ASYNCHRONOUS);
    Event computed = event(), copied = event();
    Event profiled = event_with(ZE_EVENT_POOL_FLAG_HOST_VISIBLE | ZE_EVENT_POOL_FLAG_KERNEL_TIMESTAMP, 0);
    void *a = on_device(256), *b = on_device(256);
    for (int i = 0; i < 100; i++) {
        launch(list, "tick", NULL, NULL);
        launch(list, "tock", computed, NULL);
        Event last = i % 2 ? copied : profiled;
        OK(zeCommandListAppendMemoryCopy(copier, a, b, 256, last, 1, &computed));
        OK(zeEventHostSynchronize(last, FOREVER));
        OK(zeEventHostReset(computed));
        OK(zeEventHostReset(last));
    }
    drain(copier);
    return NULL;
}

static void threads_and_tiles(void) {
    ze_device_handle_t devices[8];
    pthread_t threads[8];
    uint32_t roots = 2, tiles = 4;
    OK(zeDeviceGet(driver, &roots, devices));
    OK(zeDeviceGetSubDevices(devices[roots - 1], &tiles, devices + roots));
    for (uint32_t i = 0; i < roots + tiles; i++) pthread_create(&threads[i], NULL, work_on, devices[i]);
    for (uint32_t i = 0; i < roots + tiles; i++) pthread_join(threads[i], NULL);
}

static void refused_calls(void) {
    List list = immediate(), closed = regular(COMPUTE, 0), open = regular(COMPUTE, 0);
    Event gate = event();
    Queue on = queue(COMPUTE);
    char *memory = on_device(64);
    launch(closed, "in a list", NULL, gate);
    OK(zeCommandListClose(closed));
    OK(zeCommandQueueExecuteCommandLists(on, 1, &closed, NULL));
    EXPECT(ZE_RESULT_ERROR_INVALID_ARGUMENT, zeCommandQueueExecuteCommandLists(on, 2, (List[]){closed, open}, NULL));
    EXPECT(ZE_RESULT_ERROR_INVALID_ARGUMENT, zeCommandListAppendBarrier(closed, NULL, 0, NULL));
    EXPECT(ZE_RESULT_ERROR_HANDLE_OBJECT_IN_USE, zeCommandListDestroy(closed));
    OK(zeCommandQueueExecuteCommandLists(on, 1, &closed, NULL));
    EXPECT(ZE_RESULT_ERROR_OVERLAPPING_REGIONS, zeCommandListAppendMemoryCopy(list, memory, memory + 1, 8, 0, 0, 0));
    EXPECT(ZE_RESULT_ERROR_INVALID_NULL_HANDLE, zeCommandListAppendBarrier(NULL, NULL, 0, NULL));
    launch(list, "at once", NULL, NULL);
    OK(zeEventHostSignal(gate));
    OK(zeCommandQueueSynchronize(on, FOREVER));
    drain(list);
}

/* Needs a loader of version 1.14 or later. */
static void newer_functions(void) {
    struct size { uint32_t x, y, z; };
    List list = immediate_on(device, COMPUTE, QUEUE_IN_ORDER, ZE_COMMAND_QUEUE_MODE_ASYNCHRONOUS);
    List inner = regular(COMPUTE, LIST_IN_ORDER);
    Event gate = event(), counter;
    struct { uint32_t stype; void *next; uint32_t flags, signal, wait; } descriptor = {0x2003a, NULL, 0x5};
    OK(NEWER("zeEventCounterBasedCreate", void *, void *, void *, Event *)(context, device, &descriptor, &counter));
    OK(NEWER("zeCommandListAppendLaunchKernelWithArguments", List, void *, struct size, struct size, void *, void *,
             Event, uint32_t, Event *)(list, kernel("with arguments"), (struct size){7, 8, 9},
                                       (struct size){1, 2, 3}, NULL, NULL, counter, 1, &gate));
    launch(inner, "nested", NULL, NULL);
    OK(zeCommandListClose(inner));
    for (int run = 0; run < 3; run++) {
        OK(NEWER("zeCommandListImmediateAppendCommandListsExp", List, uint32_t, List *, Event, uint32_t,
                 Event *)(list, 1, &inner, NULL, 0, NULL));
    }
    OK(zeEventHostSignal(gate));
    OK(NEWER("zeCommandListHostSynchronize", List, uint64_t)(list, FOREVER));

    ze_event_pool_handle_t pool;
    uint32_t flags;
    OK(try_pool(0, 0, &pool));
    OK(NEWER("zeEventPoolGetFlags", void *, uint32_t *)(pool, &flags));
    assert(flags == 0);
}

int main(int argc, char **argv) {
    const struct scenario scenarios[] = {
        {"one_of_each", one_of_each},     {"steady", steady},
        {"synchronous", synchronous},     {"repeated_list", repeated_list},
        {"back_to_back", back_to_back},   {"host_reset", host_reset},
        {"device_reset", device_reset},   {"counter_based", counter_based},
        {"refused_calls", refused_calls}, {"threads_and_tiles", threads_and_tiles},
        {"newer_functions", newer_functions}, {"reset_ahead", reset_ahead},
        {"many_resets", many_resets},     {"sycl_events", sycl_events},
        {NULL, NULL},
    };
    return run_scenario(scenarios, argv[argc - 1]);
}
