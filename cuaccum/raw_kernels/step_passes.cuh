// One update rule's passes over a chunk. The macros RULE, STATES, PROBE and SQUARES are from its
// record, and REMAINDER and STATE_BYTES give its formats. With HINTS, what the step will not read
// again is the first to leave the cache.
#pragma once
#include "compact.cuh"
#include "rules.cuh"
#include "sums.cuh"

enum Probe { NOTHING, GRADIENT, DESCENT };  // cuaccum.rules.Probe

// To probe its descent a rule must advance first, and then the update needs no gradient.
constexpr bool ADVANCES_IN_PROBE = PROBE == DESCENT;
constexpr bool LAYERWISE = PROBE != NOTHING;

struct States {
  Values m = {}, v = {}, peak = {};
  Blocks<(STATES > 1), SQUARES> blocks;

  template <class Tile>
  __device__ __forceinline__ void load(Tile tile, const Segment& segment) {
    if (STATE_BYTES == 1) return blocks.load(tile, segment, STATES > 1 ? m : v, STATES > 1 ? v : m);
    constexpr int dtype = STATE_BYTES == 2 ? BFLOAT16 : FLOAT32;
    if (STATES > 0) m = tile.load(segment.state1, dtype);
    if (STATES > 1) v = tile.load(segment.state2, dtype);
    if (STATES > 2) peak = tile.load(segment.state3, dtype);
  }

  // Leaves them as a load would find them.
  template <class Tile>
  __device__ __forceinline__ void store(Tile tile, const Segment& segment, u32 seed) {
    if (STATE_BYTES == 1) {
      return blocks.store(tile, segment, seed, STATES > 1 ? m : v, STATES > 1 ? v : m);
    }
    const auto one = [&](float* base, Values& values, int shift) {
      if (STATE_BYTES == 4) return tile.store(base, values);
#pragma unroll
      for (int i = 0; i < PER_LANE; ++i) {
        values.x[i] = randomly_bf16(values.x[i], noise(tile, segment, seed, i) >> shift);
      }
      store_upper_halves(tile, base, values);
    };
    if (STATES > 0) one(segment.state1, m, 16);
    if (STATES > 1) one(segment.state2, v, 0);
    if (STATES > 2) one(segment.state3, peak, 0);
  }
};

__device__ __forceinline__ bool has_remainder(const Segment& segment) {
  return REMAINDER && segment.weight_dtype == BFLOAT16;
}

// Also sets `weights`, if it reads them.
template <class Tile>
__device__ __forceinline__ Values load_masters(Tile tile, const Segment& segment, Values& weights) {
  if (!has_remainder(segment)) return tile.load(segment.master);
  Values p = tile.load(segment.master, BFLOAT16);
  weights = tile.load(segment.weight, BFLOAT16);
#pragma unroll
  for (int i = 0; i < PER_LANE; ++i) p.x[i] = joined(weights.x[i], p.x[i]);
  return p;
}

template <class Tile>
__device__ __forceinline__ void store_masters(Tile tile, const Segment& segment, Values p) {
  if (!has_remainder(segment)) return tile.store(segment.master, p);
#pragma unroll
  for (int i = 0; i < PER_LANE; ++i) p.x[i] = remainder_of(p.x[i]);
  store_upper_halves(tile, segment.master, p);
}

__device__ __forceinline__ bool all_aligned(const Segment& s) {
  return aligned(s.grad, s.master, s.weight, s.state1, s.state2, STATES > 2 ? s.state3 : nullptr);
}

__device__ __forceinline__ float unscaled(const Coefficients& h, float grad) {
  return grad * h.grad_factor1 * h.grad_factor2;
}

// The weights are the truth: a master that no longer rounds to its weight takes the weight's value.
// With SAVE the change is also stored. Returns the weights.
template <bool SAVE, class Tile>
__device__ __forceinline__ Values follow_weights(Tile tile, const Segment& segment, Values& p) {
  if (segment.weight_dtype == FLOAT32) return p;
  const Values weights = tile.load(segment.weight, segment.weight_dtype);
  bool changed = false;
#pragma unroll
  for (int i = 0; i < PER_LANE; ++i) {
    if (__float_as_uint(rounded(p.x[i], segment.weight_dtype)) != __float_as_uint(weights.x[i])) {
      p.x[i] = weights.x[i];
      changed = true;
    }
  }
  if (SAVE && changed) tile.store(segment.master, p);
  return weights;
}

// The squared norms of the weight and of what the rule probes.
template <bool HINTS>
__device__ __forceinline__ double2 probe_chunk(const Step& step, const Segment& segment,
                                               Chunk chunk) {
  const Coefficients h = step.coefficients[segment.tensor];

  double weight_squares = 0.0, probe_squares = 0.0;
  chunk.for_each_tile(all_aligned(segment), [&](auto tile) {
    States s;
    if (ADVANCES_IN_PROBE) s.load(tile, segment);
    Values normed = {}, p = load_masters(tile, segment, normed);
    Values probed = last_use<HINTS>(tile).load(segment.grad, segment.grad_dtype);
    if (!has_remainder(segment)) normed = follow_weights<true>(last_use<HINTS>(tile), segment, p);
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) {
      probed.x[i] = unscaled(h, probed.x[i]);
      if (ADVANCES_IN_PROBE) RULE::advance(h, 1.0f, probed.x[i], p.x[i], s.m.x[i], s.v.x[i]);
      if (h.use_master_param_norm) normed.x[i] = p.x[i];
    }
    if (ADVANCES_IN_PROBE) {
      s.store(tile, segment, h.seed);  // first, as the update will see the rounded states
#pragma unroll
      for (int i = 0; i < PER_LANE; ++i) {
        probed.x[i] = RULE::descent(h, 1.0f, probed.x[i], p.x[i], s.m.x[i], s.v.x[i]);
      }
    }
    weight_squares += sum_squares(normed);
    probe_squares += sum_squares(probed);
  });
  return {block_sum(weight_squares), block_sum(probe_squares)};
}

__device__ __forceinline__ double2 total_of(const double2* norms, int first, int end) {
  double2 sums = {};
  for (int index = first + threadIdx.x; index < end; index += THREADS) {
    const double2 part = norms[index];
    sums = {sums.x + part.x, sums.y + part.y};
  }
  return {block_sum(sums.x), block_sum(sums.y)};
}

// Updates the masters and sets the 16-bit weights.
template <bool HINTS>
__device__ __forceinline__ void update_chunk(const Step& step, const Segment& segment,
                                             Chunk chunk) {
  const Coefficients h = step.coefficients[segment.tensor];
  float rate = h.lr;
  if (LAYERWISE) {
    const double2 squares = step.tensor_norms[segment.tensor];
    rate = h.lr * RULE::trust_ratio(h, sqrt(squares.x), sqrt(squares.y));
  }

  chunk.for_each_tile(all_aligned(segment), [&](auto plain) {
    const auto tile = last_use<HINTS>(plain);
    States s;
    s.load(tile, segment);
    Values weights, p = load_masters(tile, segment, weights);
    const Values grads = ADVANCES_IN_PROBE ? Values{} : tile.load(segment.grad, segment.grad_dtype);
    if (!LAYERWISE && !has_remainder(segment)) follow_weights<false>(tile, segment, p);
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) {
      const float g = unscaled(h, grads.x[i]);
      if (!ADVANCES_IN_PROBE) RULE::advance(h, rate, g, p.x[i], s.m.x[i], s.v.x[i]);
      float v = s.v.x[i];
      if (STATES > 2 && h.amsgrad) v = s.peak.x[i] = fmaxf(s.peak.x[i], v);
      p.x[i] -= RULE::descent(h, rate, g, p.x[i], s.m.x[i], v);
    }
    if (!ADVANCES_IN_PROBE) s.store(tile, segment, h.seed);
    store_masters(tile, segment, p);
    if (segment.weight_dtype != FLOAT32) tile.store(segment.weight, p, segment.weight_dtype);
  });
}
