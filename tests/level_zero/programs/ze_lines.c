// Launches from several lines at one depth of the stack, and through code that is not the user's.
#include "ze_common.h"
#include "vendor/include/sycl/queue.hpp"

void stubbed(List list);

int main(void) {
    start();
    List list = immediate_on(device, COMPUTE, 0, ZE_COMMAND_QUEUE_MODE_SYNCHRONOUS);
    for (int round = 0; round < 3; round++) {
        OK(zeCommandListAppendLaunchKernel(list, kernel("direct"), &GROUPS, NULL, 0, NULL));
        submit(list, "first");
        submit(list, "second");
        submit_inlined(list);  // "inlined"
        stubbed(list);  // "stubbed"
    }

    return 0;
}

// As nvcc makes them.
#line 1 "/tmp/tmpxft_00001.cudafe1.stub.c"
__attribute__((noinline)) void __device_stub__Z7stubbedv(List list) { submit(list, "stub" "bed"); __asm__ volatile(""); }
#line 1 "kernel.cu"
__attribute__((noinline)) void stubbed(List list) { __device_stub__Z7stubbedv(list); __asm__ volatile(""); }
