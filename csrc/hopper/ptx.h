// Every Hopper instruction and driver call that the convolution uses. The other headers here are plain C++
// on top of these, so that tests/simulator can run them on a CPU.
#pragma once

#include <cuda.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "../launch.h"
#include "job.h"

#define FASTSEG_DEVICE __device__ __forceinline__

namespace fastseg::hopper {

using TensorMap = CUtensorMap;

// Boxes land in lines of 128 bytes, swizzled. What lies outside the tensor reads as zero and is not written.
inline TensorMap tensor_map(const Boxes& b) {
  static const auto encode = [] {
    void* found = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &found, 12000, cudaEnableDefault));
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(found);
  }();
  const auto type = b.item_bytes() == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_FLOAT16;
  TensorMap map;
  if (!encode ||
      encode(&map, type, 4, reinterpret_cast<void*>(b.data), b.sides.data(),
             b.strides.data(), b.box.data(), b.steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
             CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE))
    throw std::runtime_error("the driver refused a tensor map");
  return map;
}

template <class Params>
void start(void (*kernel)(Params), const Params& params, int blocks, int threads, int shared_bytes, int cluster,
           uintptr_t stream) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, 227 * 1024));
  launch(kernel, {dim3(blocks), dim3(threads), shared_bytes, cluster}, {stream, true}, params);
}

FASTSEG_DEVICE uint8_t* shared_memory() {
  extern __shared__ __align__(1024) uint8_t memory[];
  return memory;
}
FASTSEG_DEVICE uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Warps, warpgroups and clusters

FASTSEG_DEVICE int warp_index() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }  // known to be uniform
FASTSEG_DEVICE float from_lane_xor(float value, int mask) { return __shfl_xor_sync(~0u, value, mask); }
FASTSEG_DEVICE void sync_warp() { __syncwarp(); }
FASTSEG_DEVICE void sync_group(int group) {
  if (group) asm volatile("bar.sync 2, 128;" ::: "memory");
  else asm volatile("bar.sync 1, 128;" ::: "memory");
}
FASTSEG_DEVICE void sync_block() { __syncthreads(); }
FASTSEG_DEVICE void arrive_in_cluster() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }
FASTSEG_DEVICE void arrive_in_cluster_with_no_writes() {
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}
FASTSEG_DEVICE void wait_for_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
FASTSEG_DEVICE const float* in_block_of_rank(const float* own, int rank) {
  const float* mapped;
  asm("mapa.u64 %0, %1, %2;" : "=l"(mapped) : "l"(own), "r"(rank));
  return mapped;
}

// Barriers in shared memory

FASTSEG_DEVICE void init_barrier(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals));
}
FASTSEG_DEVICE void arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}
FASTSEG_DEVICE void arrive_expecting(uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}
FASTSEG_DEVICE void wait(uint32_t barrier, int phase) {
  asm volatile("{.reg .pred p; W: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra W;}" ::"r"(barrier),
               "r"(phase)
               : "memory");
}

// TMA

FASTSEG_DEVICE void prefetch(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }
FASTSEG_DEVICE void show_writes_to_tma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
FASTSEG_DEVICE void load_box(uint32_t to, const TensorMap& map, uint32_t barrier, int c, int x, int y, int n) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5, %6}], [%2];" ::
          "r"(to), "l"(&map), "r"(barrier), "r"(c), "r"(x), "r"(y), "r"(n)
      : "memory");
}
FASTSEG_DEVICE void store_box(uint32_t from, const TensorMap& map, int c, int x, int y, int n) {
  asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%1, {%2, %3, %4, %5}], [%0];" ::"r"(from),
               "l"(&map), "r"(c), "r"(x), "r"(y), "r"(n)
               : "memory");
}
FASTSEG_DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
FASTSEG_DEVICE void wait_until_stores_have_read() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// Tensor cores

FASTSEG_DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
FASTSEG_DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int Pending>
FASTSEG_DEVICE void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}
// Keeps the compiler from moving a write of a sum below the products, or a read above their wait.
FASTSEG_DEVICE void pin(float& sum) { asm volatile("" : "+f"(sum)::"memory"); }
FASTSEG_DEVICE void pin(int& sum) { asm volatile("" : "+r"(sum)::"memory"); }

#define FASTSEG_SUMS_4(r, i) r(d[i]), r(d[i + 1]), r(d[i + 2]), r(d[i + 3])
#define FASTSEG_SUMS_8(r, i) FASTSEG_SUMS_4(r, i), FASTSEG_SUMS_4(r, i + 4)
#define FASTSEG_SUMS_16(r, i) FASTSEG_SUMS_8(r, i), FASTSEG_SUMS_8(r, i + 8)
#define FASTSEG_SUMS_32(r, i) FASTSEG_SUMS_16(r, i), FASTSEG_SUMS_16(r, i + 16)
#define FASTSEG_SUMS_64(r, i) FASTSEG_SUMS_32(r, i), FASTSEG_SUMS_32(r, i + 32)
#define FASTSEG_SUMS_128(r, i) FASTSEG_SUMS_64(r, i), FASTSEG_SUMS_64(r, i + 64)
#define FASTSEG_TEN(t) \
  "%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9,"
#define FASTSEG_THIRTY FASTSEG_TEN() FASTSEG_TEN(1) FASTSEG_TEN(2)
#define FASTSEG_SIXTY FASTSEG_THIRTY FASTSEG_TEN(3) FASTSEG_TEN(4) FASTSEG_TEN(5)
#define FASTSEG_PRODUCT(SUM, REGISTER, SUMS, FORM)                                            \
  FASTSEG_DEVICE void multiply_add(SUM(&d)[SUMS], uint64_t a, uint64_t b) {                   \
    asm volatile("{.reg .pred p; setp.ne.b32 p, 1, 0; wgmma.mma_async.sync.aligned." FORM ";}" \
                 : FASTSEG_SUMS_##SUMS(REGISTER, 0)                                           \
                 : "l"(a), "l"(b));                                                           \
  }
#define FASTSEG_MULTIPLY(N, SUMS, NAMES, MATRICES)                                                            \
  FASTSEG_PRODUCT(float, "+f", SUMS, "m64n" #N "k16.f32.f16.f16 {" NAMES "}, " MATRICES ", p, 1, 1, 0, 0") \
  FASTSEG_PRODUCT(int, "+r", SUMS, "m64n" #N "k32.s32.s8.s8 {" NAMES "}, " MATRICES ", p")

// d += a [64 x K] times b [N x K] transposed. K is 32 bytes: of FP16 for float sums, or of INT8.
FASTSEG_MULTIPLY(32, 16, FASTSEG_TEN() "%10,%11,%12,%13,%14,%15", "%16, %17")
FASTSEG_MULTIPLY(64, 32, FASTSEG_THIRTY "%30,%31", "%32, %33")
FASTSEG_MULTIPLY(128, 64, FASTSEG_SIXTY "%60,%61,%62,%63", "%64, %65")
FASTSEG_MULTIPLY(256, 128,
                 FASTSEG_SIXTY FASTSEG_TEN(6) FASTSEG_TEN(7) FASTSEG_TEN(8) FASTSEG_TEN(9) FASTSEG_TEN(10)
                     FASTSEG_TEN(11) "%120,%121,%122,%123,%124,%125,%126,%127",
                 "%128, %129")

// A warp moves four 8 x 8 matrices of FP16. Lane l gives the address of row l % 8 of matrix l / 8, and its word
// m is the values 2 (l % 4) and 2 (l % 4) + 1 of row l / 4 of matrix m.

FASTSEG_DEVICE Words load_fragment(uint32_t address) {
  Words w;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(w.lane[0]), "=r"(w.lane[1]), "=r"(w.lane[2]), "=r"(w.lane[3])
               : "r"(address)
               : "memory");
  return w;
}
FASTSEG_DEVICE void store_fragment(uint32_t address, const Words& w) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(w.lane[0]),
               "r"(w.lane[1]), "r"(w.lane[2]), "r"(w.lane[3])
               : "memory");
}

// One instruction each

FASTSEG_DEVICE float saturated(float value) { return __saturatef(value); }  // to [0, 1], and NaN to 0
FASTSEG_DEVICE float reciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}
FASTSEG_DEVICE uint32_t bits_of(float value) { return __float_as_uint(value); }
FASTSEG_DEVICE float with_bits(uint32_t bits) { return __uint_as_float(bits); }

// INT8 values in one word, the first in its low byte

FASTSEG_DEVICE uint16_t low_bytes(uint32_t first, uint32_t second) { return __byte_perm(first, second, 0x40); }
FASTSEG_DEVICE uint32_t larger_bytes(uint32_t a, uint32_t b) { return __vmaxs4(a, b); }

// Two FP16 values in one word, the first in its low half

FASTSEG_DEVICE uint32_t narrow(float first, float second) {
  uint32_t both;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(second), "f"(first));
  return both;
}
FASTSEG_DEVICE float2 widen(uint32_t both) { return __half22float2(reinterpret_cast<const __half2&>(both)); }
FASTSEG_DEVICE uint32_t magnitudes(uint32_t both) {
  asm("abs.f16x2 %0, %0;" : "+r"(both));
  return both;
}
FASTSEG_DEVICE uint32_t larger(uint32_t a, uint32_t b) {  // or NaN
  uint32_t both;
  asm("max.NaN.f16x2 %0, %1, %2;" : "=r"(both) : "r"(a), "r"(b));
  return both;
}

}  // namespace fastseg::hopper
