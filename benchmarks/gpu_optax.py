"""optax's LAMB, compiled as one program whose state is donated."""

import os

from benchmarks.gpu_problem import MAX_NORM, OPTIONS, Stepper


def lamb(problem, platform="gpu"):
    # Else JAX takes three quarters of the card when it starts.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import jax
    import optax

    device = jax.devices(platform)[0]
    lr, (b1, b2), eps, decay = (OPTIONS[name] for name in ("lr", "betas", "eps", "weight_decay"))
    clip = optax.clip_by_global_norm(MAX_NORM)
    rule = optax.chain(clip, optax.lamb(lr, b1=b1, b2=b2, eps=eps, weight_decay=decay))

    def advance(state, grads):
        moves, moments = rule.update(grads, state["moments"], state["masters"])
        masters = optax.apply_updates(state["masters"], moves)
        weights = [master.astype("bfloat16") for master in masters]
        return {"masters": masters, "moments": moments, "weights": weights}

    masters = [weight.astype("float32") for weight in problem.weights]
    with jax.default_device(device):
        start = {"masters": masters, "moments": rule.init(masters), "weights": problem.weights}
    # All are committed to the device, as results are: else the second step would compile again.
    state, grads = jax.device_put((start, problem.grads), device)
    compiled = jax.jit(advance, donate_argnums=0, keep_unused=True)

    def step():
        state.update(compiled(dict(state), grads))

    def read(i):
        return [jax.device_get(state[name][i]) for name in ("masters", "weights")]

    # JAX has a stream of its own, which our events do not see.
    return Stepper(step, read, wait=lambda: jax.block_until_ready(state["weights"][-1]))
