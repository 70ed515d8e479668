/* NVTX through NVIDIA's own header. Prints what push and pop return. */
#include <nvtx3/nvToolsExt.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

static nvtxRangeId_t range;

static void *end_range(void *unused) {
    nvtxNameOsThreadW((uint32_t)syscall(SYS_gettid), L"w\u00f6rker");
    nvtxRangeEnd(range);
    return unused;
}

int main(void) {
    nvtxNameOsThreadA((uint32_t)syscall(SYS_gettid), "boss");
    nvtxDomainHandle_t io = nvtxDomainCreateA("io");
    nvtxDomainNameCategoryA(io, 7, "disk");
    nvtxEventAttributes_t event = {.version = NVTX_VERSION, .size = NVTX_EVENT_ATTRIB_STRUCT_SIZE, .category = 7};
    event.messageType = NVTX_MESSAGE_TYPE_REGISTERED;
    event.message.registered = nvtxDomainRegisterStringW(io, L"read");
    event.payloadType = NVTX_PAYLOAD_TYPE_INT32;
    event.payload.iValue = -5;

    /* Each domain has its own stack, so these need not nest. */
    printf("%d ", nvtxRangePushA("first"));
    printf("%d ", nvtxDomainRangePushEx(io, &event));
    printf("%d ", nvtxRangePushW(L"s\u00e9cond"));
    printf("%d ", nvtxRangePop());
    printf("%d ", nvtxRangePop());
    printf("%d ", nvtxDomainRangePop(nvtxDomainCreateW(L"io")));
    printf("%d\n", nvtxRangePop() < 0);

    event.messageType = NVTX_MESSAGE_TYPE_ASCII;
    event.message.ascii = "moment";
    event.payloadType = NVTX_PAYLOAD_TYPE_DOUBLE;
    event.payload.dValue = 0.5;
    nvtxMarkEx(&event);

    pthread_t thread;
    range = nvtxRangeStartA("across threads");
    pthread_create(&thread, NULL, end_range, NULL);
    return pthread_join(thread, NULL);
}
