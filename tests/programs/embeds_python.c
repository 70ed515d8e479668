/* Opens the libpython that it is given, and runs a function in it. */
#include <dlfcn.h>

int main(int count, char **arguments) {
    void *python = dlopen(arguments[count - 1], RTLD_NOW | RTLD_GLOBAL);
    ((void (*)(void))dlsym(python, "Py_Initialize"))();
    ((int (*)(const char *))dlsym(python, "PyRun_SimpleString"))("def work(): print('ran')\nwork()");
    return ((int (*)(void))dlsym(python, "Py_FinalizeEx"))();
}
