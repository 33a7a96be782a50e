// How the multi-tensor kernels walk memory: a block takes a chunk, and a warp 256 elements at a
// time. A lane holds two runs of four elements, 128 apart, so fp32 accesses are 16 bytes wide and
// contiguous across the warp.
#pragma once
#include "dtypes.cuh"

constexpr int THREADS = 256;
constexpr int WARPS = THREADS / 32;
constexpr int CHUNK = 8192;  // cuaccum.tables.CHUNK
constexpr int PER_LANE = 8;
constexpr int TILE = 32 * PER_LANE;

struct Values {
  float x[PER_LANE];
};

__device__ __forceinline__ int lane() { return threadIdx.x % 32; }
__device__ __forceinline__ int warp() { return threadIdx.x / 32; }

template <class... Pointers>
__device__ __forceinline__ bool aligned(Pointers... pointers) {
  return (reinterpret_cast<u64>(pointers) | ...) % 16 == 0;
}

// Pointers read from a table are generic; this gets global loads and stores for them.
template <class T>
__device__ __forceinline__ T* element(const void* base, i64 index) {
  __builtin_assume(__isGlobal(base));
  return const_cast<T*>(static_cast<const T*>(base)) + index;
}

// In PTX, because the compiler merges the ends of two branches by splitting their stores in four.
template <bool LAST = false>
__device__ __forceinline__ void store16(void* target, uint4 bits) {
  if constexpr (LAST) return __stcs(static_cast<uint4*>(target), bits);
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};"
               :
               : "l"(__cvta_generic_to_global(target)), "r"(bits.x), "r"(bits.y), "r"(bits.z),
                 "r"(bits.w)
               : "memory");
}

template <bool LAST, class T>
__device__ __forceinline__ T load16(const T* source) {
  if constexpr (LAST) return __ldcs(source);
  else return *source;
}

// A full tile of 16-byte aligned arrays.
struct WholeTile {
  i64 start;

  // 16-bit data goes 16 bytes at a time too: of two neighbouring lanes, the even one moves the
  // first runs of both and the odd one the second runs, and they trade halves.
  __device__ __forceinline__ uint4* pair_run(const void* base) const {
    return reinterpret_cast<uint4*>(
        element<u16>(base, start + lane() / 2 * 8 + lane() % 2 * (TILE / 2)));
  }

  static __device__ __forceinline__ uint4 trade(uint4 bits) {
    const bool odd = lane() % 2;
    const u32 low = __shfl_xor_sync(WHOLE_WARP, odd ? bits.x : bits.z, 1);
    const u32 high = __shfl_xor_sync(WHOLE_WARP, odd ? bits.y : bits.w, 1);
    return odd ? uint4{low, high, bits.z, bits.w} : uint4{bits.x, bits.y, low, high};
  }

  __device__ __forceinline__ float4* own_runs(const void* base) const {
    return reinterpret_cast<float4*>(element<float>(base, start + 4 * lane()));
  }

  template <bool LAST = false>
  __device__ __forceinline__ Values load(const void* base, int dtype = FLOAT32) const {
    if (dtype == FLOAT32) {
      const float4 a = load16<LAST>(own_runs(base)), b = load16<LAST>(own_runs(base) + 32);
      return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
    }
    return unpack(load16<LAST>(pair_run(base)), dtype);
  }

  static __device__ __forceinline__ Values unpack(uint4 run, int dtype) {
    const uint4 bits = trade(run);
    const u32 words[] = {bits.x, bits.y, bits.z, bits.w};
    Values values;
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) values.x[i] = widen(words[i / 2] >> i % 2 * 16, dtype);
    return values;
  }

  template <bool LAST = false>
  __device__ __forceinline__ void store(void* base, const Values& values,
                                        int dtype = FLOAT32) const {
    const float* x = values.x;
    if (dtype == FLOAT32) {
      const auto bits = [&](int i) { return __float_as_uint(x[i]); };
      store16<LAST>(own_runs(base), {bits(0), bits(1), bits(2), bits(3)});
      store16<LAST>(own_runs(base) + 32, {bits(4), bits(5), bits(6), bits(7)});
      return;
    }
    const auto word = [&](int i) {
      return narrow(x[i], dtype) | u32(narrow(x[i + 1], dtype)) << 16;
    };
    store16<LAST>(pair_run(base), trade({word(0), word(2), word(4), word(6)}));
  }
};

// One whose data is not needed again, and so should be the first to leave the cache.
struct LastTile : WholeTile {
  __device__ __forceinline__ Values load(const void* base, int dtype = FLOAT32) const {
    return WholeTile::load<true>(base, dtype);
  }
  __device__ __forceinline__ void store(void* base, const Values& values,
                                        int dtype = FLOAT32) const {
    WholeTile::store<true>(base, values, dtype);
  }
};

// The end of an array, or any tile of an unaligned one. Missing elements load as zero. Lanes hold
// the elements that they would in a whole tile, so sums do not depend on alignment.
struct RaggedTile {
  i64 start;
  int count;

  static __device__ __forceinline__ int offset(int i) {
    return i / 4 * (TILE / 2) + 4 * lane() + i % 4;
  }

  __device__ __forceinline__ Values load(const void* base, int dtype = FLOAT32) const {
    Values values = {};
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) {
      if (offset(i) >= count) continue;
      values.x[i] = dtype == FLOAT32 ? element<float>(base, start)[offset(i)]
                                     : widen(element<u16>(base, start)[offset(i)], dtype);
    }
    return values;
  }

  __device__ __forceinline__ void store(void* base, const Values& values,
                                        int dtype = FLOAT32) const {
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) {
      if (offset(i) >= count) continue;
      if (dtype == FLOAT32) {
        element<float>(base, start)[offset(i)] = values.x[i];
      } else {
        element<u16>(base, start)[offset(i)] = narrow(values.x[i], dtype);
      }
    }
  }
};

template <bool HINTS>
__device__ __forceinline__ auto last_use(WholeTile tile) {
  if constexpr (HINTS) return LastTile{tile};
  else return tile;
}

template <bool HINTS>
__device__ __forceinline__ RaggedTile last_use(RaggedTile tile) {
  return tile;
}

struct Chunk {
  i64 start;
  int count;

  // Chunk number `index` of a table row with the fields `size` and `first_chunk`.
  template <class Row>
  __device__ __forceinline__ Chunk(const Row& row, int index)
      : start(i64(index - row.first_chunk) * CHUNK), count(min(row.size - start, i64(CHUNK))) {}

  // Calls body(tile) for this warp's tiles.
  template <class Body>
  __device__ __forceinline__ void for_each_tile(bool all_aligned, Body body) const {
    int done = warp() * TILE;
    if (all_aligned) {
#pragma unroll 1
      for (; done + TILE <= count; done += WARPS * TILE) body(WholeTile{start + done});
    }
#pragma unroll 1
    for (; done < count; done += WARPS * TILE) body(RaggedTile{start + done, count - done});
  }
};

// The nearest value that `dtype` can hold.
__device__ __forceinline__ float rounded(float value, int dtype) {
  return dtype == FLOAT32 ? value : widen(narrow(value, dtype), dtype);
}
