/* Has its own allocator, which libc then calls for the agent too, and threads that free memory as they end.
   With "locked", it makes more calls under the allocator's lock than a pool holds. */
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Alignas(64) char arena[1 << 30];
static size_t used;

__attribute__((noinline)) static char *carve(size_t size) { return arena + (used += (size + 127) / 64 * 64) - (size + 63) / 64 * 64; }

__attribute__((noinline)) void *malloc(size_t size) {
    pthread_mutex_lock(&lock);
    char *block = carve(size);
    pthread_mutex_unlock(&lock);
    return memcpy(block - sizeof size, &size, sizeof size), block;
}

void free(void *block) { __asm__ volatile("" : : "r"(block)); }

void *calloc(size_t count, size_t size) { return malloc(count * size); }

void *realloc(void *old, size_t size) {
    size_t old_size = old ? ((size_t *)old)[-1] : 0;
    return memcpy(malloc(size), old ? old : arena, old_size < size ? old_size : size);
}

int posix_memalign(void **block, size_t alignment, size_t size) {
    return *block = (void *)(((size_t)malloc(size + alignment) + alignment - 1) / alignment * alignment), 0;
}

__attribute__((noinline)) static void *work(void *unused) {
    for (int i = 0; i < 100; i++) unused = malloc(8);
    return unused;
}

int main(int count, char **arguments) {
    if (count > 1 && strcmp(arguments[1], "locked") == 0) {
        usleep(50000);
        pthread_mutex_lock(&lock);
        for (int i = 0; i < 3000000; i++) carve(0);
        return pthread_mutex_unlock(&lock);
    }
    for (int i = 0; i < 700; i++) {
        pthread_t thread;
        pthread_create(&thread, NULL, work, NULL);
        pthread_join(thread, NULL);
    }
    if (fork() == 0) _exit(work(NULL) == NULL);
    int status;
    wait(&status);
    printf("%d\n", status);
    fflush(stdout);
    pthread_exit(NULL);
}
