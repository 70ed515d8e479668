/* A random but valid program: ze_random SEED WITH_COPY_ENGINE. Each submission waits for the one before, and an
 * event is signalled only when it is reset. Every kernel has its own name, and every fill its own size.
 * It prints the name of a kernel each time that a copy engine overwrites its event. Only those may go untimed. */
#include "ze_common.h"

enum { EVENTS = 4, IMMEDIATES = 4, RECORDED = 6, STEPS = 150 };
enum state { UNTOUCHED = -1, RESET, SIGNALLED };

/* What a list does to events, in order: `kernel` is the number of the kernel that signals one, or else 0. */
struct uses {
    int count;
    struct { int event, kernel; } list[8];
};

struct recorded {
    List list;
    struct uses uses;
    int ordinal, needs_reset[EVENTS];
    enum state leaves[EVENTS];
};

static Event events[EVENTS], previous, gate;
static enum state states[EVENTS];
static int is_counter_based[EVENTS], has_copy_engine;
static struct recorded recorded[RECORDED];
static Queue queues[2];
static void *memory;
/* For each event, the kernel whose timestamps it holds, or 0. */
static int holders[EVENTS];

static int below(int limit) { return rand() % limit; }

static void make_event(int i) {
    is_counter_based[i] = below(4) == 0;
    uint32_t stamps = below(3) == 0 ? ZE_EVENT_POOL_FLAG_KERNEL_TIMESTAMP : 0;
    events[i] = event_with(ZE_EVENT_POOL_FLAG_HOST_VISIBLE | stamps, is_counter_based[i]);
    states[i] = RESET;
}

static void add_use(struct uses *uses, int event, int kernel) {
    uses->list[uses->count].event = event;
    uses->list[uses->count++].kernel = kernel;
}

static void note_submitted(const struct uses *uses, int ordinal) {
    for (int i = 0; i < uses->count; i++) {
        int *holder = &holders[uses->list[i].event];
        if (*holder && ordinal != COMPUTE) printf("k%d\n", *holder);
        *holder = uses->list[i].kernel;
    }
}

/* Returns the number of the kernel, or 0 for a fill. */
static int append_op(List list, int ordinal, Event signal) {
    static int count;
    char name[16];
    sprintf(name, "k%d", ++count);
    if (ordinal == COMPUTE) launch(list, name, signal, NULL);
    else OK(zeCommandListAppendMemoryFill(list, memory, "a", 1, 100000 + count, signal, 0, NULL));
    return ordinal == COMPUTE ? count : 0;
}

static struct uses append_some(List list, int ordinal, int is_in_order, enum state *known, int *needs_reset) {
    struct uses uses = {0};
    for (int left = 1 + below(4); left--;) {
        int i = below(EVENTS), choice = below(10), kernel = 0;
        if (choice < 2 || (is_counter_based[i] && !is_in_order)) {
            append_op(list, ordinal, NULL);
            continue;
        }
        if (!is_counter_based[i] && (known[i] == SIGNALLED || (known[i] == UNTOUCHED && below(2)))) {
            OK(zeCommandListAppendBarrier(list, NULL, 0, NULL));
            OK(zeCommandListAppendEventReset(list, events[i]));
            add_use(&uses, i, 0);
            known[i] = RESET;
            if (below(2)) continue;
        }
        if (!is_counter_based[i] && known[i] == UNTOUCHED) needs_reset[i] = 1;
        known[i] = SIGNALLED;
        if (choice == 2) OK(zeCommandListAppendSignalEvent(list, events[i]));
        else if (choice == 3) OK(zeCommandListAppendWriteGlobalTimestamp(list, memory, events[i], 0, NULL));
        else kernel = append_op(list, ordinal, events[i]);
        add_use(&uses, i, kernel);
    }
    return uses;
}

static void append_wait(List list) {
    if (previous) OK(zeCommandListAppendWaitOnEvents(list, 1, &previous));
}

static void append_signal(List list) { OK(zeCommandListAppendSignalEvent(list, previous = event())); }

static void run_recorded(struct recorded *it) {
    if (!it->list) {
        int is_in_order = below(2);
        it->ordinal = has_copy_engine && below(3) == 0;
        it->list = regular(it->ordinal, is_in_order ? LIST_IN_ORDER : 0);
        for (int i = 0; i < EVENTS; i++) it->needs_reset[i] = 0, it->leaves[i] = UNTOUCHED;
        it->uses = append_some(it->list, it->ordinal, is_in_order, it->leaves, it->needs_reset);
        OK(zeCommandListClose(it->list));
    }
    for (int i = 0; i < EVENTS; i++) {
        if (it->needs_reset[i] && states[i] != RESET) return;
    }
    List lists[] = {regular(it->ordinal, 0), it->list, regular(it->ordinal, 0)};
    append_wait(lists[0]);
    append_signal(lists[2]);
    OK(zeCommandListClose(lists[0]));
    OK(zeCommandListClose(lists[2]));
    OK(zeCommandQueueExecuteCommandLists(queues[has_copy_engine ? it->ordinal : below(2)], 3, lists, NULL));
    note_submitted(&it->uses, it->ordinal);
    for (int i = 0; i < EVENTS; i++) states[i] = it->leaves[i] == UNTOUCHED ? states[i] : it->leaves[i];
}

static void wait_for_all(void) {
    if (gate) OK(zeEventHostSignal(gate));
    if (previous) OK(zeEventHostSynchronize(previous, FOREVER));
    for (int i = 0; i < 2; i++) OK(zeCommandQueueSynchronize(queues[i], FOREVER));
    gate = previous = NULL;
}

static void change_event(int i) {
    wait_for_all();
    if (below(6) == 0) {
        for (struct recorded *it = recorded; it < recorded + RECORDED; it++) {
            if (it->list) OK(zeCommandListDestroy(it->list));
            it->list = NULL;
        }
        OK(zeEventDestroy(events[i]));
        make_event(i);
        holders[i] = 0;
    } else if (!is_counter_based[i]) {
        OK(zeEventHostReset(events[i]));
        states[i] = RESET;
        holders[i] = 0;
    }
}

int main(int argc, char **argv) {
    srand(atoi(argv[argc - 2]));
    has_copy_engine = atoi(argv[argc - 1]);
    start();
    memory = on_device(1 << 20);
    List immediates[IMMEDIATES];
    for (int i = 0; i < IMMEDIATES; i++) {
        uint32_t flags = i % 2 ? QUEUE_IN_ORDER : 0;
        immediates[i] = immediate_on(device, has_copy_engine && i > 1, flags, ZE_COMMAND_QUEUE_MODE_ASYNCHRONOUS);
    }
    queues[0] = queue(COMPUTE), queues[1] = queue(has_copy_engine);
    for (int i = 0; i < EVENTS; i++) make_event(i);

    for (int step = 0; step < STEPS; step++) {
        int choice = below(20), i = below(IMMEDIATES);
        /* The device is always held back while the host submits, so that every bracket is exact. */
        if (!gate) previous = gate = event();
        if (choice < 7) {
            append_wait(immediates[i]);
            struct uses uses = append_some(immediates[i], has_copy_engine && i > 1, i % 2, states, NULL);
            note_submitted(&uses, has_copy_engine && i > 1);
            append_signal(immediates[i]);
        } else if (choice < 16) {
            run_recorded(&recorded[below(RECORDED)]);
        } else {
            change_event(below(EVENTS));
        }
    }
    wait_for_all();
}
