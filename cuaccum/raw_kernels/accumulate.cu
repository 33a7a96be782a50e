#include "spans.cuh"

// target += scale * source, or sets the target where the span overwrites. A null source is zeros.
// `device_scale`, if not null, replaces `scale`. One block per chunk.
extern "C" __global__ void __launch_bounds__(THREADS)
    accumulate(const __grid_constant__ Spans spans, float scale, const float* device_scale) {
  const Span span = spans.find(spans.block_chunk());
  if (device_scale) scale = *device_scale;
  // Even a product with 1 would flush subnormals, and ranks exchange weights through this copy.
  const bool copy = span.overwrite && scale == 1.0f;

  Chunk(span, spans.block_chunk()).for_each_tile(aligned(span.target, span.source), [&](auto tile) {
    Values sum = span.overwrite ? Values{} : tile.load(span.target, span.target_dtype);
    const Values source = span.source ? tile.load(span.source, span.source_dtype) : Values{};
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) {
      sum.x[i] = copy ? source.x[i] : fmaf(scale, source.x[i], sum.x[i]);
    }
    tile.store(span.target, sum, span.target_dtype);
  });
}

// Sets the targets to the sources, unless *veto is other than 0. One block per chunk.
extern "C" __global__ void __launch_bounds__(THREADS)
    copy_unless(const __grid_constant__ Spans spans, const double* veto) {
  if (*veto != 0.0) return;
  const Span span = spans.find(spans.block_chunk());
  Chunk(span, spans.block_chunk()).for_each_tile(aligned(span.target, span.source), [&](auto tile) {
    tile.store(span.target, tile.load(span.source, span.source_dtype), span.target_dtype);
  });
}
