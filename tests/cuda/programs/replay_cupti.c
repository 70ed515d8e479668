/* A stand-in for libcupti that replay.py feeds with what the real one said on a GPU. It behaves as the real
 * one does on a busy GPU: it keeps its buffer until a forced flush, and flags the records not yet complete. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { INVALID_PARAMETER = 1, NO_MORE_RECORDS = 12, NOT_COMPATIBLE = 14, INVALID_KIND = 21, ALREADY_SUBSCRIBED = 39 };
#define INCOMPLETE 0x80000000u

static void (*subscriber)(void *, uint32_t, uint32_t, const void *);
static void (*request)(uint8_t **, size_t *, size_t *);
static void (*deliver)(void *, uint32_t, uint8_t *, size_t, size_t);
static uint64_t (*read_clock)(void);
static char *names[4][2048];
static uint8_t wanted[8][2048], enabled[64], *buffer;
static size_t sizes[64], capacity, used;

int cuptiSubscribe(void **handle, void *callback, void *data) {
    /* As with CUPTI 13.0, the driver keeps to the first copy that has subscribed. The variable says which. */
    char own[32];
    snprintf(own, sizeof own, "%p", (void *)&subscriber);
    setenv("REPLAY_FIRST_COPY", own, 0);
    if (subscriber || strcmp(getenv("REPLAY_FIRST_COPY"), own)) return ALREADY_SUBSCRIBED;
    subscriber = callback;
    *handle = data;
    return 0;
}
int cuptiUnsubscribe() { return subscriber = NULL, 0; }
int cuptiGetResultString() { return INVALID_PARAMETER; }
int cuptiActivitySetAttribute() { return 0; }
int cuptiActivityGetNumDroppedRecords() { return 0; }
int cuptiActivityEnable(uint32_t kind) { return enabled[kind] = 1, 0; }
int cuptiActivityDisable(uint32_t kind) { return enabled[kind] = 0; }
int cuptiActivityRegisterTimestampCallback(void *callback) { return read_clock = callback, 0; }
int cuptiActivityRegisterCallbacks(void *on_request, void *on_delivery) {
    return request = on_request, deliver = on_delivery, 0;
}
/* As CUPTI 13.3 and 13.5 were seen to, it refuses the second interface after the first, until it is finalized. That
 * is safe only in a callback at the exit of a CUDA call. */
static int is_at_exit_of_call;
int cuptiSubscribe_v2(void **handle, void *callback, void *data) { return cuptiSubscribe(handle, callback, data); }
#ifdef SECOND_INTERFACE
int cuptiActivityEnable_v2() { return request ? NOT_COMPATIBLE : 0; }
#endif
int cuptiGetTimestamp(uint64_t *time) { return *time = read_clock(), 0; }
int cuptiFinalize(void) {
    if (!is_at_exit_of_call) abort();
    return subscriber = NULL, request = NULL, read_clock = NULL, 0;
}

__attribute__((weak)) int cuptiGetDeviceId(void *context, uint32_t *device) { return (void)context, *device = 0; }
/* A stream's handle has its number above the low byte, which is 1 for a stream of another context. */
int cuptiGetStreamIdEx(void *context, uintptr_t stream, uint8_t per_thread, uint32_t *id) {
    if (context && (stream & 0xff)) return INVALID_PARAMETER;
    return *id = stream ? stream >> 8 : per_thread ? 9 : 7, 0;
}
int cuptiGetGraphNodeId(uint64_t node, uint64_t *id) { return *id = node, 0; }
int cuptiEnableCallback(uint32_t on, void *handle, uint32_t domain, uint32_t id) {
    return (void)handle, wanted[domain][id] = on, 0;
}
int cuptiGetCallbackName(uint32_t domain, uint32_t id, char **name) {
    return (*name = names[domain][id]) ? 0 : INVALID_PARAMETER;
}

int cuptiActivityGetNextRecord(uint8_t *start, size_t length, uint8_t **record) {
    uint8_t *next = *record ? *record + sizes[*(uint32_t *)*record] : start;
    if (next >= start + length) return NO_MORE_RECORDS;
    if (*(uint32_t *)next & INCOMPLETE) return INVALID_KIND;
    return *record = next, 0;
}

int cuptiActivityFlushAll(uint32_t forced) {
    if (!forced || !buffer) return 0;
    for (size_t at = 0; at < used; at += sizes[*(uint32_t *)(buffer + at)]) *(uint32_t *)(buffer + at) &= ~INCOMPLETE;
    deliver(NULL, 0, buffer, capacity, used);
    buffer = NULL;
    return 0;
}

uint64_t replay_clock(void) { return read_clock(); }
void replay_name(uint32_t domain, uint32_t id, const char *name) { names[domain][id] = strdup(name); }
void replay_notify(uint32_t domain, uint32_t id, const void *data) {
    if (subscriber && wanted[domain][id]) subscriber(NULL, domain, id, data);
}

/* The parameters and the context of the calls that follow. A capture has neither. */
static void *parameters, *current_context;
void replay_parameters(void *words, void *context) { parameters = words, current_context = context; }

static void call(uint32_t domain, uint32_t id, int site, uint32_t correlation, int result) {
    static uint64_t memos[4][2048];
    struct {
        int site;
        void *name, *parameters, *result, *symbol, *context;
        uint32_t context_id;
        uint64_t *memo;
        uint32_t correlation;
    } data = {site, names[domain][id], parameters, &result, NULL, current_context, 1, &memos[domain][id], correlation};
    is_at_exit_of_call = site;
    replay_notify(domain, id, &data);
    is_at_exit_of_call = 0;
}

#ifdef SECOND_INTERFACE
/* A library that links to this one, and has the name of the driver, finds this as its own. */
enum { CONTEXT_GET_CURRENT = 304 };
__attribute__((constructor)) static void name_the_call(void) { replay_name(1, CONTEXT_GET_CURRENT, "cuCtxGetCurrent"); }
int cuCtxGetCurrent() { return call(1, CONTEXT_GET_CURRENT, 0, 0, 0), call(1, CONTEXT_GET_CURRENT, 1, 0, 0), 0; }
#endif

static void node(uint32_t id, uint64_t made, uint64_t original) {
    uint64_t graph[7] = {0, 0, made, original};
    void *resource[3] = {NULL, NULL, graph};
    replay_notify(3, id, resource);
}

/* The callbacks of one outermost call, five numbers each, with no return to Python in between. */
void replay_callbacks(const uint64_t (*each)[5], size_t count) {
    for (; count--; each++) {
        const uint64_t *e = *each;
        e[0] == 3 ? node(e[1], e[2], e[3]) : call(e[0], e[1], e[2], e[3], e[4]);
    }
}

void replay_record(const uint8_t *record, size_t size) {
    uint32_t kind = *(const uint32_t *)record;
    size_t max_records;
    if (!enabled[kind & ~INCOMPLETE]) return;
    if (!buffer) request(&buffer, &capacity, &max_records), used = 0;
    sizes[kind & ~INCOMPLETE] = size;
    memcpy(buffer + used + 4, record + 4, size - 4);
    __atomic_store_n((uint32_t *)(buffer + used), kind, __ATOMIC_RELEASE);
    used += size;
}
