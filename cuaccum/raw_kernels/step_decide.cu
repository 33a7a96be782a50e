#include "step.cuh"
#include "sums.cuh"

__device__ double bias_correction(double beta, i64 count) {
  double power = 1.0;
  for (; count > 0; count /= 2, beta *= beta) {
    if (count % 2) power *= beta;
  }
  return 1.0 / (1.0 - power);
}

__device__ void update_scale(const Decision& decision, bool found_inf) {
  i64 clean = found_inf ? 0 : decision.streaks[0] + 1;
  i64 overflowed = found_inf ? decision.streaks[1] + 1 : 0;
  if (overflowed >= decision.backoff_interval) {
    *decision.scale = fmax(*decision.scale * decision.backoff_factor, decision.min_scale);
    overflowed = 0;
  }
  if (clean >= decision.growth_interval) {
    const float grown = *decision.scale * decision.growth_factor;
    if (isfinite(grown)) *decision.scale = grown;
    clean = 0;
  }
  decision.streaks[0] = clean;
  decision.streaks[1] = overflowed;
}

// From step.totals: sets the coefficients and the outcome, adds to the counts and moves the loss
// scale. One block.
extern "C" __global__ void __launch_bounds__(THREADS)
    decide(const Step step, const __grid_constant__ Decision decision) {
  double factor = decision.factor();
  // The barrier in block_sum also keeps the scale from changing before every thread has read it.
  const double norm = sqrt(block_sum(step.totals, PARTIAL_SUMS));
  const double clip = norm > decision.max_grad_norm ? decision.max_grad_norm / norm : 1.0;
  if (decision.clip_factor) {
    if (threadIdx.x == 0) *decision.clip_factor = clip;
    return;
  }

  const bool agreed = step.totals[CHECKSUM] == 0;
  const bool any_used = agreed && step.totals[USED_COUNT] > 0;
  const bool found_inf =
      any_used && !(isfinite(float(norm)) && norm * clip <= decision.largest_norm);
  const bool updated = any_used && !(found_inf && decision.skip_nonfinite);
  factor *= clip;
  const double split = fabs(factor) < 0x1p-100 ? 0x1p-64 : 1.0;

  for (int tensor = threadIdx.x; tensor < step.tensors; tensor += THREADS) {
    Coefficients& h = step.coefficients[tensor];
    const bool active = updated && step.totals[USED_FLAGS + tensor] > 0;
    h.active = active;
    if (!active) continue;
    const i64 count = ++step.counts[1 + tensor];
    const double* group = step.hyperparameters + step.tensor_groups[tensor] * HYPERPARAMETERS;
#pragma unroll
    for (int i = 0; i < HYPERPARAMETERS; ++i) reinterpret_cast<float*>(&h)[i] = group[i];
    const double beta1 = group[1], beta2 = group[2];
    h.one_minus_beta1 = 1.0 - beta1;
    h.one_minus_beta2 = 1.0 - beta2;
    h.correction1 = bias_correction(beta1, count);
    h.correction2 = bias_correction(beta2, count);
    h.inflow = count == 1 || beta1 == 0 ? 1.0f : 1.0f - h.dampening;
    h.grad_factor1 = h.maximize ? -split : split;
    h.grad_factor2 = factor / split;
    h.seed = u32(count) * 0x9e3779b9u;
  }

  if (threadIdx.x == 0) {
    step.counts[0] += updated;
    decision.outcome[0] = agreed ? updated : -1;
    decision.outcome[1] = found_inf;
    decision.outcome[2] = float(norm);
    if (decision.mailbox) {
      const bool stuck = !decision.scale || *decision.scale <= float(decision.min_scale) ||
                         decision.backoff_factor == 1;
      if (!agreed) ++decision.mailbox[DISAGREEMENTS];
      else if (updated) decision.mailbox[SKIPS] = 0;
      else if (any_used && stuck) ++decision.mailbox[SKIPS];
    }
    if (decision.scale && any_used) update_scale(decision, found_inf);
  }
}
