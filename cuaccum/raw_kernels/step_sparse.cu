// An exact top-k of each tensor's residual (state2), by magnitude. Ties go to the lowest index.
//
// Three rounds of count_digits and choose_digit find the k-th key, and how many of its equals to
// take. count_chosen and scan_counts then give each run of a chunk its first slot, and take_chosen
// fills the slots. Only integers are added atomically, so no result depends on the order of blocks.
#include "step.cuh"

constexpr int DIGITS = 2048;  // these are cuaccum.tables'
constexpr int RUN = CHUNK / WARPS;

struct Selection {  // cuaccum.tables.Selection, then the first two lengths of its pairs
  const i64* slots;
  const int2* pairs;
  int2* own_pairs;
  int* histograms;
  int2* thresholds;  // the key's digits so far, and how many are wanted of the keys that have them
  int2* run_counts;  // of keys above the threshold, and equal to it
  i64 ranks, length;

  __device__ __forceinline__ int kept(const Step& step, int tensor) const {
    return step.coefficients[tensor].active ? slots[tensor + 1] - slots[tensor] : 0;
  }
};

__device__ __forceinline__ int key_at(const Segment& segment, i64 index) {
  return *element<int>(segment.state2, index) & 0x7fffffff;
}

// Of this lane's value and those of the lanes before it.
__device__ __forceinline__ int running_sum(int value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int earlier = __shfl_sync(WHOLE_WARP, value, (lane() - distance) & 31);
    if (lane() >= distance) value += earlier;
  }
  return value;
}

__device__ __forceinline__ int of_last_lane(int value) {
  return __shfl_sync(WHOLE_WARP, value, 31);
}

// The digit is the key's bits from `shift` up to `above`. One block per chunk.
extern "C" __global__ void __launch_bounds__(THREADS)
    count_digits(const Step step, const Selection selection, int shift, int above) {
  __shared__ int counts[DIGITS];
  const Segment& segment = step.segments[step.chunk_segments[blockIdx.x]];
  if (!selection.kept(step, segment.tensor)) return;
  for (int digit = threadIdx.x; digit < DIGITS; digit += THREADS) counts[digit] = 0;
  __syncthreads();
  const Chunk chunk(segment, blockIdx.x);
  const int found = selection.thresholds[segment.tensor].x;  // with `above` at 31, any will do
  for (int i = threadIdx.x; i < chunk.count; i += THREADS) {
    const int key = key_at(segment, chunk.start + i);
    if (key >> above == found >> above)
      atomicAdd(counts + (key >> shift & (1 << above - shift) - 1), 1);
  }
  __syncthreads();
  int* histogram = selection.histograms + i64(segment.tensor) * DIGITS;
  for (int digit = threadIdx.x; digit < DIGITS; digit += THREADS) {
    if (counts[digit]) atomicAdd(histogram + digit, counts[digit]);
  }
}

// Also clears the histogram. One warp per tensor.
extern "C" __global__ void __launch_bounds__(THREADS)
    choose_digit(const Step step, const Selection selection, int shift, int above) {
  const int tensor = blockIdx.x * WARPS + warp();
  if (tensor >= step.tensors || !selection.kept(step, tensor)) return;
  int2 before = {0, selection.kept(step, tensor)};
  if (above < 31) before = selection.thresholds[tensor];
  __syncwarp();
  int* histogram = selection.histograms + i64(tensor) * DIGITS;
  int wanted = before.y;
  for (int digit = (1 << above - shift) - 1 - lane(); digit >= 0; digit -= 32) {
    const int count = histogram[digit], through = running_sum(count);
    histogram[digit] = 0;
    if (through - count < wanted && wanted <= through) {
      selection.thresholds[tensor] = {before.x | digit << shift, wanted - (through - count)};
    }
    wanted -= of_last_lane(through);
  }
}

// Calls body(index, lanes above the threshold, lanes equal to it) along this warp's run of a chunk.
template <class Body>
__device__ __forceinline__ void along_run(const Segment& segment, int least, Body body) {
  const Chunk chunk(segment, blockIdx.x);
  for (int first = warp() * RUN; first < min(chunk.count, (warp() + 1) * RUN); first += 32) {
    const i64 index = chunk.start + first + lane();
    const int key = first + lane() < chunk.count ? key_at(segment, index) : -1;
    body(index, __ballot_sync(WHOLE_WARP, key > least), __ballot_sync(WHOLE_WARP, key == least));
  }
}

// One block per chunk.
extern "C" __global__ void __launch_bounds__(THREADS)
    count_chosen(const Step step, const Selection selection) {
  const Segment& segment = step.segments[step.chunk_segments[blockIdx.x]];
  if (!selection.kept(step, segment.tensor)) return;
  int2 counts = {};
  along_run(segment, selection.thresholds[segment.tensor].x, [&](i64, u32 above, u32 equal) {
    counts = {counts.x + __popc(above), counts.y + __popc(equal)};
  });
  if (lane() == 0) selection.run_counts[i64(blockIdx.x) * WARPS + warp()] = counts;
}

// Turns each run's counts into the sums of those before it. One warp per tensor.
extern "C" __global__ void __launch_bounds__(THREADS)
    scan_counts(const Step step, const Selection selection) {
  const int tensor = blockIdx.x * WARPS + warp();
  if (tensor >= step.tensors || !selection.kept(step, tensor)) return;
  const i64 end = i64(step.tensor_chunks[tensor + 1]) * WARPS;
  int2 before = {};
  for (i64 first = i64(step.tensor_chunks[tensor]) * WARPS; first < end; first += 32) {
    const i64 run = first + lane();
    const int2 own = run < end ? selection.run_counts[run] : int2{};
    const int2 through = {before.x + running_sum(own.x), before.y + running_sum(own.y)};
    if (run < end) selection.run_counts[run] = {through.x - own.x, through.y - own.y};
    before = {of_last_lane(through.x), of_last_lane(through.y)};
  }
}

// Writes the pairs, and zeroes the velocity and the residual there. One block per chunk.
extern "C" __global__ void __launch_bounds__(THREADS)
    take_chosen(const Step step, const Selection selection) {
  const Segment& segment = step.segments[step.chunk_segments[blockIdx.x]];
  if (!selection.kept(step, segment.tensor)) return;
  const int2 threshold = selection.thresholds[segment.tensor];
  int2* pairs = selection.own_pairs + selection.slots[segment.tensor];
  int2 before = selection.run_counts[i64(blockIdx.x) * WARPS + warp()];
  along_run(segment, threshold.x, [&](i64 index, u32 above, u32 equal) {
    const u32 own = 1u << lane();
    const int ties = before.y + __popc(equal & own - 1);
    if (above & own || (equal & own && ties < threshold.y)) {
      int* residual = element<int>(segment.state2, index);
      pairs[before.x + __popc(above & own - 1) + min(ties, threshold.y)] = {int(index), *residual};
      *element<int>(segment.state1, index) = *residual = 0;
    }
    before = {before.x + __popc(above), before.y + __popc(equal)};
  });
}

// The ranks' pairs are applied in turn, and one rank's indexes all differ. One block per tensor.
extern "C" __global__ void __launch_bounds__(THREADS)
    apply_pairs(const Step step, const Selection selection) {
  const int tensor = blockIdx.x, kept = selection.kept(step, tensor);
  if (!kept) return;
  const Segment& segment = step.segments[step.chunk_segments[step.tensor_chunks[tensor]]];
  const float rate = step.coefficients[tensor].lr / selection.ranks;
  for (int rank = 0; rank < selection.ranks; ++rank) {
    const int2* pairs = selection.pairs + rank * selection.length + selection.slots[tensor];
    for (int slot = threadIdx.x; slot < kept; slot += THREADS) {
      const int2 pair = pairs[slot];
      const float value = *element<float>(segment.master, pair.x) -= rate * __int_as_float(pair.y);
      if (segment.weight_dtype != FLOAT32) {
        *element<u16>(segment.weight, pair.x) = narrow(value, segment.weight_dtype);
      }
    }
    __syncthreads();
  }
}
