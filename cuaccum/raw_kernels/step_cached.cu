// LAMB's two passes in one launch, in an order that lets the second find its data in L2.
//
// Whole tensors form runs that about fit the cache. A run's pieces are probed, and then updated
// from the last back to the first. Each block takes the next ticket of that order, whichever block
// it is. An update waits only for probes, which never wait and whose tickets are earlier, so are
// held by blocks that have started: it cannot deadlock.
#include "step_passes.cuh"

// Small, so that the blocks in flight hold only a part of the cache.
constexpr int PIECE = WARPS * TILE, PIECES = CHUNK / PIECE;  // also in cuda/lamb_order.py

struct Order {
  const int2* runs;  // for each chunk, the first of its run and the end
  u32* counters;     // at zero: the tickets taken, then each tensor's probed pieces
  double2* piece_norms;
};

// The count so far, for the whole block. It publishes the block's writes and sees the others'.
__device__ __forceinline__ int count_block(u32* counter) {
  __shared__ int before;
  __syncthreads();
  if (threadIdx.x == 0) {
    __threadfence();
    before = atomicAdd(counter, 1);
    __threadfence();
  }
  __syncthreads();
  return before;
}

// Two blocks per piece.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
    probe_and_update(const Step step, const Order order) {
  const int ticket = count_block(order.counters);
  const int2 run = order.runs[ticket / (2 * PIECES)];
  const int place = ticket - 2 * PIECES * run.x, length = PIECES * (run.y - run.x);
  const int piece = PIECES * run.x + min(place, 2 * length - 1 - place);
  const Segment segment = step.segments[step.chunk_segments[piece / PIECES]];
  if (!step.coefficients[segment.tensor].active) return;

  Chunk part(segment, piece / PIECES);
  part.start += piece % PIECES * PIECE;
  part.count = min(part.count - piece % PIECES * PIECE, PIECE);
  const int first = PIECES * step.tensor_chunks[segment.tensor];
  const int pieces = PIECES * step.tensor_chunks[segment.tensor + 1] - first;
  u32* probed = order.counters + 1 + segment.tensor;

  if (place < length) {
    const double2 norms = probe_chunk<true>(step, segment, part);
    if (threadIdx.x == 0) order.piece_norms[piece] = norms;
    if (count_block(probed) < pieces - 1) return;
    // Whichever block is the last, it sums in one order.
    const double2 sums = total_of(order.piece_norms, first, first + pieces);
    if (threadIdx.x == 0) step.tensor_norms[segment.tensor] = sums;
    count_block(probed);
  } else if (part.count > 0) {
    if (threadIdx.x == 0) {
      while (atomicAdd(probed, 0) <= pieces) __nanosleep(200);
      __threadfence();
    }
    __syncthreads();
    update_chunk<true>(step, segment, part);
  }
}
