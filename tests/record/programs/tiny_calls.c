#include <stdio.h>
#include <unistd.h>

volatile long sum;

__attribute__((noinline)) void tiny(void) { sum += 1; }

__attribute__((noinline)) void batch(void) {
    for (int call = 0; call < 50000; call++) tiny();
    usleep(1000);
}

int main(void) {
    for (int round = 0; round < 60; round++) batch();
    printf("%ld\n", sum);
}
