// Calls `work` three million times.
#include <stdio.h>

static volatile long calls;

__attribute__((noinline)) void work(void) { calls++; }

int main(void) {
    while (calls < 3000000) work();
    puts("done");
}
