#include "tiles.cuh"

// table[indexes[i]] += rows[i]: an embedding's gradient. The work does not grow with the table.
//
// A warp owns 256 columns of the table rows whose low bits are its `part`. It reads all the indexes
// and adds its own rows in their order, so there are no atomics and no sort. A sum stays in
// registers until another row is needed. An index out of range, or equal to `skip`, adds nothing.

constexpr int IN_FLIGHT = 4;  // loads of `rows` that a warp starts before it waits for one

// As RaggedTile, for a table whose columns are not adjacent.
struct StridedTile {
  i64 start, stride;
  int count;

  __device__ __forceinline__ float* at(const void* base, int i) const {
    return element<float>(base, (start + RaggedTile::offset(i)) * stride);
  }

  __device__ __forceinline__ Values load(const void* base) const {
    Values values = {};
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) {
      if (RaggedTile::offset(i) < count) values.x[i] = *at(base, i);
    }
    return values;
  }

  __device__ __forceinline__ void store(void* base, const Values& values) const {
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) {
      if (RaggedTile::offset(i) < count) *at(base, i) = values.x[i];
    }
  }
};

// `rows` is [count, width] of ROW_DTYPE. Strides are in elements, and `parts` is a power of two.
extern "C" __global__ void __launch_bounds__(THREADS)
    scatter_rows(float* table, i64 height, i64 width, i64 row_stride, i64 column_stride,
                 const i64* indexes, const char* rows, i64 count, i64 skip, i64 parts) {
  const i64 tiles = (width + TILE - 1) / TILE, unit = i64(blockIdx.x) * WARPS + warp();
  const i64 part = unit / tiles, start = unit % tiles * TILE;
  if (part >= parts) return;
  const i64 row_bytes = width * (ROW_DTYPE == FLOAT32 ? 4 : 2);

  const auto add_part = [&](auto source, auto target) {
    i64 held = -1;
    Values sum = {};
    for (i64 first = 0; first < count; first += 32) {
      const i64 index = first + lane() < count ? indexes[first + lane()] : -1;
      const bool own = u64(index) < u64(height) && index != skip && (index & (parts - 1)) == part;
      for (u32 matches = __ballot_sync(WHOLE_WARP, own); matches;) {
        Values values[IN_FLIGHT];
        u32 ahead = matches;
#pragma unroll
        for (int k = 0; k < IN_FLIGHT; ++k, ahead &= ahead - 1) {
          if (!ahead) break;
          values[k] = source.load(rows + (first + __ffs(ahead) - 1) * row_bytes, ROW_DTYPE);
        }
#pragma unroll
        for (int k = 0; k < IN_FLIGHT; ++k, matches &= matches - 1) {
          if (!matches) break;
          const i64 row = indexes[first + __ffs(matches) - 1];
          if (row != held) {
            if (held >= 0) target.store(table + held * row_stride, sum);
            sum = target.load(table + row * row_stride);
            held = row;
          }
#pragma unroll
          for (int i = 0; i < PER_LANE; ++i) sum.x[i] += values[k].x[i];
        }
      }
    }
    if (held >= 0) target.store(table + held * row_stride, sum);
  };

  const int columns = min(width - start, i64(TILE));
  if (columns == TILE && column_stride == 1 && row_bytes % 16 == 0 && aligned(table, rows)) {
    add_part(WholeTile{start}, WholeTile{start});
  } else {
    add_part(RaggedTile{start, columns}, StridedTile{start, column_stride, columns});
  }
}
