/* POSIX I/O in the working folder. It prints what it sees, so that a traced run can be held against a plain one. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <sys/time.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#define SHOW(call) do { errno = 0; long result = (call); printf("%s: %ld, errno %d\n", #call, result, errno); } while (0)

static int alarms;
static char room[64];

static void on_alarm(int number) { (void)!write(alarms, &number, 1); }
static void *read_for_ever(void *unused) { return read(0, room, 1) ? unused : NULL; }

int main(void) {
    int file = open("data", O_RDWR | O_CREAT | O_TRUNC, 0640), ends[2], status;
    char *volatile nowhere = (char *)8;
    SHOW(write(file, "0123456789", 10));
    SHOW(lseek(file, -4, SEEK_END));
    SHOW(read(file, room, 64));
    SHOW(pwrite(file, "ab", 2, 1L << 33));
    SHOW(pread(file, room, 3, 2));
    SHOW(writev(file, (struct iovec[]){{"a", 1}, {"bc", 2}}, 2));
    SHOW(ftruncate(file, 0));
    SHOW(fsync(file));
    SHOW(close(file));
    SHOW(close(file));
    SHOW(open("missing", O_RDONLY));
    SHOW(open(nowhere, O_RDONLY));

    /* The same descriptor, for one file after another, and then for none. */
    FILE *stream = fopen("by-stdio", "w");
    SHOW(write(fileno(stream), "a", 1));
    fclose(stream);
    stream = fopen("by-stdio-2", "w");
    SHOW(write(fileno(stream), "ab", 2));
    SHOW(pipe(ends));
    SHOW(dup2(ends[1], fileno(stream)));
    SHOW(write(fileno(stream), "abc", 3));

    file = creat("kept", 0600);
    fflush(stdout);
    if (vfork() == 0) close(file), _exit(0);
    wait(&status);
    if (fork() == 0) _exit(write(file, "child", 5));
    wait(&status);
    SHOW(WEXITSTATUS(status));

    pthread_t thread;
    void *ending;
    SHOW(dup2(ends[0], 0));
    SHOW(read(0, room, 3));
    pthread_create(&thread, NULL, read_for_ever, NULL);
    usleep(20000);
    pthread_cancel(thread);
    pthread_join(thread, &ending);
    SHOW(ending == PTHREAD_CANCELED);

    alarms = creat("alarms", 0600);
    file = open("/dev/null", O_WRONLY);
    signal(SIGALRM, on_alarm);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 200}, {0, 200}}, NULL);
    for (int each = 0; each < 50000; each++) (void)!write(file, room, 1);
    signal(SIGALRM, SIG_IGN);
}
