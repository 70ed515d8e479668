/* Work for metrics and faults. With a second argument, the module is made from that file. */
#include "ze_common.h"

#include <lanescope.h>

static const char *module_file;

static void load_module(const char *flags) {
    static uint8_t bytes[1 << 20];
    size_t size = fread(bytes, 1, sizeof bytes, fopen(module_file, "rb"));
    ze_module_format_t format = bytes[0] == 0x03 ? ZE_MODULE_FORMAT_IL_SPIRV : ZE_MODULE_FORMAT_NATIVE;
    ze_module_desc_t descriptor = {ZE_STRUCTURE_TYPE_MODULE_DESC, NULL, format, size, bytes, flags};
    OK(zeModuleCreate(context, device, &descriptor, &module, NULL));
}

/* The last sample ends after the last kernel. */
static void settle(List list) {
    drain(list);
    usleep(5000);
}

static void two_kernels(void) {
    if (module_file) load_module("-g");
    List list = immediate();
    launch(list, "first", NULL, NULL);
    launch(list, "second", NULL, NULL);
    settle(list);
    OK(zeCommandListDestroy(list));
    OK(zeModuleDestroy(module));
    OK(zeContextDestroy(context));
}

static void whole_and_tile(void) {
    ze_device_handle_t tiles[2];
    OK(zeDeviceGetSubDevices(device, &(uint32_t){2}, tiles));
    List whole = immediate(), part = immediate_on(tiles[1], COMPUTE, 0, ZE_COMMAND_QUEUE_MODE_ASYNCHRONOUS);
    launch(whole, "first", NULL, NULL);
    drain(whole);
    launch(part, "second", NULL, NULL);
    settle(part);
}

/* More kernels than a batch of queries, a list that is run again at once, and two lists side by side. */
static void many_ways(void) {
    List one = immediate(), other = immediate(), list = regular(COMPUTE, 0);
    Queue runner = queue(COMPUTE);
    char *memory = on_device(1 << 16);
    for (int round = 0; round < 50; round++) {
        launch(one, "first", NULL, NULL);
        launch(other, "second", NULL, NULL);
    }
    drain(one);
    drain(other);
    launch(list, "first", NULL, NULL);
    OK(zeCommandListAppendMemoryCopy(list, memory, memory + (1 << 15), 1 << 15, NULL, 0, NULL));
    launch(list, "second", event(), NULL);
    OK(zeCommandListClose(list));
    for (int run = 0; run < 3; run++) OK(zeCommandQueueExecuteCommandLists(runner, 1, &list, NULL));
    OK(zeCommandQueueSynchronize(runner, FOREVER));
}

/* The first kernel cannot end before the second has been appended. */
static void waits_for_later(void) {
    List one = immediate(), other = immediate();
    Event gate = event();
    launch(one, "first", NULL, gate);
    launch(other, "second", NULL, NULL);
    OK(zeEventHostSignal(gate));
    drain(one);
    drain(other);
}

static void pauses(void) {
    List list = immediate();
    launch(list, "first", NULL, NULL);
    settle(list);
    lanescope_resume();
    launch(list, "second", NULL, NULL);
    settle(list);
    lanescope_pause();
}

static void faulty(void) {
    if (module_file) load_module("-g");
    List list = immediate();
    Event done = event();
    launch(list, "first", NULL, NULL);
    launch(list, "second", done, NULL);
    printf("%#x\n", zeEventHostSynchronize(done, FOREVER));
}

int main(int count, char **arguments) {
    module_file = count > 2 ? arguments[2] : NULL;
    static const struct scenario scenarios[] = {
        {"two_kernels", two_kernels},         {"whole_and_tile", whole_and_tile}, {"many_ways", many_ways},
        {"waits_for_later", waits_for_later}, {"faulty", faulty},                 {"pauses", pauses},
        {NULL, NULL},
    };
    return run_scenario(scenarios, arguments[1]);
}
