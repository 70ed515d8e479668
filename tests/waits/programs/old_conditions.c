// Uses glibc's first condition variables, whose layout differs from today's.
#include <assert.h>
#include <pthread.h>
#include <unistd.h>

__asm__(".symver pthread_cond_init, pthread_cond_init@GLIBC_2.2.5");
__asm__(".symver pthread_cond_wait, pthread_cond_wait@GLIBC_2.2.5");
__asm__(".symver pthread_cond_signal, pthread_cond_signal@GLIBC_2.2.5");

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
// The old kind is one pointer, so the new functions would write over what follows it.
static struct { void *condition; long canaries[6]; } old;

static void *wake(void *unused) {
  usleep(50000);
  pthread_mutex_lock(&mutex);
  pthread_cond_signal((pthread_cond_t *)&old);
  pthread_mutex_unlock(&mutex);
  return unused;
}

int main(void) {
  pthread_t thread;
  pthread_cond_init((pthread_cond_t *)&old, NULL);
  pthread_mutex_lock(&mutex);
  pthread_create(&thread, NULL, wake, NULL);
  pthread_cond_wait((pthread_cond_t *)&old, &mutex);
  for (int index = 0; index < 6; index++) assert(old.canaries[index] == 0);
}
