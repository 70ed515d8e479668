// Makes a million small system calls, or as many waits as a second holds, and prints how long that took.
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { CALLS = 1000000, WAITS = 4000 };

static long now(clockid_t clock) {
  struct timespec time;
  clock_gettime(clock, &time);
  return time.tv_sec * 1000000000 + time.tv_nsec;
}

static int writes(const char *path) {
  int file = open(path, O_WRONLY | O_CREAT, 0600);
  long start = now(CLOCK_MONOTONIC);
  for (int call = 0; call < CALLS; call++)
    if (write(file, "x", 1) != 1) return 1;
  printf("{\"ns\": %ld, \"count\": %d}\n", now(CLOCK_MONOTONIC) - start, CALLS);
  return 0;
}

static int mutexes(void) {
  static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
  long start = now(CLOCK_MONOTONIC);
  for (long call = 0; call < 20L * CALLS; call++) pthread_mutex_lock(&mutex), pthread_mutex_unlock(&mutex);
  printf("{\"ns\": %ld, \"count\": %d}\n", now(CLOCK_MONOTONIC) - start, 20 * CALLS);
  return 0;
}

// The time on the CPU is what recording a wait adds to.
static int sleeps(void) {
  long start = now(CLOCK_THREAD_CPUTIME_ID);
  for (int wait = 0; wait < WAITS; wait++) usleep(100);
  printf("{\"ns\": %ld, \"count\": %d}\n", now(CLOCK_THREAD_CPUTIME_ID) - start, WAITS);
  return 0;
}

int main(int count, char **arguments) {
  if (count != 2) return 2;
  if (!strcmp(arguments[1], "mutexes")) return mutexes();
  if (!strcmp(arguments[1], "sleeps")) return sleeps();
  return writes(arguments[1]);
}
