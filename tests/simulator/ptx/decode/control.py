"""Branches, calls, warp collectives and barriers."""

from ..engine import op
from ..engine.state import WHOLE_WARP
from ..errors import Unsupported
from .memory import COMBINATIONS, note_write, place
from .statement import PRED, U32, Target, decodes


def _target(s, name):
    if not isinstance(found := s.lookup(name), Target):
        raise Unsupported(f"{name} is not a label")
    return found


@decodes("bra")
def branch(s):
    s.take("uni")
    s.emit(op.BRANCH, targets=[_target(s, s.unpack(1)[0])])


@decodes("brx")
def branch_indexed(s):
    s.need("idx")
    s.take("uni")
    index, table = s.unpack(2)
    choices = _target(s, table).choices
    s.emit(op.BRANCH_INDEXED, a=s.value(index, U32), targets=choices, count=len(choices))


@decodes("ret", "exit", "trap")
def leave(s):
    s.take("uni")
    if s.opcode == "ret" and s.frame.end:
        s.emit(op.BRANCH, targets=[s.frame.end])
    else:
        s.emit(op.TRAP if s.opcode == "trap" else op.EXIT)


@decodes("call")
def call(s):
    s.take("uni")
    if not s.operands[0].startswith("("):
        s.operands.insert(0, "()")
    results, name, arguments = s.unpack(2, 3)
    if s.guard:
        raise Unsupported("a predicated call")
    results, arguments = ([s.lookup(x) for x in s.vector(t or "")] for t in (results, arguments))
    s.program.inline(name, results, arguments, s.frame)


@decodes("nanosleep")
def sleep(s):
    s.emit(op.SLEEP, s.type("u32"), a=s.value(s.unpack(1)[0], U32))


@decodes("activemask")
def active_mask(s):
    s.simple(op.ACTIVE_MASK, s.type("b32"))


@decodes("shfl")
def shuffle(s):
    modes = {
        "up": op.SHUFFLE_UP,
        "down": op.SHUFFLE_DOWN,
        "bfly": op.SHUFFLE_XOR,
        "idx": op.SHUFFLE_INDEX,
    }
    s.need("sync")
    d, *sources = s.unpack(5)
    (d, in_range), values = s.pair(d), [s.value(source, U32) for source in sources]
    s.emit(op.SHUFFLE, s.type("b32"), d, *values, outputs=[in_range], mode=modes[s.need(*modes)])


@decodes("vote", "match", "redux")
def poll(s):
    s.need("sync")
    d, a, members = s.unpack(3)
    if s.opcode == "vote":
        modes = {"all": op.ALL, "any": op.ANY, "uni": op.UNIFORM, "ballot": op.BALLOT}
        code, mode, kind, source = op.VOTE, modes[s.need(*modes)], s.type("pred", "b32"), PRED
    elif s.opcode == "match":
        s.need("any")
        code, mode, kind, source = op.MATCH, 0, U32, s.type("b32", "b64")
    else:
        code, mode = op.REDUCE, COMBINATIONS[s.need("add", "min", "max", "and", "or", "xor")]
        kind = source = s.type("u32", "s32", "b32")
    s.emit(code, kind, s.register(d), s.value(a, source), e=s.value(members, U32), mode=mode)


@decodes("elect")
def elect(s):
    s.need("sync")
    d, members = s.unpack(2)
    leader, is_leader = s.pair(d)
    s.emit(op.ELECT, U32, leader, outputs=[is_leader], e=s.value(members, U32))


@decodes("bar", "barrier")
def barrier(s):
    if s.take("warp"):
        s.need("sync")
        return s.emit(op.WARP_SYNC, e=s.value(s.unpack(1)[0], U32), flags=op.ANY_PLACE)
    if s.take("cluster"):
        s.need("aligned")
        code = op.CLUSTER_ARRIVE if s.need("arrive", "wait") == "arrive" else op.CLUSTER_WAIT
        return s.emit(code, e=WHOLE_WARP, flags=op.RELAXED * bool(s.take("relaxed")))
    s.take("cta")
    aligned, action = s.take("aligned") or s.opcode == "bar", s.need("sync", "arrive", "red")
    if action == "red":
        modes = {"popc": op.POPULATION, "and": op.ALL, "or": op.ANY}
        code, kind = op.BARRIER_REDUCE, s.type("u32", "pred")
        fields = {"c": s.value(s.operands.pop(), PRED), "mode": modes[s.need(*modes)]}
        d = s.register(s.operands.pop(0))
    else:
        code, kind, d = op.BARRIER_SYNC if action == "sync" else op.BARRIER_ARRIVE, U32, None
        fields = {"flags": 0 if aligned else op.ANY_PLACE}
    name, threads = s.unpack(2 if action == "arrive" else 1, 2)
    name, threads = s.value(name, U32), s.value(threads or "0", U32)
    return s.emit(code, kind, d, name, threads, e=WHOLE_WARP, **fields)


@decodes("setmaxnreg")
def set_registers(s):
    s.need("inc", "dec")
    s.need_all("sync.aligned.u32")
    count = s.number(s.unpack(1)[0])
    if count not in range(24, 257, 8):
        raise Unsupported("the count must be a multiple of 8 in 24..256")
    s.emit(op.SET_REGISTERS, e=WHOLE_WARP, count=count)


@decodes("mbarrier")
def mbarrier(s):
    action = s.need("init", "inval", "arrive", "try_wait")
    s.need("b64")
    if action in ("arrive", "try_wait"):
        s.take("release" if action == "arrive" else "acquire")
        s.take("cta")
        d = s.register(s.operands.pop(0))
    fields = place(s, s.operands.pop(0), "shared", "shared::cta")
    if action == "arrive" and s.take("shared::cluster"):
        fields |= {"space": op.SHARED, "flags": op.IN_CLUSTER}
    if action == "init":
        note_write(s, op.SHARED, 8)
        s.emit(op.MBARRIER_INIT, b=s.value(s.unpack(1)[0], U32), **fields)
    elif action == "inval":
        s.emit(op.MBARRIER_INVALIDATE, **fields)
    elif action == "try_wait":
        s.need("parity")
        s.emit(op.MBARRIER_WAIT, PRED, d, b=s.value(s.unpack(1, 2)[0], U32), **fields)
    elif s.take("expect_tx"):
        s.emit(op.MBARRIER_ARRIVE, b=1, c=s.value(s.unpack(1)[0], U32), **fields)
    else:
        s.emit(op.MBARRIER_ARRIVE, b=s.value(s.unpack(0, 1)[0] or "1", U32), **fields)
