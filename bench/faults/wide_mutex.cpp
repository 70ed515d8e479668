// Two threads trace their tiles under the frame's mutex. The twin locks only to add a tile to the frame.
#include <sched.h>

#include <cmath>
#include <mutex>
#include <thread>

#include "twin.h"

constexpr int STEPS = 30;
static std::mutex frame_mutex;
static double frame;
static bool fixed;

[[gnu::noinline]] double trace_tile(int tile) {
  double light = 0;
  for (int ray = 0; ray < 200000; ray++) light += std::sin(tile + ray * 1e-3);  // fault
  return light;
}

[[gnu::noinline]] void draw_tile(int tile) {
  double light = fixed ? trace_tile(tile) : 0;
  std::lock_guard<std::mutex> guard(frame_mutex);  // fault
  frame += fixed ? light : trace_tile(tile);       // fault
}

// Gives the thread the nth core that it may use, or else the scheduler may start both threads on one.
static void pin_to_core(int nth) {
  cpu_set_t cores;
  sched_getaffinity(0, sizeof cores, &cores);
  for (int core = 0, seen = 0; core < CPU_SETSIZE; core++)
    if (CPU_ISSET(core, &cores) && seen++ != nth) CPU_CLR(core, &cores);
  sched_setaffinity(0, sizeof cores, &cores);
}

[[gnu::noinline]] void draw_half(int half) {
  pin_to_core(half);
  for (int tile = 0; tile < 12; tile++) draw_tile(half * 12 + tile);
}

int main(int argc, char **argv) {
  fixed = is_fixed(argc, argv);
  double started_ns = now_ns();
  for (int step = 0; step < STEPS; step++) {
    std::thread upper(draw_half, 0), lower(draw_half, 1);
    upper.join();
    lower.join();
  }
  report(started_ns, STEPS);
  return frame == 0;
}
