/* Other tools for mock_rocm.cpp. Each says so when it is started. */
#include <stddef.h>
#include <stdio.h>

#ifdef HSA_TOOL
const unsigned HSA_AMD_TOOL_PRIORITY = 1;
void OnLoad(void) { puts("the HSA tool has started"); }
#else
int rocprofiler_is_initialized(int *answer);
int rocprofiler_force_configure(void *configure);

static int initialize(void) { return puts("the profiler has started"), 0; }
static void finalize(void) {}

void *rocprofiler_configure(void) {
    static struct { size_t size; void *initialize, *finalize, *data; } tool = {sizeof tool, initialize, finalize, NULL};
    return &tool;
}

/* As PyTorch's profiler does, it takes it that an SDK which has started has found it. */
__attribute__((constructor)) static void join(void) {
    int is_initialized;
    rocprofiler_is_initialized(&is_initialized);
    if (!is_initialized) rocprofiler_force_configure(rocprofiler_configure);
}
#endif
