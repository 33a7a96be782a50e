#include "step.cuh"
#include "sums.cuh"

enum Measure : int { NONE = 0, USED = 1, ALL = 2 };  // cuaccum.backend.Measure

// Which tensors have a gradient. By value, so that a captured graph keeps its own.
struct Used {
  u32 words[USED_WORDS];

  __device__ __forceinline__ bool has(int tensor) const {
    return words[tensor / 32] >> tensor % 32 & 1;
  }
};

// Sets all of step.totals. At most PARTIAL_SUMS blocks, each of which makes one partial sum.
extern "C" __global__ void __launch_bounds__(THREADS, 4)
    measure(const Step step, const __grid_constant__ Used used, int used_count, int which,
            const __grid_constant__ Decision decision) {
  double sum = 0.0;
  for (int index = blockIdx.x; which != NONE && index < step.chunks; index += gridDim.x) {
    const Segment& segment = step.segments[step.chunk_segments[index]];
    if (which == ALL || used.has(segment.tensor)) {
      sum += segment.share * sum_squares(Chunk(segment, index), segment.grad, segment.grad_dtype);
    }
  }
  sum = block_sum(sum);
  const double factor = decision.factor();
  if (threadIdx.x == 0) step.totals[blockIdx.x] = sum * factor * factor;

  const i64 bits = __double_as_longlong(factor);
  const i64 alike = decision.checksum ^ (decision.fingerprint ? *decision.fingerprint : 0);
  const double checksum = decision.checksum_weight * u32(alike ^ bits ^ bits >> 32);
  const int first = gridDim.x + blockIdx.x * THREADS + threadIdx.x;
  for (int i = first; i < USED_FLAGS + step.tensors; i += gridDim.x * THREADS) {
    const int count = i < USED_COUNT ? 0 : i == USED_COUNT ? used_count : used.has(i - USED_FLAGS);
    step.totals[i] = i == CHECKSUM ? checksum : count;
  }
}
