// Grad-add of fp16 or bf16 inputs into fp32 on sm_90a.
//
// One block stays on each multiprocessor and takes 128 x 256 tiles in turn, 64 rows a step. Its
// warps have three roles, which meet only at the barriers of a ring of stages:
//   0-7   two warpgroups multiply, and send their sums to the matrix by TMA;
//   8     one thread loads by TMA, and runs ahead into the next tile;
//   9-10  sum columns for the bias, which keeps every branch out of the wgmma loop.
// A matrix element gets one reduce-add in a launch, so its bits do not depend on timing.
//
// Eleven warps may have 168 registers each. That is enough, so there is no setmaxnreg.
//
// With the macro PREFETCH, the loader brings the tile's part of the matrix into L2 before the add.
// With CLUSTER 2, two blocks take tiles one above the other, and each loads half of the right
// boxes for both. So a stage is empty only once both have used it.
#include "grad_add_hopper.cuh"
#include "grad_add_output.cuh"

constexpr int TILE_P = 128, TILE_Q = 256, DEPTH = 64, STAGES = 4;
constexpr int MULTIPLYING_WARPS = 8, BIAS_WARPS = 2;
constexpr int THREADS = 32 * (MULTIPLYING_WARPS + 1 + BIAS_WARPS);

// Every box has rows of 128 bytes, swizzled. A stage is the left boxes, then the right ones.
constexpr int ROW_BYTES = 128, BOX_COLUMNS = 64, BOX_BYTES = DEPTH * ROW_BYTES;
constexpr int LEFT_BOXES = TILE_P / BOX_COLUMNS, RIGHT_BOXES = TILE_Q / BOX_COLUMNS;
constexpr int STAGE_BYTES = (LEFT_BOXES + RIGHT_BOXES) * BOX_BYTES;
constexpr int OUT_ROWS = 16, OUT_COLUMNS = 32;
static_assert(SLICE_ROWS % OUT_ROWS == 0, "a box of sums must not reach into the next slice");

struct Maps {
  TensorMap matrix[JOBS];
  struct {
    TensorMap left, right;
  } terms[TERMS];
};

// Placed on a multiple of 1024 bytes, the period of the swizzle.
struct Shared {
  char stages[STAGES][STAGE_BYTES];
  char out[MULTIPLYING_WARPS][2][OUT_ROWS * ROW_BYTES];
  u64 full[STAGES], empty[STAGES];
};

__device__ __forceinline__ u32 shared_address(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

__device__ __forceinline__ u32 swizzled(u32 row, u32 chunk) {
  return row * ROW_BYTES + (chunk ^ row % 8) * 16;
}

// A role's place in the ring. It carries on from one tile to the next.
struct Ring {
  Shared& shared;
  u32 step = 0;

  __device__ __forceinline__ char* stage() const { return shared.stages[step % STAGES]; }
  __device__ __forceinline__ u32 lap() const { return step / STAGES % 2; }
  __device__ __forceinline__ Barrier full() const {
    return {shared_address(&shared.full[step % STAGES])};
  }
  __device__ __forceinline__ Barrier empty(u32 steps_ago = 0) const {
    return {shared_address(&shared.empty[(step - steps_ago) % STAGES])};
  }
  // Once for each warp that reads the stage.
  __device__ __forceinline__ void release(u32 steps_ago = 0) const {
    const u32 lane = threadIdx.x % 32;
    if (lane >= CLUSTER) return;
    if constexpr (CLUSTER > 1) empty(steps_ago).arrive_in(lane);
    else empty(steps_ago).arrive();
  }
};

// One warp's rows. The last steps take a strip each, which is as late as hides the latency.
__device__ __forceinline__ void prefetch_strip(const TensorMap& map, const Job& job,
                                               const Share& share, int strip) {
  const int top = share.tile_p * TILE_P + strip * OUT_ROWS, start = share.tile_q * TILE_Q;
  if (job.matrix.overwrite || top >= job.p) return;
  const int end = start + extent(job.q, start, TILE_Q);
  for (int column = start; column < end; column += OUT_COLUMNS) prefetch_box(map, column, top);
}

__device__ __forceinline__ void load_tile(Ring& ring, const Maps& maps, const Table& table,
                                          const Share& share) {
  Cursor<DEPTH> cursor(table, share);
  int strip = 0;
  for (int step = 0; step < share.steps; ++step, ++ring.step, cursor.advance(table)) {
    for (; PREFETCH && strip <= MULTIPLYING_WARPS - (share.steps - step); ++strip)
      prefetch_strip(maps.matrix[share.job], table.jobs[share.job], share, strip);
    ring.empty().wait(ring.lap() ^ 1);  // passes at once on the first lap
    ring.full().arrive_expecting(STAGE_BYTES);
    const u32 stage = shared_address(ring.stage());
#pragma unroll
    for (int box = 0; box < LEFT_BOXES; ++box)
      load_box(stage + box * BOX_BYTES, maps.terms[cursor.term].left,
               share.tile_p * TILE_P + box * BOX_COLUMNS, cursor.row, ring.full());
#pragma unroll
    for (int turn = 0; turn < RIGHT_BOXES / CLUSTER; ++turn) {
      const int box = turn * CLUSTER + blockIdx.x % CLUSTER;
      const u32 target = stage + (LEFT_BOXES + box) * BOX_BYTES;
      const int column = share.tile_q * TILE_Q + box * BOX_COLUMNS;
      const TensorMap& right = maps.terms[cursor.term].right;
      if constexpr (CLUSTER > 1) load_box_for_both(target, right, column, cursor.row, ring.full());
      else load_box(target, right, column, cursor.row, ring.full());
    }
  }
}

__device__ __forceinline__ void multiply_tile(Ring& ring, float (&sums)[128], int steps, u32 warp) {
#pragma unroll 1
  for (int step = 0; step < steps; ++step, ++ring.step) {
    const u32 stage = shared_address(ring.stage());
    const u64 left = describe(stage + warp / 4 * BOX_BYTES, BOX_BYTES);
    const u64 right = describe(stage + LEFT_BOXES * BOX_BYTES, BOX_BYTES);
    ring.full().wait(ring.lap());
    __syncwarp();  // lanes may leave the wait apart, and wgmma needs them together
    begin_wgmmas(sums);
#pragma unroll
    for (int row = 0; row < DEPTH; row += 16)
      wgmma<INPUT>(sums, left + row * ROW_BYTES / 16, right + row * ROW_BYTES / 16);
    commit_wgmmas();
    wait_for_wgmmas<1>(sums);  // the step before is done, while this one keeps the cores busy
    if (step > 0) ring.release(1);
  }
  __syncwarp();
  wait_for_wgmmas<0>(sums);
  if (steps > 0) ring.release(1);
}

// Each warp sends its own 16 rows through two buffers of its own, so no warp waits for another.
__device__ __forceinline__ void write_tile(Shared& shared, const float (&sums)[128],
                                           const TensorMap& map, const Job& job, const Share& share,
                                           u32 warp) {
  const u32 lane = threadIdx.x % 32, row = lane / 4;
  const int top = share.tile_p * TILE_P + warp * OUT_ROWS, start = share.tile_q * TILE_Q;
  if (top >= job.p) return;
  const int top_in_map = first_row_of_slice(job, share.split) + top;
#pragma unroll
  for (int box = 0; box < TILE_Q / OUT_COLUMNS; ++box) {
    if (start + box * OUT_COLUMNS >= job.q) break;
    char* buffer = shared.out[warp][box % 2];
    // The tile before may have ended in either buffer.
    if (lane == 0) box == 0 ? wait_for_box_sources<0>() : wait_for_box_sources<1>();
    __syncwarp();  // the buffer is free
#pragma unroll
    for (int turn = 0; turn < 4; ++turn) {
      // Odd rows take the groups of 8 columns in another order, or they would share banks.
      const bool odd = row % 2;
      const int usual = 16 * box + 4 * turn, other = 16 * box + 4 * (turn ^ 2);
      const u32 offset = swizzled(row, 2 * (odd ? turn ^ 2 : turn) + lane % 4 / 2) + lane % 2 * 8;
#pragma unroll
      for (int i = 0; i < 4; i += 2)
        *reinterpret_cast<float2*>(buffer + offset + 4 * i * ROW_BYTES) = {
            odd ? sums[other + i] : sums[usual + i],
            odd ? sums[other + i + 1] : sums[usual + i + 1]};
    }
    fence_async_proxy();
    __syncwarp();  // the buffer is whole
    if (lane == 0)
      write_box(map, start + box * OUT_COLUMNS, top_in_map, shared_address(buffer),
                job.matrix.overwrite);
  }
}

// All tiles along the other side hold the same boxes, and deal them out among themselves.
__device__ __forceinline__ void sum_bias(Ring& ring, const Job& job, const Share& share, u32 warp) {
  constexpr int TURNS = RIGHT_BOXES / BIAS_WARPS;
  const u32 lane = threadIdx.x % 32;
  const bool left = job.bias_of_left;
  const u32 boxes = !job.bias.address ? 0 : left ? LEFT_BOXES : RIGHT_BOXES;
  const u32 across = left ? share.tile_q : share.tile_p, tiles = left ? job.tiles_q : job.tiles_p;
  bool mine[TURNS];
#pragma unroll
  for (int turn = 0; turn < TURNS; ++turn) {
    const u32 box = warp * TURNS + turn;
    mine[turn] = box < boxes && box % tiles == across;
  }

  float sums[TURNS][8] = {};
  for (int step = 0; step < share.steps; ++step, ++ring.step) {
    ring.full().wait(ring.lap());
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
      if (!mine[turn]) continue;
      const char* box = ring.stage() + ((left ? 0 : LEFT_BOXES) + warp * TURNS + turn) * BOX_BYTES;
#pragma unroll 8
      for (int row = 0; row < DEPTH; row += 4) {
        const auto pairs =
            *reinterpret_cast<const Pack<u32, 4>*>(box + swizzled(row + lane / 8, lane % 8));
#pragma unroll
        for (int j = 0; j < 8; ++j) sums[turn][j] += widen(pairs.at[j / 2] >> j % 2 * 16, INPUT);
      }
      fence_async_proxy();  // these reads come before the next load into this stage
    }
    __syncwarp();  // every lane has read the stage
    ring.release();
  }

  const i64 start = left ? share.tile_p * TILE_P : share.tile_q * TILE_Q;
#pragma unroll
  for (int turn = 0; turn < TURNS; ++turn) {
    if (!mine[turn]) continue;
    // Lanes 8 apart have the same 8 columns. Lane n gathers the totals of columns n and n + 32.
    float low = 0, high = 0;
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      float total = sums[turn][j] + __shfl_xor_sync(WHOLE_WARP, sums[turn][j], 8);
      total += __shfl_xor_sync(WHOLE_WARP, total, 16);
      const float from_low = __shfl_sync(WHOLE_WARP, total, lane / 8);
      const float from_high = __shfl_sync(WHOLE_WARP, total, lane / 8 + 4);
      if (j == lane % 8) low = from_low, high = from_high;
    }
    const i64 column = start + (warp * TURNS + turn) * BOX_COLUMNS + lane;
    add_to_bias(job, share.split, column, low);
    add_to_bias(job, share.split, column + 32, high);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
#if CLUSTER > 1
    __cluster_dims__(CLUSTER, 1, 1)
#endif
        grad_add_wgmma(const __grid_constant__ Maps maps, const __grid_constant__ Table table) {
  extern __shared__ __align__(16) char memory[];  // sizeof(Shared) + 1024
  Shared& shared = *reinterpret_cast<Shared*>(memory + (-shared_address(memory) & 1023));
  if (threadIdx.x == 0) {
    for (int stage = 0; stage < STAGES; ++stage) {
      Barrier{shared_address(&shared.full[stage])}.init(1);
      Barrier{shared_address(&shared.empty[stage])}.init(CLUSTER *
                                                         (MULTIPLYING_WARPS + BIAS_WARPS));
    }
    fence_async_proxy();  // TMA must see the new barriers
    if (CLUSTER > 1) fence_barrier_inits();
  }
  if (CLUSTER > 1) start_cluster();
  __syncthreads();

  // The shuffle shows the compiler that a warp agrees, so descriptors stay in uniform registers.
  const u32 warp = __shfl_sync(WHOLE_WARP, threadIdx.x / 32, 0);
  Ring ring{shared};
  if (warp < MULTIPLYING_WARPS) {
    for (int block = blockIdx.x; block < table.block_count; block += gridDim.x) {
      const Share share = find_share(table, block);
      float sums[128] = {};
      multiply_tile(ring, sums, share.steps, warp);
      write_tile(shared, sums, maps.matrix[share.job], table.jobs[share.job], share, warp);
    }
    if (threadIdx.x % 32 == 0) wait_for_box_writes();  // shared memory must outlive them
  } else if (warp > MULTIPLYING_WARPS) {
    for (int block = blockIdx.x; block < table.block_count; block += gridDim.x) {
      const Share share = find_share(table, block);
      sum_bias(ring, table.jobs[share.job], share, warp - MULTIPLYING_WARPS - 1);
    }
  } else if (threadIdx.x % 32 == 0) {
    for (int block = blockIdx.x; block < table.block_count; block += gridDim.x)
      load_tile(ring, maps, table, find_share(table, block));
  }
  if (CLUSTER > 1) end_cluster();
}
