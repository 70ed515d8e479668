/* Orders kernels between two immediate lists, and then between two queues. */
#include "ze_common.h"

int main(void) {
    start();
    List first = immediate(), second = immediate();
    Event produced = event(), passed = event(), consumed = event();
    launch(first, "produce", produced, NULL);
    launch(first, "unrelated", NULL, produced);
    OK(zeCommandListAppendSignalEvent(first, passed));
    launch(second, "consume", NULL, produced);
    OK(zeCommandListAppendWaitOnEvents(second, 1, &passed));
    launch(second, "finish", consumed, NULL);
    OK(zeEventHostSynchronize(consumed, FOREVER));

    /* The host signals this one, so it no longer stands for a kernel. */
    OK(zeEventHostReset(produced));
    OK(zeEventHostSignal(produced));
    OK(zeEventHostSynchronize(produced, FOREVER));

    Queue upstream = queue(COMPUTE), downstream = queue(COMPUTE);
    List writer = regular(COMPUTE, 0), reader = regular(COMPUTE, 0);
    Event written = event();
    ze_fence_handle_t fence;
    OK(zeFenceCreate(downstream, &(ze_fence_desc_t){ZE_STRUCTURE_TYPE_FENCE_DESC}, &fence));
    launch(reader, "read", NULL, written);
    launch(writer, "write", written, NULL);
    OK(zeCommandListClose(reader));
    OK(zeCommandListClose(writer));
    OK(zeCommandQueueExecuteCommandLists(upstream, 1, &writer, NULL));
    OK(zeCommandQueueExecuteCommandLists(downstream, 1, &reader, fence));
    OK(zeFenceHostSynchronize(fence, FOREVER));
    OK(zeCommandQueueSynchronize(upstream, FOREVER));
    return 0;
}
