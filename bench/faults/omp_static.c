// A static schedule gives one OpenMP thread the long rows of a triangle. The twin's schedule is dynamic.
#include <math.h>
#include <omp.h>

#include "twin.h"

enum { STEPS = 40, BODIES = 5000 };
static double positions[BODIES];
double potentials[BODIES];

__attribute__((noinline)) static double potential_at(int body) {
  double sum = 0;
  for (int other = 0; other < body; other++)                        // fault
    sum += 1 / sqrt(1 + fabs(positions[body] - positions[other]));  // fault
  return sum;
}

__attribute__((noinline)) static void update_potentials(void) {
#pragma omp parallel for schedule(runtime) num_threads(2)  // fault
  for (int body = 0; body < BODIES; body++) potentials[body] = potential_at(body);  // fault
}

int main(int argc, char **argv) {
  if (is_fixed(argc, argv))
    omp_set_schedule(omp_sched_dynamic, 16);
  else
    omp_set_schedule(omp_sched_static, 0);
  for (int body = 0; body < BODIES; body++) positions[body] = sin(body);
  double started_ns = now_ns();
  for (int step = 0; step < STEPS; step++) update_potentials();
  report(started_ns, STEPS);
}
