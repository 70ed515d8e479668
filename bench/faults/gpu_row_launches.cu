// Each row of a grid is damped by a launch of its own. The twin launches once for all rows.
#include "twin.h"

constexpr int STEPS = 100, ROWS = 2048, COLUMNS = 1024;

__global__ void damp(float *cells) { cells[blockIdx.x * COLUMNS + threadIdx.x] *= 0.999f; }

__global__ void react(float *cells) {
  float &cell = cells[blockIdx.x * COLUMNS + threadIdx.x];
  float value = cell;
  for (int round = 0; round < 20000; round++) value = value * 0.999f + 0.001f;
  cell = value;
}

__attribute__((noinline)) void damp_rows(float *grid) {
  for (int row = 0; row < ROWS; row++) damp<<<1, COLUMNS>>>(grid + row * COLUMNS);  // fault
}

int main(int argc, char **argv) {
  float *grid;
  cudaMalloc(&grid, sizeof(float) * ROWS * COLUMNS);
  cudaMemset(grid, 0, sizeof(float) * ROWS * COLUMNS);
  double started_ns = 0;
  for (int step = -1; step < STEPS; step++) {
    if (step == 0) started_ns = now_ns();
    if (is_fixed(argc, argv))
      damp<<<ROWS, COLUMNS>>>(grid);
    else
      damp_rows(grid);
    react<<<ROWS, COLUMNS>>>(grid);
    cudaDeviceSynchronize();
  }
  report(started_ns, STEPS);
  return cudaGetLastError() != cudaSuccess;
}
