/* rocprof-sys's user API, around functions with known counts. The argument is how many milliseconds to spin. */
#include <pthread.h>
#include <rocprofiler-systems/causal.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static rocprofsys_user_callbacks_t original;
static volatile long sink;

__attribute__((noipa)) long fib(int n) { return n < 2 ? n : (sink = fib(n - 1)) * 0 + fib(n - 2) + sink * 0; }

__attribute__((noipa)) void spin(long milliseconds) {
    while (clock() < milliseconds * (CLOCKS_PER_SEC / 1000))
        for (int step = 0; step < 100000; step++) sink += step;
}

static int push_aloud(const char *name) {
    printf("pushing %s\n", name);
    return original.push_region(name);
}

static void *worker(void *unused) {
    rocprofsys_user_push_region("worker");
    rocprofsys_user_pop_region("worker");
    rocprofsys_user_stop_thread_trace();
    fib(5);
    return unused;
}

int main(int count, char **words) {
    int status = rocprofsys_user_push_region("outer");
    printf("%d: %s\n", status, rocprofsys_user_error_string(status));
    for (int32_t step = 0; step < 3; step++) {
        double share = 0.5;
        rocprofsys_annotation_t notes[] = {
            {"step", ROCPROFSYS_I32, &step},
            {"share", ROCPROFSYS_FP64, &share},
            {"what", ROCPROFSYS_STRING, (void *)"text"},
            {"absent", ROCPROFSYS_STRING, NULL},
        };
        rocprofsys_user_push_annotated_region("inner", notes, 4);
        fib(2);
        rocprofsys_user_pop_region("inner");
        ROCPROFSYS_CAUSAL_PROGRESS_NAMED("tick")
    }
    rocprofsys_user_pop_region("outer");

    rocprofsys_user_stop_trace();
    ROCPROFSYS_CAUSAL_BEGIN("unseen")
    fib(5);
    ROCPROFSYS_CAUSAL_END("unseen")
    rocprofsys_user_start_trace();

    rocprofsys_user_callbacks_t own = ROCPROFSYS_USER_CALLBACKS_INIT;
    own.push_region = push_aloud;
    if (status == 0) rocprofsys_user_configure(ROCPROFSYS_USER_UNION_CONFIG, own, &original);
    pthread_t thread;
    pthread_create(&thread, NULL, worker, NULL);
    pthread_join(thread, NULL);
    if (count > 1) spin(atol(words[1]));
    return count > 2 ? atoi(words[2]) : 0;
}
