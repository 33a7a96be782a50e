"""Loss scaling: how gradients are kept inside fp16's narrow range.

The loss is a mean over the whole batch, so each token's gradient is tiny. On its way back through
the layers it is held in fp16, which rounds anything under 3e-8 to zero: an fp32 sum cannot bring
that back. Multiply the loss by a scale, and all gradients grow with it; the step divides it out.

Too large a scale overflows fp16 at 65504, and the right one moves as the model learns. So a
LossScaler searches: on an overflow it skips the step and halves the scale, and after a run of
clean steps it doubles it. bf16 has the range of fp32 and needs none of this.

By default the scale starts at 2^16, doubles after 2000 clean steps, and never falls below 1. This
lesson starts at 2^42 and doubles after 10, to show in a short run what happens in a long one.
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np
from course import choose_device, positive, relative_error, save_figure

import cuaccum as ca

TOKENS, WIDTH = 64, 32
MICRO_BATCHES = 2**16  # a batch of four million tokens, for which one micro-batch stands in


class Classifier:
    def __init__(self, xp, dtype):
        rng = np.random.default_rng(0)
        self.x = xp.asarray(rng.normal(size=(TOKENS, WIDTH)).astype(dtype))
        self.labels = xp.asarray(rng.integers(WIDTH, size=TOKENS))
        weights = rng.normal(0, WIDTH**-0.5, (2, WIDTH, WIDTH)).astype(dtype)
        self.weights = [ca.Parameter(xp.asarray(weight)) for weight in weights]

    def backward(self, scale):
        tape, (first, second) = ca.Tape(), self.weights
        logits = tape.linear(tape.tanh(tape.linear(self.x, first)), second)
        loss = tape.cross_entropy(logits, self.labels)
        tape.backward(loss, scale=scale / MICRO_BATCHES)
        return float(loss.data)


def gradient(xp, dtype, scale):
    """The first layer's, with the scale divided out again."""
    model = Classifier(xp, dtype)
    model.backward(scale)
    return model.weights[0].main_grad / scale


def train(xp, dtype, steps, scaler=None):
    """The last loss, and for each step its scale and whether it overflowed."""
    model, path = Classifier(xp, dtype), []
    opt = ca.SGD(model.weights, lr=1.0, scaler=scaler)
    while opt.step_count < steps:  # a skipped step does not count
        scale = float(scaler.scale) if scaler else 1.0  # for the plot: backward takes the array too
        loss = model.backward(scale)
        path.append((scale, opt.step(grad_multiplier=MICRO_BATCHES).found_inf))
    return loss, path


def draw(errors, path):
    figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
    left.semilogy(list(errors), list(errors.values()), "o-")
    overflowed = [power for power, error in errors.items() if not np.isfinite(error)]
    left.axvspan(min(overflowed), max(overflowed), color="C3", alpha=0.2, label="overflow")
    left.set(title="Too small a scale underflows", xlabel="log₂ of the scale")
    left.set(ylabel="relative error of the fp16 gradient")
    powers, skipped = np.log2([scale for scale, _ in path]), [skip for _, skip in path]
    right.plot(powers, drawstyle="steps-post")
    right.plot(np.flatnonzero(skipped), powers[skipped], "xC3", label="overflow: step skipped")
    right.set(
        title="The scaler stays just under overflow", xlabel="step", ylabel="log₂ of the scale"
    )
    left.legend(loc="upper center")
    right.legend()
    save_figure(figure, "03_loss_scaling")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=positive, default=200)
    steps, (xp, device) = parser.parse_args(argv).steps, choose_device()

    exact = gradient(xp, "float32", 1.0)
    errors = {p: relative_error(gradient(xp, "float16", 2.0**p), exact) for p in range(0, 45, 4)}
    print(f"An fp16 gradient beside the fp32 one, on {device}\n\nscale  relative error")
    for power, error in errors.items():
        print(f"2^{power:<4}", f"{error:.1e}" if np.isfinite(error) else "overflow")

    scaler = ca.LossScaler(init_scale=2.0**42, growth_interval=10)
    losses = {"fp32": train(xp, "float32", steps)[0], "fp16": train(xp, "float16", steps)[0]}
    losses["fp16, scaled"], path = train(xp, "float16", steps, scaler)
    print(f"\nThe loss after {steps} updates; the scaler skipped {len(path) - steps} more\n")
    for name, loss in losses.items():
        print(f"{name:13} {loss:.4f}")
    draw(errors, path)
    return errors, losses, path


if __name__ == "__main__":
    main()
