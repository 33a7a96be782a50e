"""Which kernels can do some work, and which one does it unless the caller says."""

from cuaccum.cuda import tuned
from cuaccum.cuda.device import Gpu
from cuaccum.cuda.grad_add import blas, repack
from cuaccum.cuda.grad_add.kernels import OURS
from cuaccum.cuda.grad_add.work import Work, is_16_bit

KERNELS = (*OURS, "cublas")

# In multiply-adds for each term. A term below LARGE takes less time than a second launch does.
LARGE = 2**27
WORTH_REPACKING = 2**22
# Terms of at most this many rows are bound by the accumulator's traffic, not by arithmetic.
SHORT_ROWS = {"mma": 512, "simt": 64}
SHORT_ROWS_FROM_HOPPER = 128  # for "mma", which there reaches only a part of the cores' rate


def shape_class(work: Work) -> str:
    """Names the calls that share a ranking: those alike once sizes round up to powers of two."""
    largest = max(work.products, key=lambda it: it.p * it.q * sum(term[2] for term in it.terms))
    terms = len(largest.terms)
    rows = sum(term[2] for term in largest.terms) // max(terms, 1)
    sizes = (largest.p, largest.q, rows, terms, len(work.products))
    name = "{} {}x{} rows={} terms={} jobs={}".format(
        work.dtype.name, *(1 << max(size - 1, 0).bit_length() for size in sizes)
    )
    if is_16_bit(largest.matrix):
        name += " 16-bit-output"
    if work.dtype.itemsize == 2 and not repack.is_packed(largest):
        name += " strided"
    return name


def choose(gpu: Gpu, work: Work) -> str:
    """The kernel for `kernel="auto"`. It follows from shapes and stored results; nothing is timed.

    Ours must be measured to win before they take long products from cuBLAS.
    """
    for kernel in tuned.rankings(gpu.name).get(shape_class(work), []) if work.products else []:
        if kernel in KERNELS and not obstacle(kernel, gpu, work):
            return kernel

    terms = outputs = multiply_adds = 0
    for product in work.products:
        for _, _, rows in product.terms:
            terms += 1
            outputs += product.p * product.q
            multiply_adds += product.p * product.q * rows
    ours = "simt" if obstacle("mma", gpu, work) else "mma"

    large = multiply_adds >= LARGE * terms > 0
    short_rows = SHORT_ROWS[ours]
    if large and not obstacle("wgmma", gpu, work):
        ours = "wgmma"
    elif ours == "mma" and 90 <= gpu.arch < 120:
        short_rows = SHORT_ROWS_FROM_HOPPER
    # Here one launch that touches each accumulator once beats a call for each term.
    short_group = terms > 1 and multiply_adds <= short_rows * outputs
    if large and not short_group and not obstacle("cublas", gpu, work):
        return "cublas"
    if multiply_adds < WORTH_REPACKING * terms and not all(map(repack.is_packed, work.products)):
        return "simt"
    return ours


def obstacle(kernel: str, gpu: Gpu, work: Work) -> str | None:
    """Why the kernel cannot do this work on this GPU now, or None if it can."""
    if kernel == "simt":
        return None
    if kernel == "cublas":
        return blas.obstacle(gpu, work)
    if work.dtype.itemsize != 2:
        return f"it takes float16 or bfloat16 inputs, not {work.dtype}"
    if kernel == "mma":
        return None if gpu.arch >= 80 else f"it needs sm_80 or later, not sm_{gpu.arch}"
    if gpu.arch != 90:
        return f"it needs sm_90, not sm_{gpu.arch}"
    for product in work.products:
        if is_16_bit(product.matrix):
            return "it needs a float32 accumulator for the weight"
        if (product.matrix[0] | 4 * product.q) % 16:
            return "each row of the weight's accumulator must start on a multiple of 16 bytes"
        if max(product.p, product.q, *(term[2] for term in product.terms)) > 2**30:
            return "its sizes must be at most 2**30"
    return None
