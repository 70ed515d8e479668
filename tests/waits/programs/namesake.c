// A plugin calls the `send` of a library that it needs, and not the C library's. The program opens
// the plugin that its argument names, and ends with status 0.
#if defined LIBRARY
int send(void) { return 42; }
#elif defined PLUGIN
int send(void);
int call_send(void) { return send(); }
#else
#include <dlfcn.h>

int main(int count, char **arguments) {
  int (*call_send)(void) = dlsym(dlopen(arguments[count - 1], RTLD_LAZY | RTLD_DEEPBIND), "call_send");
  return call_send() != 42;
}
#endif
