/* Calls into AMD's real runtime, which fail where there is no GPU. */
#include <stddef.h>
#include <stdio.h>

int hipGetDeviceCount(int *count);
int hipMalloc(void **memory, size_t bytes);
int hipMemcpy(void *to, const void *from, size_t bytes, int kind);
int hipDeviceSynchronize(void);
int hipGetLastError(void);

int main(void) {
    int count;
    void *memory;
    printf("%d\n", hipGetDeviceCount(&count));
    for (int i = 0; i < 100; i++) printf("%d\n", hipMalloc(&memory, 64));
    printf("%d\n", hipMemcpy(&memory, &count, sizeof count, 0));
    printf("%d\n", hipDeviceSynchronize());
    printf("%d\n", hipGetLastError());
}
