// A method that the compiler inlines into pybind11's dispatcher, and a helper that it does not.
#include <pybind11/pybind11.h>

#include <cmath>

__attribute__((noinline)) double helper(long count) {
  double total = 0;
  for (long index = 0; index < count; ++index) total += std::sqrt(static_cast<double>(index));
  return total;
}

struct Mill {};

volatile double g_result;
struct Sack {
  ~Sack() { g_result = helper(30000000); }
};

PYBIND11_MODULE(bound, module) {
  pybind11::class_<Sack>(module, "Sack").def(pybind11::init<>());
  pybind11::class_<Mill>(module, "Mill")
      .def(pybind11::init<>())
      .def("grind", [](Mill&, long count) { return helper(count) + 1; });
}
