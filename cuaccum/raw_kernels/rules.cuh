// The update rules, one element at a time. cuaccum/cpu/rules.py has their twins.
//
// g is the unscaled and clipped gradient, p the fp32 weight, m and v the states. `advance` moves
// the states, and `descent` is then subtracted from p. `rate` is lr times the trust ratio.
#pragma once
#include "step.cuh"

struct Equations {
  using H = const Coefficients&;
  static __device__ double trust_ratio(H h, double weight_norm, double probe_norm) { return 1.0; }
};

struct AdamW : Equations {
  static __device__ void advance(H h, float rate, float g, float p, float& m, float& v) {
    m = h.beta1 * m + h.one_minus_beta1 * g;
    v = h.beta2 * v + h.one_minus_beta2 * g * g;
  }
  static __device__ float descent(H h, float rate, float g, float p, float m, float v) {
    return rate * (m * h.correction1 / (sqrtf(v * h.correction2) + h.eps) + h.weight_decay * p);
  }
};

struct Lamb : AdamW {
  static __device__ double trust_ratio(H h, double weight_norm, double probe_norm) {
    if (weight_norm == 0 || probe_norm == 0 || !(h.always_adapt || h.weight_decay)) return 1.0;
    return h.trust_clip ? fmin(weight_norm / probe_norm, 1.0) : weight_norm / probe_norm;
  }
};

struct Adam : AdamW {
  static __device__ void advance(H h, float rate, float g, float p, float& m, float& v) {
    AdamW::advance(h, rate, g + h.weight_decay * p, p, m, v);
  }
  static __device__ float descent(H h, float rate, float g, float p, float m, float v) {
    return rate * (m * h.correction1 / (sqrtf(v * h.correction2) + h.eps) + h.decoupled_decay * p);
  }
};

// With a third state, `descent` is given the largest v so far.
using Amsgrad = Adam;
using AmsgradW = AdamW;

struct Adamax : Equations {
  static __device__ void advance(H h, float rate, float g, float p, float& m, float& v) {
    g += h.weight_decay * p;
    m = h.beta1 * m + h.one_minus_beta1 * g;
    v = fmaxf(fabsf(g) + h.eps, h.beta2 * v);
  }
  static __device__ float descent(H h, float rate, float g, float p, float m, float v) {
    return rate * (m * h.correction1 / v);
  }
};

struct SGD : Equations {  // beta1 is the momentum
  static __device__ void advance(H h, float rate, float g, float p, float& m, float& v) {
    m = h.beta1 * m + h.inflow * (g + h.weight_decay * p);
  }
  static __device__ float descent(H h, float rate, float g, float p, float m, float v) {
    return rate * (h.nesterov ? g + h.weight_decay * p + h.beta1 * m : m);
  }
};

struct Lars : Equations {  // beta1 is the momentum
  static __device__ double trust_ratio(H h, double weight_norm, double probe_norm) {
    if (weight_norm == 0 || probe_norm == 0 || !h.weight_decay) return 1.0;
    return h.lars_coeff * weight_norm / (probe_norm + h.weight_decay * weight_norm + h.eps);
  }
  static __device__ void advance(H h, float rate, float g, float p, float& m, float& v) {
    m = h.beta1 * m + rate * (g + h.weight_decay * p);
  }
  static __device__ float descent(H h, float rate, float g, float p, float m, float v) { return m; }
};

struct DecayedAdagrad : Equations {  // beta2 is the decay
  static __device__ void advance(H h, float rate, float g, float p, float& m, float& v) {
    m = h.beta2 * m + h.one_minus_beta2 * g * g;
  }
  static __device__ float descent(H h, float rate, float g, float p, float m, float v) {
    return rate * (g / (sqrtf(m) + h.eps));
  }
};

// m is the velocity. Where a tensor is compressed, v collects the updates that have yet to be sent.
struct DgcMomentum : Equations {
  static __device__ void advance(H h, float rate, float g, float p, float& m, float& v) {
    g += h.weight_decay * p;
    m = h.compressed && h.nesterov ? h.beta1 * (m + g) : h.beta1 * m + g;
    if (h.compressed) v += h.nesterov ? m + g : m;
  }
  static __device__ float descent(H h, float rate, float g, float p, float m, float v) {
    return h.compressed ? 0.0f : SGD::descent(h, rate, g, p, m, v);
  }
};
