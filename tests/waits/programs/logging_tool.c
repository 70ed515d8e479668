// A tool for LD_PRELOAD that logs some calls to stderr, and a program whose stderr is a socket. The
// program makes none of those calls, and so ends with status 0.
#define _GNU_SOURCE
#include <stdio.h>
#ifdef PROGRAM
#include <sys/socket.h>
#include <unistd.h>

int main(void) {
  int ends[2];
  char text[64];
  if (socketpair(AF_UNIX, SOCK_STREAM, 0, ends) || dup2(ends[0], 2) < 0) return 2;
  fputs("x", stderr);
  struct timeval patience = {.tv_usec = 20000};
  setsockopt(ends[1], SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
  return read(ends[1], text, sizeof text) != 1 || read(ends[1], text, sizeof text) != -1;
}
#else
#include <dlfcn.h>

#define LOGGED(name)                                               \
  int name##_logged(long, long, long) __asm__(#name);              \
  int name##_logged(long first, long second, long third) {         \
    int (*original)(long, long, long) = dlsym(RTLD_NEXT, #name);   \
    fputs(#name, stderr);                                          \
    return original(first, second, third);                         \
  }

LOGGED(getsockname)
LOGGED(getpeername)
LOGGED(getrusage)
LOGGED(fileno)
#endif
