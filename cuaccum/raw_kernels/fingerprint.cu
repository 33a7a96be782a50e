#include "spans.cuh"

// The twin of cuaccum.cpu.multi_tensor._scramble.
__device__ __forceinline__ u32 scramble(u32 bits, u32 place) {
  u32 x = (bits ^ place * 0x9e3779b1u) * 0x85ebca6bu;
  x = (x ^ x >> 15) * 0xc2b2ae35u;
  return x ^ x >> 16;
}

// Adds to *total a hash of the targets' elements whose index is *turn modulo stride, and of all of
// each target that is one chunk. Integer sums have one value in any order. A warp takes a chunk.
extern "C" __global__ void __launch_bounds__(THREADS)
    fingerprint(const __grid_constant__ Spans spans, int chunks, int stride, const i64* turn,
                u32* total) {
  u32 sum = 0;
  for (int n = blockIdx.x * WARPS + warp(); n < chunks; n += gridDim.x * WARPS) {
    const int index = spans.rows[0].first_chunk + n;
    const Span span = spans.find(index);
    const Chunk chunk(span, index);
    const int gap = span.size > CHUNK ? stride : 1;
    const int first = (*turn + chunk.start * (gap - 1)) % gap;
    for (int i = first + lane() * gap; i < chunk.count; i += 32 * gap) {
      const i64 at = chunk.start + i;
      const u32 bits = span.target_dtype == FLOAT32 ? static_cast<const u32*>(span.target)[at]
                                                    : static_cast<const u16*>(span.target)[at];
      sum += scramble(bits, u32(index) * CHUNK + i);
    }
  }
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) {
    sum += __shfl_xor_sync(WHOLE_WARP, sum, distance);
  }
  if (lane() == 0) atomicAdd(total, sum);
}
