// A layerwise rule launches probe, sum_norms and update; any other launches update alone.
#include "step_passes.cuh"

// Each pass walks the chunks against the one before it, to find that one's last reads in L2.
__device__ __forceinline__ int block_chunk(bool backwards) {
  return backwards ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
}

// Sets each chunk's squared norms. One block per chunk.
extern "C" __global__ void __launch_bounds__(THREADS, 2) probe(const Step step) {
  const int index = block_chunk(true);
  const Segment segment = step.segments[step.chunk_segments[index]];
  if (!step.coefficients[segment.tensor].active) return;
  const double2 norms = probe_chunk<false>(step, segment, Chunk(segment, index));
  if (threadIdx.x == 0) step.chunk_norms[index] = norms;
}

// Sets each tensor's squared norms, over this rank's chunks. One block per tensor.
extern "C" __global__ void __launch_bounds__(THREADS) sum_norms(const Step step) {
  const int tensor = blockIdx.x;
  const int end = step.coefficients[tensor].active ? step.tensor_chunks[tensor + 1] : 0;
  const double2 sums = total_of(step.chunk_norms, step.tensor_chunks[tensor], end);
  if (threadIdx.x == 0) step.tensor_norms[tensor] = sums;
}

// One block per chunk.
extern "C" __global__ void __launch_bounds__(THREADS, 2) update(const Step step) {
  const int index = block_chunk(!LAYERWISE);
  const Segment segment = step.segments[step.chunk_segments[index]];
  if (!step.coefficients[segment.tensor].active) return;
  update_chunk<false>(step, segment, Chunk(segment, index));
}
