// The tables of an optimizer step. cuaccum/tables.py has their twins and explains the fields.
#pragma once
#include "tiles.cuh"

constexpr int HYPERPARAMETERS = 14;
constexpr int PARTIAL_SUMS = 1024;
constexpr int CHECKSUM = PARTIAL_SUMS;
constexpr int USED_COUNT = CHECKSUM + 1;
constexpr int USED_FLAGS = USED_COUNT + 1;
constexpr int SKIPS = 0, DISAGREEMENTS = 1;

struct alignas(16) Segment {
  const void* grad;
  float* master;
  void* weight;
  float* state1;
  float* state2;
  i64 size;
  int first_chunk, tensor, grad_dtype, weight_dtype;
  float* state3;
  double share;
  float* scales;
  i64 start;
};

struct Coefficients {
  float lr, beta1, beta2, eps, weight_decay, lars_coeff;
  float nesterov, always_adapt, trust_clip, use_master_param_norm;
  float decoupled_decay, dampening, maximize, amsgrad;
  float one_minus_beta1, one_minus_beta2, correction1, correction2, inflow;
  float grad_factor1, grad_factor2, active, compressed;
  u32 seed;
};

struct Decision {  // cuaccum.tables.DECISION
  double multiplier;
  const float* device_multiplier;
  double max_grad_norm;
  i64 skip_nonfinite;
  double* outcome;
  float* clip_factor;
  float* scale;
  i64* streaks;
  double growth_factor;
  i64 growth_interval;
  double backoff_factor;
  i64 backoff_interval;
  double min_scale;
  i64 checksum;
  const u32* fingerprint;
  double checksum_weight;
  double largest_norm;
  i64* mailbox;

  // What turns a gradient sum into the gradient, before any clipping.
  __device__ __forceinline__ double factor() const {
    double factor = multiplier;
    if (device_multiplier) factor *= *device_multiplier;
    if (scale) factor /= *scale;
    return factor;
  }
};

struct Step {  // StepArrays, then two of its lengths
  const Segment* segments;
  const int* chunk_segments;
  const int* tensor_chunks;
  const int* tensor_groups;
  const double* hyperparameters;
  i64* counts;
  double* totals;
  Coefficients* coefficients;
  double2* chunk_norms;
  double2* tensor_norms;
  i64 chunks, tensors;
};
