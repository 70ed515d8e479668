/* A library for native_cases.cpp to load, with a constructor and a function that it does not export. */
static volatile int base;

__attribute__((noinline, noclone)) static int t_hidden(int x) { return x * base; }

__attribute__((constructor)) static void t_constructor(void) { base = 3; }

int t_plugin(int x) { return t_hidden(x) + 1; }
