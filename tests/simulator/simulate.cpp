// Runs the Hopper convolution's own source on simulated instructions.
#include "ptx.h"
// The kernel is written on top of ptx.h.
#include "hopper/conv.h"

using namespace fastseg;

namespace {

// Memory that the previous kernel is still writing holds NaN, or -1 in INT8, until that kernel ends.
struct Unfinished {
  std::vector<std::pair<uint8_t*, simulator::Bytes>> spans;

  void hide(uintptr_t data, size_t size) {
    uint8_t* first = reinterpret_cast<uint8_t*>(data);
    spans.push_back({first, {first, first + size}});
    std::fill_n(first, size, 0xff);
  }
  void hide(const hopper::Boxes& b) {
    for (size_t n = 0; n < b.sides[3]; ++n)
      for (size_t y = 0; y < b.sides[2]; ++y)
        for (size_t x = 0; x < b.sides[1]; ++x)
          hide(b.data + n * b.strides[2] + y * b.strides[1] + x * b.strides[0], b.item_bytes() * b.sides[0]);
  }
  void hide(const Image& in) {
    hide(in, in.width, in.height * in.width);
  }
  // Pixel by pixel, because other values may lie between them.
  void hide(const Image& in, size_t row_stride, size_t image_stride) {
    const size_t size = in.type == Type::int8 ? 1 : in.type == Type::float16 ? 2 : 4;
    for (int n = 0; n < in.batch; ++n)
      for (int i = 0; i < in.height * in.width; ++i) {
        const size_t pixel = n * image_stride + i / in.width * row_stride + i % in.width;
        hide(in.data + pixel * in.pitch * size, in.channels * size);
      }
  }
  void finish() {
    for (; !spans.empty(); spans.pop_back()) std::copy(spans.back().second.begin(), spans.back().second.end(), spans.back().first);
  }
};

}  // namespace

// Returns what went wrong, or "".
extern "C" const char* simulate(const char* bytes, unsigned seed) {
  hopper::ConvJob job;
  std::memcpy(&job, bytes, sizeof job);
  const hopper::Finish& finish = job.problem.finish;
  Unfinished unfinished;
  if (!job.problem.settled) unfinished.hide(job.inputs[0]), unfinished.hide(job.inputs[1]);
  const auto is_input = [&](uintptr_t data) { return data == job.inputs[0].data || data == job.inputs[1].data; };
  for (int i = 0; i < finish.steps.count; ++i)
    if (!is_input(finish.steps.at[i].operand.data)) unfinished.hide(finish.steps.at[i].operand);
  if (!is_input(job.skip.data)) unfinished.hide(job.skip);
  // What is written too early is lost.
  unfinished.hide(finish.out, finish.row_stride, finish.image_stride), unfinished.hide(finish.cells);
  simulator::end_previous_kernel = [&] { unfinished.finish(); };
  simulator::dice.seed(seed), simulator::fault.clear();
  try {
    hopper::launch_conv(job, 0);
  } catch (const std::exception& error) {
    simulator::fault = error.what();
  }
  unfinished.finish();
  return simulator::fault.c_str();
}
