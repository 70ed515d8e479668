/* Takes so many steps of two halves, each about a millisecond of CPU time, past rocprof-sys's progress points. */
#include <rocprofiler-systems/causal.h>
#include <stdlib.h>

#define WORK for (unsigned long step = 1000000, x = 1; step--;) __asm__ volatile("imul %0, %0" : "+r"(x))

__attribute__((noipa)) static void first(void) { WORK; }
__attribute__((noipa)) static void second(void) { WORK; }

int main(int count, char **words) {
    for (int left = atoi(words[count - 1]); left > 0; left--) {
        first();
        ROCPROFSYS_CAUSAL_BEGIN("half")
        second();
        ROCPROFSYS_CAUSAL_END("half")
        ROCPROFSYS_CAUSAL_PROGRESS_NAMED("step")
    }
}
