// Waits once in each way, on a line marked `// NAME`. Prints, for each, its kind and who ended it.
#define _GNU_SOURCE
#include <linux/futex.h>
#include <poll.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

enum { DELAY_US = 150000 };

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_rwlock_t rwlock = PTHREAD_RWLOCK_INITIALIZER;
static pthread_cond_t condition = PTHREAD_COND_INITIALIZER;
static pthread_barrier_t barrier;
static sem_t begun, as_lock, as_signal;
static int word, event, ends[2];
static pid_t helper_tid;

static void *helper(void *unused) {
  helper_tid = gettid();
  pthread_mutex_lock(&mutex);
  pthread_rwlock_wrlock(&rwlock);
  sem_wait(&as_lock);
  sem_post(&begun);
  usleep(DELAY_US), pthread_mutex_unlock(&mutex);
  usleep(DELAY_US), pthread_rwlock_unlock(&rwlock);
  usleep(DELAY_US), sem_post(&as_lock);
  usleep(DELAY_US), sem_post(&as_signal);
  usleep(DELAY_US), pthread_mutex_lock(&mutex), pthread_cond_signal(&condition), pthread_mutex_unlock(&mutex);
  usleep(DELAY_US), pthread_barrier_wait(&barrier);
  usleep(DELAY_US), word = 1, syscall(SYS_futex, &word, FUTEX_WAKE_PRIVATE, 1);
  usleep(DELAY_US), eventfd_write(event, 1);
  usleep(DELAY_US);
  return unused;
}

static void expect(const char *name, const char *kind, pid_t pid, pid_t tid) {
  printf("%s,%s,%d,%d\n", name, kind, pid, tid);
}

__attribute__((noinline)) static void with_thread(void) {
  pthread_t thread;
  struct epoll_event ready = {.events = EPOLLIN, .data.fd = event = eventfd(0, 0)};
  int loop = epoll_create1(0);
  epoll_ctl(loop, EPOLL_CTL_ADD, event, &ready);
  sem_init(&begun, 0, 0), sem_init(&as_lock, 0, 1), sem_init(&as_signal, 0, 0);
  pthread_barrier_init(&barrier, NULL, 2);
  pthread_create(&thread, NULL, helper, NULL);
  sem_wait(&begun);
  pthread_mutex_lock(&mutex);                                                        // mutex
  pthread_rwlock_rdlock(&rwlock);                                                    // rwlock
  sem_wait(&as_lock);                                                                // binary semaphore
  sem_wait(&as_signal);                                                              // posted semaphore
  pthread_cond_wait(&condition, &mutex);                                             // condition
  pthread_barrier_wait(&barrier);                                                    // barrier
  syscall(SYS_futex, &word, FUTEX_WAIT_BITSET_PRIVATE, 0, NULL, NULL, 0xffffffff);   // futex
  epoll_wait(loop, &ready, 1, -1);                                                   // epoll
  pthread_join(thread, NULL);                                                        // join
  const char *locks[] = {"mutex", "rwlock", "binary semaphore"};
  const char *signals[] = {"posted semaphore", "condition", "barrier", "futex", "epoll", "join"};
  for (int index = 0; index < 3; index++) expect(locks[index], "lock", getpid(), helper_tid);
  for (int index = 0; index < 6; index++) expect(signals[index], "thread", getpid(), helper_tid);
}

__attribute__((noinline)) static void with_child(void) {
  char line[8];
  if (pipe(ends)) abort();
  pid_t child = fork();
  if (child == 0) {
    FILE *out = fdopen(ends[1], "w");
    usleep(DELAY_US), fputs("a\n", out), fflush(out);
    usleep(DELAY_US), fputs("b\n", out), fflush(out);
    usleep(DELAY_US), _exit(0);
  }
  if (!fgets(line, sizeof line, fdopen(ends[0], "r"))) abort();  // stream
  poll(&(struct pollfd){ends[0], POLLIN, 0}, 1, -1);             // poll
  waitpid(child, NULL, 0);                                       // child
  usleep(DELAY_US);                                              // sleep
  expect("stream", "process", child, child);
  expect("poll", "process", child, child);
  expect("child", "process", child, child);
  expect("sleep", "sleep", 0, 0);
}

int main(void) {
  with_child();
  with_thread();
}
