// The module takes addresses and a stream handle, so that one build serves every version of torch.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <vector>

#include "cpu/bindings.h"
#include "jobs.h"

namespace py = pybind11;
using namespace fastseg;

namespace {

// Copies a list into a fixed array, and returns its length.
template <class T, int Most>
int fill(T (&array)[Most], const std::vector<T>& list) {
  if (list.size() > Most) throw std::length_error("too many for this kernel");
  return static_cast<int>(std::copy(list.begin(), list.end(), array) - array);
}

void bind_pixel_jobs(py::module_& m) {
  py::class_<Taps>(m, "Taps").def(py::init<uintptr_t, uintptr_t, int, int>());
  py::class_<Deconv>(m, "Deconv")
      .def(py::init<>())
      .def(py::init<uintptr_t, uintptr_t, int, int, int, int, int, int, int>());
  py::class_<Yuv>(m, "Yuv")
      .def(py::init<>())
      .def(py::init<int, int, int, int, int, int, bool, bool, bool, bool, int, int, int, int, int, int, int, int>());
  py::class_<RgbJob>(m, "RgbJob").def(py::init<Image, Image, Yuv>());
  py::class_<Paired>(m, "Paired").def(py::init<>()).def(py::init<int, int, int>());
  py::class_<PreprocessJob>(m, "PreprocessJob")
      .def(py::init<Image, Image, Yuv, Paired, Taps, Taps, uintptr_t, uintptr_t, bool, uintptr_t, bool>());
  py::class_<MaskJob>(m, "MaskJob")
      .def(py::init<Image, Image, Taps, Taps, Deconv, int, bool, float, bool, bool>())
      .def_readonly_static("cpu_run", &MaskJob::kCpuRun)
      .def_readonly_static("most_cpu_taps", &MaskJob::kMostCpuTaps)
      .def_readonly_static("run", &MaskJob::kRun)
      .def_readonly_static("most_taps", &MaskJob::kMostTaps);
  py::class_<OverlayJob>(m, "OverlayJob").def(py::init<Image, Image, Image, uintptr_t, int, int>());
}

void bind_layers(py::module_& m) {
  py::class_<Output>(m, "Output").def(py::init<Image, int, bool, uintptr_t>());
  py::class_<Result>(m, "Result")
      .def(py::init([](Output out, const std::vector<Step>& steps) {
        Result result{out};
        result.steps.count = fill(result.steps.at, steps);
        return result;
      }))
      .def_readonly_static("most_steps", &Result::kMostSteps);
  py::class_<ViewJob>(m, "ViewJob").def(py::init<Step, Result>());
  py::class_<DenseJob>(m, "DenseJob").def(py::init<Image, Image, Result>());
  py::class_<ChannelsJob>(m, "ChannelsJob").def(py::init<Image, Output>());
  py::class_<WindowJob>(m, "WindowJob").def(py::init<Image, Taps, Taps, int, int, bool, bool, Result>());
  py::class_<Window>(m, "Window").def(py::init<int, int, int, int, int, int>());
  py::class_<WinnersJob>(m, "WinnersJob").def(py::init<Image, Window, Output>());
  py::class_<UnpoolJob>(m, "UnpoolJob").def(py::init<Image, Image, Window, int, int, Output>());
  py::class_<MomentsJob>(m, "MomentsJob").def(py::init<Image, int, Output>());
  py::class_<StatisticsJob>(m, "StatisticsJob").def(py::init<MomentsJob, Image, int, float>());
  py::class_<GroupNormJob>(m, "GroupNormJob").def(py::init<Image, Image, Result>());
  py::enum_<Across>(m, "Across")
      .value("softmax", Across::softmax)
      .value("log_softmax", Across::log_softmax)
      .value("layer_norm", Across::layer_norm);
  py::class_<AcrossJob>(m, "AcrossJob")
      .def(py::init<Image, Across, float, Result>())
      .def_readonly_static("most_channels_on_cpu", &Strip::kMostChannels);
}

void bind_pyramid(py::module_& m) {
  py::class_<Layer>(m, "Layer").def(py::init([](bool from_input, Image in, Image out, int stride_y, int stride_x,
                                              int first_tap, int taps, bool maximum, float bias,
                                              const std::vector<Step>& steps) {
    Layer layer{from_input, in, out, stride_y, stride_x, first_tap, taps, maximum, bias};
    layer.steps.count = fill(layer.steps.at, steps);
    return layer;
  }));
  py::class_<PyramidJob>(m, "PyramidJob")
      .def(py::init([](Image in, Image out, uintptr_t scratch, int value_count, uintptr_t taps, int tap_count,
                       const std::vector<Layer>& layers, uintptr_t overflow) {
        PyramidJob job{in, out, scratch, value_count, taps, tap_count};
        job.layer_count = fill(job.layers, layers), job.overflow = overflow;
        return job;
      }))
      .def_readonly_static("most_layers", &PyramidJob::kMostLayers)
      .def_readonly_static("most_steps", &Layer::kMostSteps)
      .def_readonly_static("most_taps", &PyramidJob::kMostTaps)
      .def_readonly_static("most_values", &PyramidJob::kMostValues);
}

void bind_hopper(py::module_& m) {
  using namespace hopper;
  py::class_<Boxes>(m, "Boxes")
      .def(py::init<>())
      .def(py::init<uintptr_t, std::array<uint64_t, 4>, std::array<uint64_t, 3>, std::array<uint32_t, 4>,
                    std::array<uint32_t, 4>>());
  py::class_<Term>(m, "Term")
      .def(py::init<int, int, int, int, int, int, int, int, int, bool, int, int, int, int, int>());
  py::class_<Tile>(m, "Tile").def(py::init<int, int, int, int, bool, int, int, int, int, int, bool>());
  py::class_<Pool>(m, "Pool").def(py::init<int, int, int, int, int>());
  py::class_<Shared>(m, "Shared").def(py::init<int, int, int, int, int, int, int, int, int, int, int>());
  py::class_<Finish>(m, "Finish")
      .def(py::init([](uintptr_t bias, int height, int width, bool skip, bool relu_first, bool in_registers,
                       bool by_tma, Pool pool, Image out, int row_stride, int image_stride, Image cells,
                       float cell_scale, uintptr_t overflow, float per_scale, float skip_scale,
                       const std::vector<float>& operand_scales, const std::vector<Step>& steps) {
        Finish finish{bias, height, width, skip, relu_first, in_registers, by_tma, pool, out, row_stride,
                      image_stride, cells, cell_scale, overflow, per_scale, skip_scale};
        finish.steps.count = fill(finish.steps.at, steps), fill(finish.operand_scales, operand_scales);
        return finish;
      }))
      .def_readonly_static("most_steps", &kMostSteps);
  py::class_<ConvJob>(m, "ConvJob")
      .def(py::init([](const std::vector<Term>& terms, Tile tile, Shared shared, Finish finish, bool settled,
                       const std::vector<Boxes>& inputs, Boxes weights, Boxes out, Boxes skip, int thread_blocks) {
        ConvJob job{{tile, shared, finish, settled}, weights, out, skip, thread_blocks};
        job.problem.term_count = fill(job.problem.terms, terms), fill(job.inputs, inputs);
        return job;
      }))
      .def("__bytes__", [](const ConvJob& job) { return py::bytes(reinterpret_cast<const char*>(&job), sizeof job); });
  m.def("convolve_on_hopper", convolve_on_hopper);
}

}  // namespace

PYBIND11_MODULE(_native, m) {
  py::enum_<Type>(m, "Type")
      .value("uint8", Type::uint8)
      .value("uint16", Type::uint16)
      .value("int32", Type::int32)
      .value("float16", Type::float16)
      .value("float32", Type::float32)
      .value("int8", Type::int8);
  py::enum_<Operation>(m, "Operation")
      .value("add", Operation::add)
      .value("mul", Operation::mul)
      .value("relu", Operation::relu)
      .value("clamp", Operation::clamp)
      .value("leaky_relu", Operation::leaky_relu)
      .value("hardsigmoid", Operation::hardsigmoid)
      .value("hardswish", Operation::hardswish)
      .value("sigmoid", Operation::sigmoid)
      .value("silu", Operation::silu)
      .value("tanh", Operation::tanh)
      .value("elu", Operation::elu)
      .value("gelu", Operation::gelu)
      .value("gelu_tanh", Operation::gelu_tanh)
      .value("mish", Operation::mish);
  py::enum_<Sampling>(m, "Sampling")
      .value("crop", Sampling::crop)
      .value("nearest", Sampling::nearest)
      .value("bilinear", Sampling::bilinear);
  py::class_<Image>(m, "Image").def(py::init<>()).def(py::init<uintptr_t, Type, int, int, int, int, int>());
  py::class_<Step>(m, "Step").def(py::init<Operation, Image, bool, Sampling, int, int, float, float, float, float, float>());
  bind_pixel_jobs(m), bind_layers(m), bind_pyramid(m), bind_hopper(m);
  cpu::bind(m.def_submodule("cpu"));
  m.def("run_on_cpu", run_on_cpu, py::call_guard<py::gil_scoped_release>());
  m.def("limit_vectors", limit_vectors);
  m.def("run_on_gpu", [](const Job& job, int device, uintptr_t stream, bool dependent) {
    run_on_gpu(job, device, {stream, dependent});
  });
  m.def("gpu_problem", gpu_problem);
}
