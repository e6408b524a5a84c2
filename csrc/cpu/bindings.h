// The CPU's convolutions, as the submodule `cpu`.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <vector>

#include "job.h"

namespace fastseg::cpu {

inline void bind(pybind11::module_ m) {
  namespace py = pybind11;
  struct Job {
    Convolution convolution;
    std::vector<Step> steps;

    Convolution with_steps() const {
      Convolution whole = convolution;
      whole.result.steps = steps.data(), whole.result.step_count = static_cast<int>(steps.size());
      return whole;
    }
  };
  py::enum_<Method>(m, "Method")
      .value("direct", Method::direct)
      .value("depthwise", Method::depthwise)
      .value("narrow", Method::narrow)
      .value("winograd", Method::winograd);
  py::class_<Slide>(m, "Slide").def(py::init<int, int, int, int>());
  py::class_<Term>(m, "Term").def(py::init<Image, Slide, Slide, int, int>());
  py::class_<Filters>(m, "Filters").def(py::init<uintptr_t, uintptr_t, int, int>());
  py::class_<Axis>(m, "Axis").def(py::init([](int size, Slide pool, int phases, int padding, int patch) {
    return Axis{size, pool, {phases, padding}, patch};
  }));
  py::class_<Result>(m, "Result").def(py::init<Image, int64_t, int64_t, Image, float, float>());
  py::class_<Share>(m, "Share").def(py::init<int, int, int>());
  py::class_<Job>(m, "Job")
      .def(py::init([](Method method, int fold, Term term, const Term* shortcut, Filters filters, Axis rows,
                       Axis columns, Result result, std::vector<Step> steps, Share share) {
        return Job{{method,
                    fold,
                    {term, shortcut ? *shortcut : Term{}},
                    shortcut ? 2 : 1,
                    filters,
                    rows,
                    columns,
                    result,
                    share},
                   steps};
      }))
      .def("__bytes__", [](const Job& job) {
        const Convolution whole = job.with_steps();
        return py::bytes(std::string(reinterpret_cast<const char*>(&whole), sizeof whole)
                             .append(reinterpret_cast<const char*>(job.steps.data()), job.steps.size() * sizeof(Step)));
      });
  py::class_<Kernels>(m, "Kernels")
      .def_readonly("name", &Kernels::name)
      .def_readonly("lanes", &Kernels::lanes)
      .def_readonly("panel", &Kernels::panel)
      .def("scratch_bytes",
           [](const Kernels& kernels, const Job& job) { return kernels.scratch_bytes(job.convolution); })
      .def(
          "convolve",
          [](const Kernels& kernels, const Job& job, int threads) { convolve(kernels, job.with_steps(), threads); },
          py::call_guard<py::gil_scoped_release>());
  m.def("supported_kernels", [] {
    std::vector<Kernels> sets;
    for (auto set = supported_kernels(); *set; ++set) sets.push_back(**set);
    return sets;
  });
}

}  // namespace fastseg::cpu
