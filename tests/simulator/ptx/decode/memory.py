"""Loads, stores, atomics, address conversions, fences and cp.async."""

from ..engine import op
from ..engine.state import RANK_SHIFT
from ..errors import Unsupported
from .statement import PRED, SPACES, U32, U64, decodes

SCOPES = ("cta", "gpu", "sys")
_EVICTIONS = ("evict_normal", "evict_unchanged", "evict_first", "evict_last", "no_allocate")
_HINTS = (
    *("ca", "cg", "cs", "lu", "cv", "wb", "wt", "L2::64B", "L2::128B", "L2::256B"),
    *(f"{level}::{eviction}" for level in ("L1", "L2") for eviction in _EVICTIONS),
)
COMBINATIONS = {
    "add": op.BY_ADD,
    "min": op.BY_MIN,
    "max": op.BY_MAX,
    "and": op.BY_AND,
    "or": op.BY_OR,
    "xor": op.BY_XOR,
    "inc": op.BY_INCREMENT,
    "dec": op.BY_DECREMENT,
    "exch": op.BY_EXCHANGE,
    "cas": op.BY_COMPARE_AND_SWAP,
}


def drop_hints(s):
    """Cache hints change no result. A cache policy is the last operand."""
    while s.take(*_HINTS):
        pass
    if s.take("L2::cache_hint"):
        s.value(s.operands.pop(), U64)


def place(s, text, *spaces):
    """The fields of an address operand. With no state space it is generic."""
    space = SPACES.get(s.take(*(spaces or SPACES)), op.GENERIC)
    base, offset, symbol = s.address(text)
    if symbol and (space == op.GENERIC or (space, symbol.space) == (op.PARAMETERS, op.LOCAL)):
        space = symbol.space
    elif symbol and space != symbol.space:
        raise Unsupported("the variable is in another state space")
    return {"a": base, "offset": offset, "space": space}


def note_write(s, space, size):
    """The race detector's granule is the narrowest write to shared memory."""
    if space == op.SHARED:
        s.program.shared_write_sizes.add(size)
    elif space == op.GENERIC:
        s.program.generic_write_sizes.add(size)


def _ordering(s):
    semantics = s.take("weak", "volatile", "relaxed", "acquire", "release", "acq_rel")
    if s.take(*SCOPES) == "cta" and "shared" not in s.text:
        raise Unsupported("block scope outside shared memory")
    releases = op.RELEASE if semantics in ("release", "acq_rel") else 0
    return releases | (op.STRONG if semantics not in (None, "weak") else 0)


@decodes("ld", "ldu", "st")
def access(s):
    hint = op.EVICT_FIRST * ("cs" in s.modifiers)
    drop_hints(s)
    kind, count = s.type(), int((s.take("v2", "v4") or "v1")[1])
    data, address = s.unpack(2)[:: -1 if s.opcode == "st" else 1]
    fields, names, size = place(s, address), s.vector(data), count * kind.bits // 8
    if len(names) != count or not 1 <= size <= 16:
        raise Unsupported("an access of this size")
    if s.opcode == "st":
        note_write(s, fields["space"], size)
        values = [s.value(name, kind) for name in names]
        flags = op.WRITE | hint | _ordering(s)
        return s.emit(op.STORE, kind, inputs=values, count=count, flags=flags, **fields)
    registers = [s.register(name) for name in names]
    keep = (1 << min(register.bits for register in registers)) - 1
    if fields["space"] == op.PARAMETERS and isinstance(fields["a"], int):
        start = fields["a"] + fields["offset"]
        if 0 <= start <= s.program.parameter_bytes - size and start % size == 0:
            for i, register in enumerate(registers):
                s.emit(op.PARAMETER, kind, register, offset=start + i * size // count, keep=keep)
            return None
    flags = op.READ | hint | _ordering(s) | op.READ_ONLY * bool(s.take("nc") or s.opcode == "ldu")
    return s.emit(op.LOAD, kind, outputs=registers, count=count, keep=keep, flags=flags, **fields)


@decodes("atom", "red")
def atomic(s):
    drop_hints(s)
    name, kind = s.need(*COMBINATIONS), s.type()
    if s.opcode == "red":
        s.operands.insert(0, "_")
    d, address, *sources = s.unpack(4 if name == "cas" else 3)
    fields = place(s, address, "global", "shared", "shared::cta") | {"mode": COMBINATIONS[name]}
    if kind.format is not None:
        if name != "add" or kind.is_pair:
            raise Unsupported("this atomic operation on floats")
        s.take("noftz")
        fields |= {"mode": op.BY_FLOAT_ADD, "format": kind.format}
    note_write(s, fields["space"], kind.bits // 8)
    fields |= zip("bc", (s.value(source, kind) for source in sources), strict=False)
    flags = op.READ | op.WRITE | op.STRONG | _ordering(s)
    s.emit(op.ATOMIC, kind, s.register(d), count=1, flags=flags, **fields)


@decodes("cvta")
def convert_address(s):
    to_space, space = s.take("to"), SPACES[s.need(*SPACES)]
    symbol = s.lookup(s.unpack(2)[1])
    space = getattr(symbol, "space", space)
    s.program.has_generic_shared |= space == op.SHARED
    s.simple(op.SUBTRACT if to_space else op.ADD, s.type("u64"), U64, b=space << op.SPACE_SHIFT)


@decodes("mapa")
def map_address(s):
    s.need("shared::cluster")
    d, address, rank = s.unpack(3)
    own = s.compute(op.AND, U32, s.value(address, U32), (1 << RANK_SHIFT) - 1)
    block = s.compute(op.SHIFT_LEFT, U32, s.value(rank, U32), RANK_SHIFT)
    s.emit(op.OR, s.type("u32"), s.register(d), own, block)


@decodes("isspacep")
def test_space(s):
    space, (d, a) = SPACES[s.need("global", "shared", "shared::cta", "local")], s.unpack(2)
    top = s.compute(op.SHIFT_RIGHT, U64, s.value(a, U64), op.SPACE_SHIFT)
    s.emit(op.COMPARE, PRED, s.register(d), top, space, mode=op.EQUAL)


@decodes("membar", "fence")
def fence(s):
    if s.take("proxy"):
        if s.take("tensormap::generic"):  # kernels here never rewrite a map, so it orders nothing
            s.need(*SCOPES)
            s.need("acquire", "release")
            return s.emit(op.NOTHING)
        s.need("async")
        covers_shared = s.take("global", "shared::cta", "shared::cluster") != "global"
        return s.emit(op.PROXY_FENCE if covers_shared else op.NOTHING)
    if s.take("mbarrier_init"):
        s.need_all("release.cluster")
        return s.emit(op.INIT_FENCE)
    releases = s.take("sc", "acq_rel", "release", "acquire") != "acquire"
    return s.emit(op.FENCE if s.need("gl", *SCOPES) != "cta" and releases else op.NOTHING)


@decodes("prefetch", "prefetchu")
def prefetch(s):
    fields = place(s, s.unpack(1)[0])
    if not s.take("tensormap"):
        s.need("L1", "L2", "L2::evict_last", "L2::evict_normal")
        return s.emit(op.NOTHING)
    window = 0 if fields["space"] == op.GENERIC else fields["space"] << op.SPACE_SHIFT
    address = s.compute(op.ADD, U64, fields["a"], fields["offset"] + window)
    return s.emit(op.CHECK_TENSOR_MAP, b=address)


@decodes("createpolicy")
def create_policy(s):
    s.need("fractional")
    drop_hints(s)
    s.emit(op.MOVE, s.type("b64"), s.register(s.unpack(1, 2)[0]), 0)


def group_operation(s, kind):
    """Emits commit_group, wait_group or wait_all, if the statement is one of them."""
    name = s.take("commit_group", "wait_group", *(["wait_all"] if kind == op.PLAIN_COPIES else []))
    if name in ("commit_group", "wait_all"):
        s.emit(op.COMMIT_COPIES, mode=kind)
    if name in ("wait_group", "wait_all"):
        newest_left = s.number(s.unpack(1)[0]) if name == "wait_group" else 0
        s.emit(op.WAIT_COPIES, mode=kind, count=newest_left)
    return name


@decodes("cp")
def copy(s):
    if "bulk" in s.modifiers:
        return False
    s.need("async")
    if group_operation(s, op.PLAIN_COPIES):
        return None
    sizes = (16,) if s.need("ca", "cg") == "cg" else (4, 8, 16)
    drop_hints(s)
    target, source, size, limit = s.unpack(3, 4)
    fields, size = place(s, target, "shared", "shared::cta"), s.number(size)
    s.need("global")
    if size not in sizes or fields["space"] != op.SHARED:
        raise Unsupported("a copy of this size, or not to shared memory")
    note_write(s, op.SHARED, size)
    limit = s.value(limit, U32) if limit else size
    if getattr(limit, "bits", 32) == 1:  # ignore-src
        limit = s.compute(op.SELECT, U32, 0, size, limit)
    base, offset, _ = s.address(source)
    return s.emit(op.COPY, b=base, c=limit, e=offset, count=size, **fields)
