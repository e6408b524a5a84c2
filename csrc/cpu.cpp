#include "jobs.h"

namespace fastseg {

void run_on_cpu(const Job& job, [[maybe_unused]] int threads) {
  const auto each = [&](const auto& shared, int batch, int rows, int columns) {
#pragma omp parallel for num_threads(threads) schedule(static)
    for (int64_t row = 0; row < int64_t{batch} * rows; ++row) {
      // Byte stores may alias anything that is shared; a private copy's fields stay in registers.
      const auto pixel = shared;
      const int n = static_cast<int>(row / rows), y = static_cast<int>(row % rows);
      for (int x = 0; x < columns; ++x) pixel(n, y, x);
    }
  };
  std::visit([&](const auto& chosen) { dispatch(chosen, each); }, job);
}

}  // namespace fastseg
