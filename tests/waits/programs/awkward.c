// Waits where a recorder could do harm. The argument names the case, and each ends with status 0.
#define _GNU_SOURCE
#include <assert.h>
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static int ends[2], cleanups;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

static long now_ns(clockid_t clock) {
  struct timespec time;
  clock_gettime(clock, &time);
  return time.tv_sec * 1000000000 + time.tv_nsec;
}

static void spin(long cpu_ms) {
  for (long end = now_ns(CLOCK_THREAD_CPUTIME_ID) + cpu_ms * 1000000; now_ns(CLOCK_THREAD_CPUTIME_ID) < end;) {}
}

static void alarm_in(long ms, void (*handler)(int), int flags) {
  sigaction(SIGALRM, &(struct sigaction){.sa_handler = handler, .sa_flags = flags}, NULL);
  setitimer(ITIMER_REAL, &(struct itimerval){.it_value.tv_usec = ms * 1000}, NULL);
}

static void count(void *unused) { cleanups += !unused; }

// A request to cancel must not act while the thread locks a mutex, and must in its read.
static void *cancelled(void *reached) {
  pthread_cleanup_push(count, NULL);
  pthread_mutex_lock(&mutex);
  *(int *)reached = 1;
  pthread_mutex_unlock(&mutex);
  assert(read(ends[0], reached, 1) < 0);
  pthread_cleanup_pop(0);
  return NULL;
}

static void cancellation(void) {
  for (int is_early = 0; is_early < 2; is_early++) {
    pthread_t thread;
    void *result;
    int reached = 0;
    pthread_mutex_lock(&mutex);
    pthread_create(&thread, NULL, cancelled, &reached);
    usleep(50000);
    if (is_early) pthread_cancel(thread);
    pthread_mutex_unlock(&mutex);
    usleep(400000);
    if (!is_early) pthread_cancel(thread);
    pthread_join(thread, &result);
    assert(result == PTHREAD_CANCELED && reached && cleanups == is_early + 1);
  }
}

static void sleep_and_write(int number) {
  usleep(50000);
  assert(write(ends[1], &number, 1) == 1);
}

// The handler waits within another wait, on a small stack, before anything has been recorded.
static void handler(void) {
  static char stack[16 << 10];
  char byte;
  sigaltstack(&(stack_t){.ss_sp = stack, .ss_size = sizeof stack}, NULL);
  alarm_in(100, sleep_and_write, SA_RESTART | SA_ONSTACK);
  assert(read(ends[0], &byte, 1) == 1);
}

static void ignore(int number) { (void)number; }

static void error_numbers(void) {
  char byte;
  errno = EDOM;
  assert(usleep(20000) == 0 && errno == EDOM);
  alarm_in(100, ignore, 0);
  assert(read(ends[0], &byte, 1) == -1 && errno == EINTR);
  for (int index = 0; index < 50000; index++) {
    char *volatile wild = (char *)8;
    assert(open(wild, O_RDONLY) == -1 && errno == EFAULT);
    assert(write(-1, "", 1) == -1 && errno == EBADF);
  }
}

static sigjmp_buf target;
static void jump(int number) { siglongjmp(target, number); }
static void *nothing(void *unused) { return unused; }

// The read never returns, and yet the thread is not in it at the end.
static void jump_out(void) {
  pthread_t thread;
  char byte;
  pthread_create(&thread, NULL, nothing, NULL);
  pthread_join(thread, NULL);
  usleep(1000);
  if (!sigsetjmp(target, 1)) {
    alarm_in(600, jump, 0);
    assert(read(ends[0], &byte, 1) > 1);
  }
  spin(700);
}

static void *cancel_self_and_return(void *unused) {
  pthread_t thread;
  pthread_create(&thread, NULL, nothing, NULL);
  pthread_join(thread, NULL);
  usleep(100000);
  pthread_cancel(pthread_self());
  return unused;
}

// A request to cancel must not act as a thread starts another, loads a library, or ends as the last.
static void pending_cancellation(void) {
  pthread_t thread;
  pthread_cancel(pthread_self());
  assert(pthread_create(&thread, NULL, cancel_self_and_return, NULL) == 0);
  assert(dlopen("libm.so.6", RTLD_NOW));
  pthread_exit(NULL);
}

static void other_user(void) {
  assert(setuid(65534) == 0);
  usleep(50000);
}

static void vfork_child(void) {
  usleep(20000);
  pid_t child = vfork();
  if (child == 0) usleep(100000), _exit(0);
  assert(waitpid(child, NULL, 0) == child);
}

static void one_thread(void) {
  for (int index = 0; index < 6; index++) usleep(120000);
  struct stat tasks;
  assert(stat("/proc/self/task", &tasks) == 0 && tasks.st_nlink == 3);
}

// The filter kills the process for a call that the program itself never makes.
static void sandbox(void) {
  struct sock_filter rules[] = {
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_getrusage, 0, 1),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  };
  usleep(20000);
  assert(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
  assert(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){4, rules}) == 0);
  usleep(20000);
}

static void killed(void) {
  for (int index = 0; index < 5; index++) usleep(10000);
  raise(SIGKILL);
}

// Prints how long its small writes took. A long read follows them at once.
static void small_calls(void) {
  int file = open("small", O_WRONLY | O_CREAT, 0600);
  char byte;
  long start = now_ns(CLOCK_THREAD_CPUTIME_ID);
  for (int index = 0; index < 400000; index++) assert(write(file, "x", 1) == 1);  // small writes
  printf("%ld\n", now_ns(CLOCK_THREAD_CPUTIME_ID) - start);
  alarm_in(500, sleep_and_write, SA_RESTART);
  for (int index = 0; index < 20000; index++) assert(write(file, "x", 1) == 1);
  assert(read(ends[0], &byte, 1) == 1);  // after a burst
}

// Prints its tid, and how long it was ready to run and had no core.
static void *compete(void *unused) {
  long start = now_ns(CLOCK_MONOTONIC);
  spin(300);
  printf("%d %ld\n", gettid(), now_ns(CLOCK_MONOTONIC) - start - 300000000);
  return unused;
}

static void one_core(void) {
  pthread_t threads[3];
  for (int index = 0; index < 3; index++) pthread_create(&threads[index], NULL, compete, NULL);
  for (int index = 0; index < 3; index++) pthread_join(threads[index], NULL);
}

int main(int count, char **arguments) {
  assert(count == 2 && pipe(ends) == 0);
#define CASE(name) if (!strcmp(arguments[1], #name)) return name(), 0
  CASE(cancellation);
  CASE(pending_cancellation);
  CASE(other_user);
  CASE(handler);
  CASE(error_numbers);
  CASE(jump_out);
  CASE(vfork_child);
  CASE(one_thread);
  CASE(killed);
  CASE(sandbox);
  CASE(small_calls);
  CASE(one_core);
  return 2;
}
