/* For each libpython that it is given: opens it, starts it, runs a function in it, and ends it. */
#include <dlfcn.h>

int main(int count, char **arguments) {
    for (int index = 1; index < count; index++) {
        void *python = dlopen(arguments[index], RTLD_NOW | RTLD_GLOBAL);
#ifdef ONLY_OPENS
        return !python;
#endif
        ((void (*)(void))dlsym(python, "Py_Initialize"))();
        ((int (*)(const char *))dlsym(python, "PyRun_SimpleString"))("def work(): print('ran')\nwork()");
        ((void (*)(void))dlsym(python, "Py_Finalize"))();
    }
    return 0;
}
