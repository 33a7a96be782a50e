// The passes of one update rule. The macros RULE, STATES and PROBE are from its record. A layerwise
// rule launches probe, sum_norms and update; any other launches update alone.
#include "rules.cuh"
#include "sums.cuh"

enum Probe { NOTHING, GRADIENT, DESCENT };  // cuaccum.rules.Probe

// To probe its descent a rule must advance first, and then the update needs no gradient.
constexpr bool ADVANCES_IN_PROBE = PROBE == DESCENT;
constexpr bool LAYERWISE = PROBE != NOTHING;

struct States {
  Values m = {}, v = {}, peak = {};

  template <class Tile>
  __device__ __forceinline__ void load(Tile tile, const Segment& segment) {
    if (STATES > 0) m = tile.load(segment.state1);
    if (STATES > 1) v = tile.load(segment.state2);
    if (STATES > 2) peak = tile.load(segment.state3);
  }

  template <class Tile>
  __device__ __forceinline__ void store(Tile tile, const Segment& segment) const {
    if (STATES > 0) tile.store(segment.state1, m);
    if (STATES > 1) tile.store(segment.state2, v);
    if (STATES > 2) tile.store(segment.state3, peak);
  }
};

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

// Each pass walks the chunks against the one before it, to find that one's last reads in L2.
__device__ __forceinline__ int block_chunk(bool backwards) {
  return backwards ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
}

// Sets each chunk's squared norms. One block per chunk.
extern "C" __global__ void __launch_bounds__(THREADS, 2) probe(const Step step) {
  const int index = block_chunk(true);
  const Segment segment = step.segments[step.chunk_segments[index]];
  if (!step.coefficients[segment.tensor].active) return;
  const Coefficients h = step.coefficients[segment.tensor];

  double weight_squares = 0.0, probe_squares = 0.0;
  Chunk(segment, index).for_each_tile(all_aligned(segment), [&](auto tile) {
    States s;
    if (ADVANCES_IN_PROBE) s.load(tile, segment);
    Values p = tile.load(segment.master);
    Values probed = tile.load(segment.grad, segment.grad_dtype);
    Values normed = follow_weights<true>(tile, segment, p);
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) {
      const float g = probed.x[i] = unscaled(h, probed.x[i]);
      if (ADVANCES_IN_PROBE) {
        RULE::advance(h, 1.0f, g, p.x[i], s.m.x[i], s.v.x[i]);
        probed.x[i] = RULE::descent(h, 1.0f, g, p.x[i], s.m.x[i], s.v.x[i]);
      }
      if (h.use_master_param_norm) normed.x[i] = p.x[i];
    }
    if (ADVANCES_IN_PROBE) s.store(tile, segment);
    weight_squares += sum_squares(normed);
    probe_squares += sum_squares(probed);
  });
  const double2 norms = {block_sum(weight_squares), block_sum(probe_squares)};
  if (threadIdx.x == 0) step.chunk_norms[index] = norms;
}

// Sets each tensor's squared norms, over this rank's chunks. One block per tensor.
extern "C" __global__ void __launch_bounds__(THREADS) sum_norms(const Step step) {
  const int tensor = blockIdx.x;
  const int end = step.coefficients[tensor].active ? step.tensor_chunks[tensor + 1] : 0;
  double2 sums = {};
  for (int index = step.tensor_chunks[tensor] + threadIdx.x; index < end; index += THREADS) {
    const double2 norms = step.chunk_norms[index];
    sums = {sums.x + norms.x, sums.y + norms.y};
  }
  sums = {block_sum(sums.x), block_sum(sums.y)};
  if (threadIdx.x == 0) step.tensor_norms[tensor] = sums;
}

// Updates the masters and sets the 16-bit weights. One block per chunk.
extern "C" __global__ void __launch_bounds__(THREADS, 2) update(const Step step) {
  const int index = block_chunk(!LAYERWISE);
  const Segment segment = step.segments[step.chunk_segments[index]];
  if (!step.coefficients[segment.tensor].active) return;
  const Coefficients h = step.coefficients[segment.tensor];
  float rate = h.lr;
  if (LAYERWISE) {
    const double2 squares = step.tensor_norms[segment.tensor];
    rate = h.lr * RULE::trust_ratio(h, sqrt(squares.x), sqrt(squares.y));
  }

  Chunk(segment, index).for_each_tile(all_aligned(segment), [&](auto tile) {
    States s;
    s.load(tile, segment);
    Values p = tile.load(segment.master);
    const Values grads = ADVANCES_IN_PROBE ? Values{} : tile.load(segment.grad, segment.grad_dtype);
    if (!LAYERWISE) follow_weights<false>(tile, segment, p);
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) {
      const float g = unscaled(h, grads.x[i]);
      if (!ADVANCES_IN_PROBE) RULE::advance(h, rate, g, p.x[i], s.m.x[i], s.v.x[i]);
      float v = s.v.x[i];
      if (STATES > 2 && h.amsgrad) v = s.peak.x[i] = fmaxf(s.peak.x[i], v);
      p.x[i] -= RULE::descent(h, rate, g, p.x[i], s.m.x[i], v);
    }
    if (!ADVANCES_IN_PROBE) s.store(tile, segment);
    tile.store(segment.master, p);
    if (segment.weight_dtype != FLOAT32) tile.store(segment.weight, p, segment.weight_dtype);
  });
}
