// The sm_90a instructions that grad_add_wgmma.cu is made of. Shared addresses are 32-bit.
#pragma once
#include "dtypes.cuh"

// The driver's CUtensorMap.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

// Orders this thread's ordinary accesses to shared memory with those of TMA and wgmma.
__device__ __forceinline__ void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Shows this thread's new barriers to the other block, which may use them after `start_cluster`.
__device__ __forceinline__ void fence_barrier_inits() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

__device__ __forceinline__ void start_cluster() {
  __syncwarp();
  asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::
                   : "memory");
}

// A block's barriers must outlive the other's last arrival at them.
__device__ __forceinline__ void end_cluster() {
  __syncwarp();
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

struct Barrier {
  u32 address;

  __device__ __forceinline__ void init(u32 arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;"
                 :
                 : "r"(address), "r"(arrivals)
                 : "memory");
  }

  __device__ __forceinline__ void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" : : "r"(address) : "memory");
  }

  // At the barrier that has this one's place in a block of the cluster.
  __device__ __forceinline__ void arrive_in(u32 rank) const {
    u32 there;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(there) : "r"(address), "r"(rank));
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" : : "r"(there) : "memory");
  }

  __device__ __forceinline__ void arrive_expecting(u32 bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 :
                 : "r"(address), "r"(bytes)
                 : "memory");
  }

  // Traps after 2^35 ns (34 s) instead of hanging the card. A sound wait takes microseconds; the
  // margin is for a card that is shared or under a sanitizer.
  __device__ __forceinline__ void wait(u32 parity) const {
    asm volatile("{\n"
                 ".reg .pred ready, patient;\n"
                 ".reg .s64 deadline, now;\n"
                 "mbarrier.try_wait.parity.shared::cta.b64 ready, [%0], %1;\n"
                 "@ready bra DONE;\n"
                 "mov.u64 deadline, %%globaltimer;\n"
                 "add.s64 deadline, deadline, 0x800000000;\n"
                 "AGAIN:\n"
                 "mbarrier.try_wait.parity.shared::cta.b64 ready, [%0], %1;\n"
                 "@ready bra DONE;\n"
                 "mov.u64 now, %%globaltimer;\n"
                 "setp.lt.s64 patient, now, deadline;\n"
                 "@patient bra AGAIN;\n"
                 "trap;\n"
                 "DONE:\n"
                 "}"
                 :
                 : "r"(address), "r"(parity)
                 : "memory");
  }
};

// What lies outside the tensor arrives as zeros, and counts towards the barrier's bytes.
__device__ __forceinline__ void load_box(u32 target, const TensorMap& map, int column, int row,
                                         Barrier landed) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%2, %3}], [%4];"
               :
               : "r"(target), "l"(&map), "r"(column), "r"(row), "r"(landed.address)
               : "memory");
}

// The same, into both blocks of a pair. Each one's barrier counts the bytes.
__device__ __forceinline__ void load_box_for_both(u32 target, const TensorMap& map, int column,
                                                  int row, Barrier landed) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
               ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;"
               :
               : "r"(target), "l"(&map), "r"(column), "r"(row), "r"(landed.address), "h"(u16(3))
               : "memory");
}

__device__ __forceinline__ void prefetch_box(const TensorMap& map, int column, int row) {
  asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];"
               :
               : "l"(&map), "r"(column), "r"(row));
}

// Sets or adds to a box in global memory, skipping what lies outside the tensor.
__device__ __forceinline__ void write_box(const TensorMap& map, int column, int row, u32 source,
                                          bool overwrite) {
  if (overwrite)
    asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];"
                 :
                 : "l"(&map), "r"(column), "r"(row), "r"(source)
                 : "memory");
  else
    asm volatile("cp.reduce.async.bulk.tensor.2d.global.shared::cta.add.bulk_group"
                 " [%0, {%1, %2}], [%3];"
                 :
                 : "l"(&map), "r"(column), "r"(row), "r"(source)
                 : "memory");
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Waits until all but this thread's last PENDING write_box calls have read their source.
template <int PENDING>
__device__ __forceinline__ void wait_for_box_sources() {
  asm volatile("cp.async.bulk.wait_group.read %0;" : : "n"(PENDING) : "memory");
}

__device__ __forceinline__ void wait_for_box_writes() {
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}

// Describes 16 rows of 128-byte-swizzled boxes, 64 columns each and `box_bytes` apart.
__device__ __forceinline__ u64 describe(u32 address, u32 box_bytes) {
  constexpr u64 EIGHT_ROWS = 1024, SWIZZLE_128 = 1;
  return (address & 0x3ffff) / 16 | box_bytes / 16 << 16 | EIGHT_ROWS / 16 << 32 |
         SWIZZLE_128 << 62;
}

#define SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SUMS_16(i) SUMS_4(i), SUMS_4(i + 4), SUMS_4(i + 8), SUMS_4(i + 12)
#define SUMS_64(i) SUMS_16(i), SUMS_16(i + 16), SUMS_16(i + 32), SUMS_16(i + 48)
#define ALL_SUMS SUMS_64(0), SUMS_64(64)

// The five 1s: add to the sums, negate neither operand, and transpose both.
#define WGMMA(TYPE)                                                                            \
  asm volatile(                                                                                \
      "wgmma.mma_async.sync.aligned.m64n256k16.f32." TYPE "." TYPE " {"                        \
      "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "                 \
      "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "       \
      "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "       \
      "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, "       \
      "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, "       \
      "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, "       \
      "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, " \
      "%111, %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, "   \
      "%125, %126, %127}, %128, %129, 1, 1, 1, 1, 1;"                                          \
      : ALL_SUMS                                                                               \
      : "l"(left), "l"(right)                                                                  \
      : "memory")

// Starts sums[64 x 256] += left^T right over 16 rows, as a warpgroup.
template <int DTYPE>
__device__ __forceinline__ void wgmma(float (&sums)[128], u64 left, u64 right) {
  if constexpr (DTYPE == FLOAT16) WGMMA("f16");
  else WGMMA("bf16");
}

// These two name the sums so that the compiler moves no use of them across.
__device__ __forceinline__ void begin_wgmmas(float (&sums)[128]) {
  asm volatile("wgmma.fence.sync.aligned;" : ALL_SUMS::"memory");
}

template <int PENDING>
__device__ __forceinline__ void wait_for_wgmmas(float (&sums)[128]) {
  asm volatile("wgmma.wait_group.sync.aligned %128;" : ALL_SUMS : "n"(PENDING) : "memory");
}

__device__ __forceinline__ void commit_wgmmas() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
