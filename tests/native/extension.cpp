// An extension module named NAME. With SAFE it declares that it needs no GIL. It takes a while to
// load, which a free-threaded Python has it do under a GIL either way.
#include <Python.h>
#include <unistd.h>

#define TEXT_OF(name) #name
#define TEXT(name) TEXT_OF(name)
#define INIT_OF(name) PyInit_##name
#define INIT(name) INIT_OF(name)

static PyModuleDef_Slot slots[] = {
#ifdef SAFE
    {Py_mod_gil, Py_MOD_GIL_NOT_USED},
#endif
    {0, nullptr}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, TEXT(NAME), nullptr, 0, nullptr, slots};

PyMODINIT_FUNC INIT(NAME)() {
  usleep(100000);
  return PyModuleDef_Init(&definition);
}
