// The work of one grad-add launch, passed by value, and how blocks find their share of it.
// cuaccum/cuda/grad_add/launcher.py packs these structs.
//
// Macros: INPUT (a Dtype), and the capacities JOBS and TERMS.
#pragma once
#include "dtypes.cuh"

template <int DTYPE>
struct Types {
  using Element = u16;
  using Sum = float;
};
template <>
struct Types<FLOAT32> {
  using Element = float;
  using Sum = float;
};
template <>
struct Types<FLOAT64> {
  using Element = double;
  using Sum = double;
};
using Input = Types<INPUT>::Element;
using Sum = Types<INPUT>::Sum;

// A matrix of inputs. Strides are in bytes.
struct Operand {
  u64 address;
  i64 row_stride, column_stride;
};

struct Term {
  Operand left, right;
  i64 rows;  // never 0
};

// A dense array that is added to, or with `overwrite` set and never read.
struct Output {
  u64 address;  // 0 if there is none
  int dtype, overwrite;
};

// matrix[p, q] += sum over terms of left^T right; bias += the column sums of one side.
//
// A step is as many rows of one term as the kernel takes at a time. A job whose steps are split
// between blocks has outputs of one slice per split, which a later launch sums.
struct Job {
  Output matrix, bias;
  i64 p, q;
  int first_block, first_term, steps, steps_per_split;
  int tiles_p, tiles_q, bias_of_left;
  int tile_q;  // read only by the kernel whose tiles vary in width
};

struct Table {
  int job_count, block_count;
  Job jobs[JOBS];
  Term terms[TERMS];
};

// Slices of a split matrix start every multiple of this many rows.
constexpr int SLICE_ROWS = 16;

// One block's share: a tile of one job, over a range of its steps.
struct Share {
  int job, tile_p, tile_q, split, first_step, steps;
};

__device__ __forceinline__ Share find_share(const Table& table, int block) {
  int index = 0;
  if (JOBS > 1) {
    for (int end = table.job_count; end - index > 1;) {
      const int middle = (index + end) / 2;
      if (table.jobs[middle].first_block <= block) index = middle;
      else end = middle;
    }
  }
  const Job& job = table.jobs[index];
  const u32 tiles = job.tiles_p * job.tiles_q, local = block - job.first_block;
  const u32 split = local / tiles, tile = local % tiles;

  // Blocks that run together cover a near-square patch, and so share their inputs in L2.
  // The band is even, so that the two blocks of a cluster get one tile_q.
  constexpr u32 BAND = 12;
  const u32 band_tiles = min(BAND, u32(job.tiles_p)) * job.tiles_q;
  const u32 top = tile / band_tiles * BAND, within = tile % band_tiles;
  const u32 height = min(BAND, job.tiles_p - top);

  const int first_step = split * job.steps_per_split;
  return {index,
          int(top + within % height),
          int(within / height),
          int(split),
          first_step,
          min(job.steps_per_split, job.steps - first_step)};
}

// A position in the rows of a job's terms, which moves DEPTH rows at a time.
template <int DEPTH>
struct Cursor {
  int term;
  i64 row;

  __device__ __forceinline__ Cursor(const Table& table, const Share& share)
      : term(TERMS > 1 ? table.jobs[share.job].first_term : 0), row(i64(share.first_step) * DEPTH) {
    while (TERMS > 1 && row > 0 && row >= table.terms[term].rows)
      row -= (table.terms[term++].rows + DEPTH - 1) & -DEPTH;
  }

  // Moves on within a term or to the start of the next. After a job's last step it points nowhere.
  __device__ __forceinline__ void advance(const Table& table, int steps = 1) {
    row += steps * DEPTH;
    if (TERMS > 1 && row >= table.terms[term].rows) ++term, row = 0;
  }
};

// How much of [start, start + limit) lies below `size`.
__device__ __forceinline__ int extent(i64 size, i64 start, int limit) {
  return int(max(min(size - start, i64(limit)), i64(0)));
}

// Tells the compiler that an address is global, which spares it generic accesses.
template <class T>
__device__ __forceinline__ T* in_global(u64 address) {
  return static_cast<T*>(__cvta_global_to_generic(address));
}

template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T at[N];
};

template <class T>
__device__ __forceinline__ Sum to_sum(T value) {
  if constexpr (sizeof(T) == 2) return widen(value, INPUT);
  else return value;
}
