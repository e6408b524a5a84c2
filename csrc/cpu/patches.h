// How a convolution's work is cut: its pixels into patches, its channels into panels, and both into shares.
#pragma once

#include "vector.h"

namespace fastseg::cpu {
namespace {

// A patch along one axis: `count` sums that lie `step` apart, and the stored pixels that a pool makes of them.
struct Span {
  int first, count, step, first_pooled, pooled;
};

struct Patch {
  int n;
  Span rows, columns;

  int area() const { return rows.count * columns.count; }
};

struct Panel {
  int group, first, channels;  // `first` counts within the group
  int width;                   // in whole vectors
  int64_t before;              // the width of all earlier panels
};

FASTSEG_PIXEL bool pools(const Axis& axis) { return axis.pool.taps > 1 || axis.pool.stride > 1 || axis.pool.padding; }

// How many pieces cover `size` pixels, if each has `length` pixels that lie `step` apart.
FASTSEG_PIXEL int interleaved(int size, int length, int step) {
  return size / (length * step) * step + least(size % (length * step), step);
}

// A dilated convolution is a plain one on each sub-grid, so Winograd's patches interleave, unless they are pooled.
struct Cuts {
  const Axis& axis;
  int step, pooled;

  int count() const {
    if (pools(axis)) return parts(pooled, axis.patch);
    return interleaved(axis.size, axis.patch, step);
  }
  int longest() const { return least((axis.patch - 1) * axis.pool.stride + axis.pool.taps, axis.size); }

  Span operator[](int i) const {
    if (!pools(axis)) {
      const int first = i / step * step * axis.patch + i % step;
      return {first, least(axis.patch, parts(axis.size - first, step)), step, 0, 0};
    }
    const int first = i * axis.patch, count = least(axis.patch, pooled - first);
    const int start = first * axis.pool.stride - axis.pool.padding;
    const int end = least(start + (count - 1) * axis.pool.stride + axis.pool.taps, axis.size);
    return {most(start, 0), end - most(start, 0), 1, first, count};
  }
};

struct Layout {
  const Convolution& job;
  Cuts rows, columns;
  int down, across, patches, blocks, panels_in_group, panels, ranges;

  explicit Layout(const Convolution& job)
      : job(job),
        rows{job.rows, job.method == Method::winograd && !pools(job.rows) ? job.terms[0].down.dilation : 1,
             job.result.out.height},
        columns{job.columns, job.method == Method::winograd && !pools(job.rows) ? job.terms[0].across.dilation : 1,
                job.result.out.width},
        down(rows.count()),
        across(columns.count()),
        patches(job.result.out.batch * down * across),
        blocks(parts(patches, job.share.patches)),
        panels_in_group(parts(job.filters.channels, kPanel)),
        panels(job.filters.groups * panels_in_group),
        ranges(parts(panels, job.share.panels)) {}

  int shares() const { return blocks * ranges; }
  int first_panel(int share) const { return share % ranges * job.share.panels; }
  int end_panel(int share) const { return least(first_panel(share) + job.share.panels, panels); }

  // Lists a share's patches, and returns their number. A share past the last has none.
  int list(int share, Patch* into) const {
    const int first = share / ranges * job.share.patches, count = most(least(job.share.patches, patches - first), 0);
    for (int i = 0; i < count; ++i) {
      const int index = first + i, row = index / across;
      into[i] = {row / down, rows[row % down], columns[index % across]};
    }
    return count;
  }

  Panel panel(int index) const {
    const int group = index / panels_in_group, first = index % panels_in_group * kPanel;
    const int channels = least(kPanel, job.filters.channels - first);
    return {group, first, channels, whole(channels, kLanes),
            int64_t{group} * whole(job.filters.channels, kLanes) + first};
  }
};

}  // namespace
}  // namespace fastseg::cpu
