// Compact masters and states. cuaccum/optim/codings.py explains them; cpu/compact.py is the twin.
#pragma once
#include "step.cuh"

constexpr int BLOCK = 64;  // these are cuaccum.tables'
constexpr float LEAST_ROOT = 255 * 0x1p-31f, LARGEST_ROOT = 0x1p31f;
constexpr float LEAST_RATIO = 127 * 0x1p-60f, LARGEST_RATIO = 0x1p30f;
constexpr float SPIKE = 16.0f, MOST_SPIKES = 4.0f;

__device__ __forceinline__ float clamped(float x, float low, float high) {
  return fminf(fmaxf(x, low), high);
}

// 32 random bits for element i of this lane's tile.
template <class Tile>
__device__ __forceinline__ u32 noise(Tile tile, const Segment& segment, u32 seed, int i) {
  u32 x = u32(segment.start + tile.start) + RaggedTile::offset(i) + seed;
  x = (x ^ x >> 16) * 0x7feb352du;
  x = (x ^ x >> 15) * 0x846ca68bu;
  return x ^ x >> 16;
}

// A remainder is loaded as if it were bf16, into the upper half.
__device__ __forceinline__ float joined(float weight, float remainder) {
  const u32 bits = __float_as_uint(weight);
  const bool ordinary = (bits & 0x7fffffffu) - 1 < 0x7f7fffffu;  // not zero, infinite or NaN
  return __uint_as_float(bits + (ordinary ? __float_as_int(remainder) >> 16 : 0));
}

__device__ __forceinline__ float remainder_of(float master) {
  const int rest = __float_as_uint(master) - __float_as_uint(rounded(master, BFLOAT16));
  return __uint_as_float(u32(min(max(rest, -32767), 32767)) << 16);
}

__device__ __forceinline__ float randomly_bf16(float value, u32 bits) {
  const u32 sum = __float_as_uint(value) + (bits & 0xffff);
  return __uint_as_float(value == value ? sum & 0xffff0000u : 0x7fc00000u);
}

__device__ __forceinline__ void store_upper_halves(WholeTile tile, void* base, const Values& v) {
  const auto word = [&](int i) {
    return __float_as_uint(v.x[i]) >> 16 | (__float_as_uint(v.x[i + 1]) & 0xffff0000u);
  };
  store16(tile.pair_run(base), tile.trade({word(0), word(2), word(4), word(6)}));
}

__device__ __forceinline__ void store_upper_halves(RaggedTile tile, void* base, const Values& v) {
#pragma unroll
  for (int i = 0; i < PER_LANE; ++i) {
    if (tile.offset(i) >= tile.count) continue;
    element<u16>(base, tile.start)[tile.offset(i)] = __float_as_uint(v.x[i]) >> 16;
  }
}

// A lane's run of four elements is a sixteenth of a block. Memory is padded to whole blocks.
struct Run {
  i64 start;
  int count;
  bool exists = count > 0;

  __device__ __forceinline__ Run(WholeTile tile, int run)
      : start(tile.start + RaggedTile::offset(4 * run)), count(4) {}
  __device__ __forceinline__ Run(RaggedTile tile, int run)
      : start(tile.start + tile.offset(4 * run)), count(tile.count - tile.offset(4 * run)) {}

  __device__ __forceinline__ u32* codes(const void* base) const {
    return element<u32>(base, start / 4);
  }

  __device__ __forceinline__ bool leads() const { return exists && lane() % 16 == 0; }

  __device__ __forceinline__ float2 scales(const Segment& segment) const {
    const float2 own = leads() ? *element<float2>(segment.scales, start / BLOCK) : float2{};
    return {__shfl_sync(WHOLE_WARP, own.x, lane() & 16),
            __shfl_sync(WHOLE_WARP, own.y, lane() & 16)};
  }
};

template <class Combine>
__device__ __forceinline__ float over_block(float value, Combine combine) {
#pragma unroll
  for (int distance = 8; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(WHOLE_WARP, value, distance));
  }
  return value;
}

// Of f(0) to f(3) in each of the block's lanes.
template <class F>
__device__ __forceinline__ float block_max(F f) {
  const float own = fmaxf(fmaxf(f(0), f(1)), fmaxf(f(2), f(3)));
  return over_block(own, [](float a, float b) { return fmaxf(a, b); });
}

__device__ __forceinline__ float scale_for(float top, float most) {
  return __uint_as_float(__float_as_uint(top / most) + 8 & ~15u);
}

// The largest gets the last code exactly, or a round trip could not find the scale again.
__device__ __forceinline__ float code_for(float x, float top, float inverse, float most, u32 bits) {
  const float code = floorf(x * inverse + (bits & 0xffff) * 0x1p-16f);
  return x >= top ? most : x <= -top ? -most : clamped(code, -most, most);
}

// The root that takes the last code. A few sudden spikes are clipped, lest they drown the rest.
__device__ __forceinline__ float top_root(const float (&roots)[4], float before) {
  float top = block_max([&](int i) { return roots[i]; });
  if (__ballot_sync(WHOLE_WARP, top > SPIKE * before)) {
    const auto is_spike = [&](int i) { return float(SPIKE * roots[i] >= top); };
    const float rest = block_max([&](int i) { return is_spike(i) ? 0.0f : roots[i]; });
    const float spikes = over_block(is_spike(0) + is_spike(1) + is_spike(2) + is_spike(3),
                                    [](float a, float b) { return a + b; });
    if (spikes <= MOST_SPIKES && rest > 0) top = fminf(top, SPIKE * fmaxf(rest, before));
  }
  return clamped(top, LEAST_ROOT, LARGEST_ROOT);
}

// With SQUARED, the second moment is the fourth power of its root, and otherwise the square.
template <bool HAS_MOMENTUM, bool SQUARED>
struct Blocks {
  float before[2];  // each run's top root, as loaded

  static __device__ __forceinline__ float* seconds(const Segment& segment) {
    return HAS_MOMENTUM ? segment.state2 : segment.state1;
  }

  template <class Tile>
  __device__ __forceinline__ void load(Tile tile, const Segment& segment, Values& m, Values& v) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const Run run(tile, r);
      const u32 roots = run.exists ? *run.codes(seconds(segment)) : 0;
      const u32 ratios = run.exists && HAS_MOMENTUM ? *run.codes(segment.state1) : 0;
      const float2 scales = run.scales(segment);
      before[r] = fmaxf(255 * scales.x, LEAST_ROOT);  // a fresh block acts as one of zeros
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float root = (roots >> 8 * i & 255) * scales.x, size = root * root;
        v.x[4 * r + i] = SQUARED ? size * size : size;
        m.x[4 * r + i] = (int(ratios << 24 - 8 * i) >> 24) * scales.y * size;
      }
    }
  }

  // Leaves m and v as a load would find them.
  template <class Tile>
  __device__ __forceinline__ void store(Tile tile, const Segment& segment, u32 seed, Values& ms,
                                        Values& vs) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const Run run(tile, r);
      float *m = ms.x + 4 * r, *v = vs.x + 4 * r, roots[4], sizes[4], ratios[4];
      u32 bits[4], root_codes = 0, ratio_codes = 0;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        roots[i] = i < run.count ? fmaxf(sqrtf(SQUARED ? sqrtf(v[i]) : v[i]), 0.0f) : 0.0f;
      }
      const float top = top_root(roots, before[r]);
      float2 scales = {scale_for(top, 255), 0.0f};
      float inverse = 1 / scales.x;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        bits[i] = noise(tile, segment, seed, 4 * r + i);
        const float code =
            fmaxf(code_for(roots[i], top, inverse, 255, bits[i]), float(roots[i] > 0));
        const float root = code * scales.x, unclipped = roots[i] > top ? roots[i] : root;
        root_codes |= u32(code) << 8 * i;
        sizes[i] = root * root;
        v[i] = SQUARED ? sizes[i] * sizes[i] : sizes[i];
        ratios[i] = code > 0 ? m[i] / (unclipped * unclipped) : 0.0f;
        if (ratios[i] != ratios[i]) ratios[i] = 0.0f;
      }
      if (HAS_MOMENTUM) {
        const float largest = block_max([&](int i) { return fabsf(ratios[i]); });
        const float top_ratio = clamped(largest, LEAST_RATIO, LARGEST_RATIO);
        scales.y = scale_for(top_ratio, 127);
        inverse = 1 / scales.y;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float code = code_for(ratios[i], top_ratio, inverse, 127, bits[i] >> 16);
          ratio_codes |= (int(code) & 255) << 8 * i;
          m[i] = code * scales.y * sizes[i];
        }
        if (run.exists) *run.codes(segment.state1) = ratio_codes;
      }
      if (run.exists) *run.codes(seconds(segment)) = root_codes;
      if (run.leads()) *element<float2>(segment.scales, run.start / BLOCK) = scales;
    }
  }
};
