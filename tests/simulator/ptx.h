// csrc/hopper/ptx.h on a CPU, after NVIDIA's PTX manual.
//
// Whatever is asynchronous is as awkward as it may be. A load poisons its target at once and lands late. A
// product or a store reads at the last moment, and its operands must be as they were when it was issued.
#pragma once

#include <algorithm>
#include <deque>
#include <map>

#include "hopper/job.h"
#include "threads.h"

#define FASTSEG_DEVICE inline
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define threadIdx (simulator::Index{unsigned(simulator::current % simulator::threads)})
#define blockIdx (simulator::Index{unsigned(simulator::first_block + simulator::rank())})
#define gridDim (simulator::Index{unsigned(simulator::grid)})

struct float2 {
  float x, y;
};

namespace simulator {

using fastseg::hopper::Boxes;
using fastseg::hopper::Words;
using Bytes = std::vector<uint8_t>;
constexpr uint32_t kFirstAddress = 1024, kSpareBytes = 1 << 16;

struct Index {
  unsigned x;
};

struct Barrier {
  int arrivals = 0, missing = 0, bytes = 0, phase = 0;

  void change(int arrived, int more_bytes) {
    require(arrivals > 0 && missing >= arrived, "a barrier is not initialised, or has too many arrivals");
    missing -= arrived, bytes += more_bytes;
    if (!missing && !bytes) missing = arrivals, ++phase;
  }
};

struct Product {
  uint64_t a, b;
  int columns, batch;
  bool int8;
  Bytes operands;
  void* sums[128];
};

struct Copy {
  int rank, thread;
  uint32_t address, barrier;
  Boxes boxes;
  std::array<int, 4> corner;
  Bytes at_issue;
};

struct Block {
  Bytes memory;
  std::map<uint32_t, Barrier> barriers;
  Meeting all;
  struct {
    Meeting named, products;
    std::deque<Product> pending;
    int retired = 0;
  } groups[2];
  struct {
    Meeting meeting;
    float values[32];
    uint8_t* rows[32];
  } warps[10];
  struct {
    int products = 0, batches = 0, cluster_generation = 0;
    bool unfenced = false;
  } threads[320];
};

inline int grid, threads, first_block, shared_bytes, previous_kernel_done;
inline std::function<void()> end_previous_kernel;
inline std::deque<Block> blocks;
inline Meeting cluster;
inline std::vector<Copy> loads, stores;

inline int rank() { return current / threads; }
inline Block& block() { return blocks[rank()]; }
inline auto& thread() { return block().threads[threadIdx.x]; }
inline auto& warp() { return block().warps[threadIdx.x / 32]; }

inline uint8_t* shared(int of_rank, uint32_t address) {
  const uint32_t offset = (address & 0xffffff) - kFirstAddress;
  require(offset < uint32_t(shared_bytes) && address % 8 == 0, "an address is outside shared memory, or unaligned");
  return blocks[of_rank].memory.data() + std::min(offset, uint32_t(shared_bytes));
}

inline Barrier& barrier_at(uint32_t address) {
  require(int(address >> 24) == rank(), "a barrier is another block's");
  return shared(rank(), address), block().barriers[address];
}

inline uint32_t swizzled(uint32_t address) { return address ^ (address >> 7 & 7) << 4; }

// `each(in shared memory, in the tensor, how many of the 16 bytes the tensor has)`
template <class Each>
int each_vector(const Copy& copy, Each each) {
  const Boxes& b = copy.boxes;
  const int size = b.item_bytes(), vector = 16 / size;
  require(copy.address % 1024 == 0 && copy.corner[0] % vector == 0, "a box is unaligned");
  uint32_t address = copy.address;
  for (int64_t n = copy.corner[3]; n < copy.corner[3] + int(b.box[3]); n += b.steps[3])
    for (int64_t y = copy.corner[2]; y < copy.corner[2] + int(b.box[2]); y += b.steps[2])
      for (int64_t x = copy.corner[1]; x < copy.corner[1] + int(b.box[1]); x += b.steps[1])
        for (int64_t c = copy.corner[0]; c < copy.corner[0] + 8 * vector; c += vector, address += 16) {
          const bool inside = uint64_t(n) < b.sides[3] && uint64_t(y) < b.sides[2] && uint64_t(x) < b.sides[1];
          const uintptr_t at = b.data + n * b.strides[2] + y * b.strides[1] + x * b.strides[0] + size * c;
          const int bytes = inside ? size * std::clamp<int64_t>(b.sides[0] - c, 0, vector) : 0;
          each(shared(copy.rank, swizzled(address)), reinterpret_cast<uint8_t*>(at), bytes);
        }
  return address - copy.address;
}

inline Bytes contents(const Copy& copy) {
  Bytes all;
  each_vector(copy, [&](uint8_t* line, uint8_t*, int bytes) { all.insert(all.end(), line, line + bytes); });
  return all;
}

inline bool land_a_load(bool must) {
  if (loads.empty() || !(must || dice() % 4 == 0)) return false;
  std::swap(loads[dice() % loads.size()], loads.back());
  const Copy& copy = loads.back();
  const int size = each_vector(copy, [](uint8_t* to, uint8_t* from, int bytes) {
    std::memset(to, 0, 16);
    if (bytes) std::memcpy(to, from, bytes);
  });
  blocks[copy.rank].barriers[copy.barrier].change(0, -size);
  loads.pop_back();
  return true;
}

// The rows of A, then those of B, 32 bytes each.
inline Bytes operands_of(const Product& product) {
  Bytes values((64 + product.columns) * 32);
  for (int i = 0; i < 64 + product.columns; ++i) {
    const uint64_t matrix = i < 64 ? product.a : product.b;
    require((matrix & ~0x3fff00003fffull) == (1ull << 62 | 1 << 16), "a matrix descriptor has stray bits");
    const int row = i < 64 ? i : i - 64;
    const uint32_t address = (matrix & 0x3fff) * 16 + row / 8 * (matrix >> 32 & 0x3fff) * 16 + row % 8 * 128;
    for (int half = 0; half < 2; ++half)
      std::memcpy(&values[32 * i + 16 * half], shared(rank(), swizzled(address + 16 * half)), 16);
  }
  return values;
}

template <class Item, class Sum>
void multiply(const Product& product) {
  constexpr int kDepth = 32 / sizeof(Item);
  const Item* in = reinterpret_cast<const Item*>(product.operands.data());
  static float b[kDepth][256];  // which is exact for one product of INT8
  for (int i = 0; i < product.columns * kDepth; ++i) b[i % kDepth][i / kDepth] = in[64 * kDepth + i];
  for (int row = 0; row < 64; ++row)
    for (int first = 0; first < product.columns; first += 32) {
      float sum[32] = {};
      for (int k = 0; k < kDepth; ++k)
        for (int i = 0; i < 32; ++i) sum[i] += float(in[kDepth * row + k]) * b[k][first + i];
      for (int i = 0; i < 32; ++i) {
        Sum* sums = static_cast<Sum*>(product.sums[row / 16 * 32 + row % 8 * 4 + i % 8 / 2]);
        sums[(first + i) / 8 * 4 + row % 16 / 8 * 2 + i % 2] += Sum(sum[i]);
      }
    }
}

inline void retire(const Product& product) {
  require(operands_of(product) == product.operands, "a product's operands changed under it");
  product.int8 ? multiply<int8_t, int>(product) : multiply<_Float16, float>(product);
}

// The previous kernel ends only when nothing else can happen.
inline bool next_event(bool must) {
  if (land_a_load(must)) return true;
  if (!must || previous_kernel_done) return false;
  end_previous_kernel();
  return previous_kernel_done = 1;
}

template <class Move>
void move_fragment(uint32_t address, Move move) {
  require(address % 16 == 0, "a matrix row is unaligned");
  const int lane = threadIdx.x % 32;
  warp().rows[lane] = shared(rank(), address);
  warp().meeting.attend(32);
  for (int m = 0; m < 4; ++m) move(m, warp().rows[8 * m + lane / 4] + 4 * (lane % 4));
  warp().meeting.attend(32);
}

}  // namespace simulator

namespace fastseg::hopper {

using simulator::require;
using TensorMap = Boxes;

inline TensorMap tensor_map(const Boxes& b) {
  bool valid = b.data % 16 == 0 && (b.box[0] == 64 || b.box[0] == 128) && b.steps[0] == 1;
  for (int i = 0; i < 4; ++i)
    valid &= b.sides[i] - 1 < 1ull << 32 && b.box[i] - 1 < 256 && b.steps[i] - 1 < 8;
  for (int i = 0; i < 3; ++i)
    valid &= b.strides[i] % 16 == 0 && b.strides[i] < 1ull << 40 && (!i || b.strides[i] % b.strides[i - 1] == 0);
  if (!valid) throw std::runtime_error("the driver refused a tensor map");
  return b;
}

template <class Params>
void start(void (*kernel)(Params), const Params& params, int count, int size, int bytes, int ranks, uintptr_t) {
  using namespace simulator;
  if (count < 1 || count % ranks || ranks > 8 || bytes > 227 * 1024) throw std::runtime_error("invalid launch");
  grid = count, threads = size, shared_bytes = bytes, previous_kernel_done = 0;
  for (first_block = 0; first_block < grid; first_block += ranks) {
    blocks.clear(), blocks.resize(ranks), loads.clear(), stores.clear(), cluster = {};
    for (Block& each : blocks) each.memory.assign(bytes + kSpareBytes, 0xff);
    run_threads(ranks * size, [&] { kernel(params); }, next_event);
    require(previous_kernel_done, "a block ended without waiting for the previous kernel");
    require(loads.empty() && stores.empty(), "a block ended during a copy");
    for (Block& each : blocks)
      require(std::count(each.memory.begin() + bytes, each.memory.end(), 0xff) == kSpareBytes,
              "a write is outside shared memory");
    if (!fault.empty()) throw std::runtime_error(fault);
  }
}

inline uint8_t* shared_memory() { return simulator::block().memory.data(); }
inline uint32_t shared_address(const void* pointer) {
  return simulator::rank() << 24 | (simulator::kFirstAddress + (static_cast<const uint8_t*>(pointer) - shared_memory()));
}

inline void wait_for_previous_kernel() { simulator::sleep_while(simulator::previous_kernel_done, 0); }
inline void let_next_kernel_start() {}

inline int warp_index() { return threadIdx.x / 32; }
inline void sync_warp() { simulator::warp().meeting.attend(32); }
inline float from_lane_xor(float value, int mask) {
  simulator::warp().values[threadIdx.x % 32] = value;
  sync_warp();
  value = simulator::warp().values[threadIdx.x % 32 ^ mask];
  return sync_warp(), value;
}
inline void sync_group(int group) { simulator::block().groups[group].named.attend(128); }
inline void sync_block() { simulator::block().all.attend(simulator::threads); }
inline void arrive_in_cluster() {
  simulator::thread().cluster_generation = simulator::cluster.arrive(simulator::fibres.size(), [] {});
}
inline void arrive_in_cluster_with_no_writes() { arrive_in_cluster(); }
inline void wait_for_cluster() {
  simulator::sleep_while(simulator::cluster.generation, simulator::thread().cluster_generation);
}
inline const float* in_block_of_rank(const float* own, int rank) {
  require(!simulator::fibres.at(rank * simulator::threads).done, "a block has ended while another reads it");
  return reinterpret_cast<const float*>(simulator::shared(rank, shared_address(own)));
}

inline void init_barrier(uint32_t barrier, int arrivals) { simulator::barrier_at(barrier) = {arrivals, arrivals}; }
inline void arrive(uint32_t barrier) { simulator::barrier_at(barrier).change(1, 0); }
inline void arrive_expecting(uint32_t barrier, int bytes) { simulator::barrier_at(barrier).change(1, bytes); }
inline void wait(uint32_t barrier, int parity) {
  const int& phase = simulator::barrier_at(barrier).phase;
  while (phase % 2 == parity) simulator::sleep_while(phase, phase);
}

inline void prefetch(const TensorMap& map) { require(map.data, "a tensor map is empty"); }
inline void show_writes_to_tma() { simulator::thread().unfenced = false; }
inline void load_box(uint32_t to, const TensorMap& map, uint32_t barrier, int c, int x, int y, int n) {
  simulator::Copy copy{simulator::rank(), simulator::current, to, barrier, map, {c, x, y, n}};
  simulator::each_vector(copy, [](uint8_t* line, uint8_t*, int) { std::memset(line, 0xff, 16); });
  simulator::loads.push_back(copy);
}
inline void store_box(uint32_t from, const TensorMap& map, int c, int x, int y, int n) {
  for (int i = 0; i < 128; ++i)
    require(!simulator::block().threads[threadIdx.x / 128 * 128 + i].unfenced, "TMA reads writes that had no fence");
  require(simulator::previous_kernel_done && x >= 0 && y >= 0, "a store is too early, or starts outside");
  simulator::Copy copy{simulator::rank(), simulator::current, from, 0, map, {c, x, y, n}};
  copy.at_issue = contents(copy);
  simulator::stores.push_back(copy);
}
inline void commit_stores() {}
inline void wait_until_stores_have_read() {
  auto& all = simulator::stores;
  const auto own = std::partition(all.begin(), all.end(), [](auto& copy) { return copy.thread != simulator::current; });
  for (auto copy = own; copy != all.end(); ++copy) {
    require(contents(*copy) == copy->at_issue, "a store's source changed under it");
    each_vector(*copy, [](uint8_t* from, uint8_t* to, int bytes) { std::copy_n(from, bytes, to); });
  }
  all.erase(own, all.end());
}

inline void begin_products() {}
inline void commit_products() { ++simulator::thread().batches; }
template <class Sum>
void pin(Sum&) {}
template <class Sum, int Sums>
void multiply_add(Sum (&d)[Sums], uint64_t a, uint64_t b) {
  auto& group = simulator::block().groups[threadIdx.x / 128];
  const size_t index = simulator::thread().products++ - group.retired;
  if (index == group.pending.size()) {
    group.pending.push_back({a, b, 2 * Sums, simulator::thread().batches, std::is_same_v<Sum, int>});
    group.pending.back().operands = operands_of(group.pending.back());
  }
  simulator::Product& product = group.pending[index];
  require(product.a == a && product.b == b, "a warpgroup's threads disagree on a product");
  product.sums[threadIdx.x % 128] = d;
}
template <int Pending>
void wait_for_products() {
  auto& group = simulator::block().groups[threadIdx.x / 128];
  group.products.attend(128, [&] {
    for (; !group.pending.empty() && group.pending[0].batch < simulator::thread().batches - Pending; ++group.retired)
      retire(group.pending[0]), group.pending.pop_front();
  });
}

inline Words load_fragment(uint32_t address) {
  Words words;
  simulator::move_fragment(address, [&](int m, uint8_t* pair) { std::memcpy(&words.lane[m], pair, 4); });
  return words;
}
inline void store_fragment(uint32_t address, const Words& words) {
  simulator::move_fragment(address, [&](int m, uint8_t* pair) { std::memcpy(pair, &words.lane[m], 4); });
  simulator::thread().unfenced = true;
}

inline float saturated(float value) { return value > 0 ? std::min(value, 1.0f) : 0; }
inline float reciprocal(float value) { return 1 / value; }
inline uint32_t bits_of(float value) { return __builtin_bit_cast(uint32_t, value); }
inline float with_bits(uint32_t bits) { return __builtin_bit_cast(float, bits); }

inline uint16_t low_bytes(uint32_t first, uint32_t second) { return (first & 0xff) | second << 8; }
inline uint32_t larger_bytes(uint32_t a, uint32_t b) {
  uint32_t all = 0;
  for (int shift = 0; shift < 32; shift += 8) all |= uint8_t(std::max<int8_t>(a >> shift, b >> shift)) << shift;
  return all;
}

inline uint32_t narrow(float first, float second) {
  const _Float16 pair[] = {_Float16(first), _Float16(second)};
  uint32_t both;
  return std::memcpy(&both, pair, 4), both;
}
inline float2 widen(uint32_t both) {
  _Float16 pair[2];
  return std::memcpy(pair, &both, 4), float2{float(pair[0]), float(pair[1])};
}
inline uint32_t magnitudes(uint32_t both) { return both & 0x7fff7fff; }
inline uint32_t larger(uint32_t a, uint32_t b) {
  const auto of = [](float p, float q) { return p != p || q != q ? NAN : std::max(p, q); };
  return narrow(of(widen(a).x, widen(b).x), of(widen(a).y, widen(b).y));
}

}  // namespace fastseg::hopper
