/* Clears its environment, then runs a shell through each form of exec. The shell prints its arguments. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#define SCRIPT "echo $0 $* $GIVEN"
#define IN_CHILD(...)  \
    if (fork() == 0) { \
        __VA_ARGS__;   \
        _exit(99);     \
    }                  \
    wait(NULL)

int main(void) {
    char *given[] = {"GIVEN=yes", NULL};
    clearenv();
    if (execl("/no/such/program", "a", "b", "c", "d", "e", "f", "g", (char *)NULL) != -1) return 1;
    IN_CHILD(execl("/bin/sh", "sh", "-c", SCRIPT, "execl", "1", "2", "3", "4", (char *)NULL));
    IN_CHILD(execlp("sh", "sh", "-c", SCRIPT, "execlp", (char *)NULL));
    IN_CHILD(execle("/bin/sh", "sh", "-c", SCRIPT, "execle", "1", "2", (char *)NULL, given));
    IN_CHILD(execvpe("sh", (char *[]){"sh", "-c", SCRIPT, "execvpe", NULL}, given));
    IN_CHILD(fexecve(open("/bin/sh", O_RDONLY), (char *[]){"sh", "-c", SCRIPT, "fexecve", NULL}, given));
    return pclose(popen("/bin/echo popen", "w"));
}
