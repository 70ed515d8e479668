// Every entry of a journal is forced to the disk. The twin syncs once, at the end.
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <unistd.h>

#include "twin.h"

enum { STEPS = 4000 };

__attribute__((noinline)) static uint64_t settle_trade(uint64_t state) {
  for (int round = 0; round < 100000; round++) state = (state ^ state >> 7) * 6364136223846793005u + 1;
  return state;
}

__attribute__((noinline)) static void append_entry(int journal, uint64_t entry, bool sync) {
  if (write(journal, &entry, sizeof entry) != sizeof entry) abort();
  if (sync && fsync(journal)) abort();  // fault
}

int main(int argc, char **argv) {
  bool fixed = is_fixed(argc, argv);
  int journal = open("journal", O_WRONLY | O_CREAT | O_APPEND, 0600);
  uint64_t state = 1;
  double started_ns = now_ns();
  for (int step = 1; step <= STEPS; step++) {
    state = settle_trade(state);
    append_entry(journal, state, !fixed || step == STEPS);
  }
  report(started_ns, STEPS);
}
