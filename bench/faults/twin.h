// What the C, C++ and CUDA programs share: which twin to be, and how to report the mean step.
#pragma once
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

static inline bool is_fixed(int argc, char **argv) { return argc > 1 && !strcmp(argv[1], "fixed"); }

static inline double now_ns(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1e9 + now.tv_nsec;
}

static inline void report(double started_ns, int steps) {
  printf("{\"ns\": %.0f}\n", (now_ns() - started_ns) / steps);
}
