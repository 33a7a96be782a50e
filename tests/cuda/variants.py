"""Every form in which a kernel source is compiled. Import it with a simulator installed."""

from itertools import product

from cuaccum.rules import RULES
from cuaccum.tables import MAX_TENSORS

ARCHITECTURES = (75, 80, 89, 90, 100, 120)


def grad_add_variants():
    from cuaccum.cuda.grad_add import kernels, repack

    found = [(repack.SOURCE, {}, 75, None)]
    for k in *kernels.OURS.values(), kernels.COLUMNS:
        extras = [{"STAGES": n} for n in kernels.MMA_STAGES] if k is kernels.MMA else [{}]
        for dtype, capacity, more in product(k.dtypes, k.capacities, extras):
            macros = kernels.macros(k, dtype, capacity) | more
            found.append((k.filename, macros, k.lowest_arch, k.exact_arch))
    return found


def variants():
    """(filename, defines, lowest architecture, the one exact target or None)."""
    from cuaccum.cuda import multi_tensor, step

    spans = {"SPAN_CAPACITY": multi_tensor.SPAN_CAPACITY}
    everywhere = [
        *((name, spans) for name in ("accumulate.cu", "fingerprint.cu", "norm.cu", "unscale.cu")),
        *(("step_measure.cu", {"USED_WORDS": step.used_words(n)}) for n in (1, MAX_TENSORS)),
        *(("step_update.cu", step.rule_macros(rule)) for rule in RULES.values()),
        ("step_cached.cu", step.rule_macros(RULES["Lamb"])),
        ("step_decide.cu", {}),
        ("step_sparse.cu", {}),
        *(("scatter_rows.cu", {"ROW_DTYPE": code}) for code in range(3)),
    ]
    found = [(name, defines, 75, None) for name, defines in everywhere]
    # Building is slow, so the compact formats of the rarer rules are left to the simulator's runs.
    for name, dtype in product(["AdamW", "Lamb"], ["bfloat16", "int8"]):
        rule = RULES[name]._replace(master_dtype="int16", state_dtype=dtype)
        found.append(("step_update.cu", step.rule_macros(rule), 75, None))
    return found + grad_add_variants()
