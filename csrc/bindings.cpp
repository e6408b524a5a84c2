// The module takes addresses and a stream handle, so that one build serves every version of torch.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "jobs.h"

namespace py = pybind11;
using namespace fastseg;

PYBIND11_MODULE(_native, m) {
  py::enum_<Type>(m, "Type")
      .value("uint8", Type::uint8)
      .value("uint16", Type::uint16)
      .value("int32", Type::int32)
      .value("float16", Type::float16)
      .value("float32", Type::float32);
  py::class_<Image>(m, "Image").def(py::init<uintptr_t, Type, int, int, int, int, int>());
  py::class_<Taps>(m, "Taps").def(py::init<uintptr_t, uintptr_t, int, int>());
  py::class_<Deconv>(m, "Deconv")
      .def(py::init<>())
      .def(py::init<uintptr_t, uintptr_t, int, int, int, int, int, int, int>());
  py::class_<PreprocessJob>(m, "PreprocessJob")
      .def(py::init<Image, Image, Taps, Taps, uintptr_t, uintptr_t, bool, uintptr_t>());
  py::class_<MaskJob>(m, "MaskJob").def(py::init<Image, Image, Taps, Taps, Deconv, int, bool, float>());
  py::class_<OverlayJob>(m, "OverlayJob").def(py::init<Image, Image, Image, uintptr_t, int, int>());
  m.def("run_on_cpu", run_on_cpu, py::call_guard<py::gil_scoped_release>());
  m.def("run_on_gpu", run_on_gpu);
  m.def("gpu_problem", gpu_problem);
}
