// A library with a function of its own named `send`, and with -DPROGRAM a program that calls it.
double send(double value, long a, long b, long c, long d, long e, long f, long g, long h);

#ifdef PROGRAM
int main(void) { return send(0.5, 1, 2, 3, 4, 5, 6, 7, 8) != 36.5; }
#else
#include <dlfcn.h>
// Tools that stand in front of the C library look functions up, but so do many programs.
void *look_up(const char *name) { return dlsym(0, name); }

double send(double value, long a, long b, long c, long d, long e, long f, long g, long h) {
  return value + a + b + c + d + e + f + g + h;
}
#endif
