"""Modules, kernels and launches."""

import math
import threading
from functools import cache

import numpy as np

from .counts import Counts, Waste
from .engine import blocks, entry, global_races, op, state
from .engine.problems import PROBLEMS
from .errors import Fault, Unsupported
from .parse import parse
from .program import ModuleMemory, Program
from .workspace import MAX_SHARED_BYTES, MAX_WARPS, Workspace

INSTRUCTION_LIMIT = 100_000_000
_DIRECTIVES = {
    "maxntid",
    "reqntid",
    "minnctapersm",
    "maxnreg",
    "explicitcluster",
    "reqnctapercluster",
}
_MAX_GRID, _MAX_BLOCK = (2**31 - 1, 65535, 65535), (1024, 1024, 64)
_LOCK = threading.Lock()
_workspace = cache(Workspace)


def _coordinates(index, sizes):
    return index % sizes[0], index // sizes[0] % sizes[1], index // (sizes[0] * sizes[1])


class Kernel:
    def __init__(self, function, program, memory):
        self.name, self._program, self._memory = function.name, program, memory
        directives = function.directives
        if unknown := directives.keys() - _DIRECTIVES:
            raise Unsupported(f"{self.name}: directive .{min(unknown)}")
        self.parameter_sizes = [parameter.size for parameter in function.parameters]
        self.static_shared_bytes = program.static_shared_bytes
        self._cluster, *others = directives.get("reqnctapercluster", [1])
        if self._cluster > state.MAX_CLUSTER or math.prod(others) > 1:
            raise Unsupported(f"{self.name}: a cluster other than two blocks along x")
        shares_registers = (program.code["op"] == op.SET_REGISTERS).any()
        if self._cluster > 1 and (self.static_shared_bytes or shares_registers):
            raise Unsupported(f"{self.name}: static shared memory or setmaxnreg in a cluster")
        required = directives.get("reqntid")
        self._required_block = required and (*required, 1, 1)[:3]
        self.max_threads = math.prod(required or directives.get("maxntid", [1024]))
        # The most registers that ptxas may give a thread, which setmaxnreg then redistributes.
        resident = self.max_threads * directives.get("minnctapersm", [1])[0]
        self._registers = directives.get("maxnreg", [min(65536 // resident, 255)])[0] // 8 * 8
        self._warp_bytes = blocks.warp_bytes(len(program.register_bits), program.local_bytes)
        fields = {
            "code": program.code.ctypes.data,
            "lists": program.lists.ctypes.data,
            "constants": program.constant_rows.ctypes.data + program.constant_rows[0].nbytes,
            "constant_bytes": program.constant_rows[0].nbytes,
            "cluster": self._cluster,
            "poisoned": program.poisoned.ctypes.data,
            "poisoned_count": len(program.poisoned),
            "register_count": len(program.register_bits),
            "local_bytes": program.local_bytes,
            "granule_shift": program.granule_shift,
            "variables": memory.data.ctypes.data,
            "variable_bytes": len(memory.data),
            "parameter_bytes": program.parameter_bytes,
            "uses_wgmma": program.uses_wgmma,
        }
        self._fields = [fields[name] for name in state.KERNEL_FIELDS.split()]

    def _check_shape(self, grid, block, shared_bytes):
        for name, sizes, limits in (("grid", grid, _MAX_GRID), ("block", block, _MAX_BLOCK)):
            if len(sizes) != 3 or not all(0 < n <= m for n, m in zip(sizes, limits, strict=True)):
                raise Fault(f"{self.name}: {name} {sizes} is not three sizes from 1 to {limits}")
        if math.prod(block) > self.max_threads:
            raise Fault(f"{self.name}: block {block} has more than {self.max_threads} threads")
        if self._required_block and tuple(block) != self._required_block:
            raise Fault(f"{self.name}: block {block} is not the required {self._required_block}")
        if not 0 <= shared_bytes <= MAX_SHARED_BYTES - self.static_shared_bytes:
            raise Fault(f"{self.name}: no GPU has {shared_bytes} bytes of dynamic shared memory")
        if grid[0] % self._cluster:
            raise Fault(f"{self.name}: grid {grid} is not of whole clusters of {self._cluster}")
        if self._cluster * blocks.block_warps(math.prod(block), self._cluster) > MAX_WARPS:
            raise Unsupported(f"{self.name}: a cluster of more than {MAX_WARPS} warps")
        if math.prod(grid) > global_races.MAX_BLOCKS:
            raise Unsupported(f"{self.name}: more than {global_races.MAX_BLOCKS} blocks")

    def _pack(self, args):
        sizes = [len(argument) for argument in args]
        if sizes != self.parameter_sizes:
            raise Fault(f"{self.name}: arguments of {sizes} bytes for {self.parameter_sizes}")
        packed = bytearray(self._program.parameter_bytes)
        for offset, argument in zip(self._program.parameter_offsets, args, strict=True):
            packed[offset : offset + len(argument)] = argument
        return np.frombuffer(packed, np.uint8)

    def launch(
        self, grid, block, args, shared_bytes, allocations, schedule="forward", seed=0,
        *, instruction_limit=INSTRUCTION_LIMIT, traced=False,
    ):  # fmt: skip
        """Runs the kernel on host memory, within the sorted (start, end) rows of `allocations`.

        `args` holds the bytes of each parameter. `seed` shuffles the blocks, and drives the random
        schedule. A block that runs more than `instruction_limit` warp instructions is endless.
        """
        if schedule not in state.SCHEDULES:
            raise ValueError(f"schedule is {schedule!r}; use one of {state.SCHEDULES}")
        self._check_shape(grid, block, shared_bytes)
        parameters = self._pack(args)
        ranges = np.zeros((len(allocations) + 1, 4), np.int64)
        ranges[:-1, :2] = np.reshape(allocations, (-1, 2))
        traffic = np.zeros((len(self._program.code), 5), np.int64)
        block_count = math.prod(grid)
        warp_count = self._cluster * blocks.block_warps(math.prod(block), self._cluster)
        trace = np.empty(state.MAX_ACCESSES, state.ACCESS) if traced else None
        order = np.zeros(block_count, np.int64)
        published = np.empty((block_count, warp_count, 2), np.int64)
        with _LOCK:
            space = _workspace()
            fields = [
                *self._fields, *space.addresses, *grid, *block, parameters.ctypes.data,
                self.static_shared_bytes + shared_bytes, shared_bytes,
                ranges.ctypes.data, len(allocations), traffic.ctypes.data,
                space.thread_memory(warp_count * self._warp_bytes),
                order.ctypes.data, published.ctypes.data,
                state.SCHEDULES.index(schedule), seed % 2**63, instruction_limit, self._registers,
                trace.ctypes.data if traced else 0,
            ]  # fmt: skip
            space.fields[: len(fields)] = fields
            try:
                entry.engine()(space.address)
            except state.Stopped:
                _workspace.cache_clear()  # its shadow state was left in the middle of a block
                raise self._error(space.machine, grid, block) from None
            return self._counts(space.machine, ranges[:-1], traffic, trace)

    def _error(self, machine, grid, block):
        error, message = PROBLEMS[machine["problem"]]
        texts, first, second = self._program.texts, int(machine["first"]), int(machine["second"])
        other = f"`{texts[second]}`" if "{other}" in message else ""
        rank, warp = divmod(int(machine["warp"]), int(machine["block_warps"]))
        thread = 32 * warp + max(int(machine["lane"]), 0)
        index = int(machine["block"]) * self._cluster + rank
        return error(
            f"{self.name}: {message.format(first, second, other=other)}\n"
            f"  at `{texts[machine['pc']]}`, block {_coordinates(index, grid)}, "
            f"thread {_coordinates(thread, block)}"
        )

    def _counts(self, machine, ranges, traffic, trace):
        used = np.flatnonzero(traffic[:, 0] | traffic[:, 3])
        traffic = traffic[used]
        waste = [
            Waste(self._program.texts[pc], requests + shared, sectors - ideal, conflicts)
            for pc, (requests, sectors, ideal, shared, conflicts) in zip(
                used.tolist(), traffic.tolist(), strict=True
            )
            if sectors > ideal or conflicts
        ]
        waste.sort(key=lambda item: -item.excess_sectors - item.bank_conflicts)
        read, written = ranges[:, 2], ranges[:, 3]
        widths = {width: n for width, n in enumerate(machine["bytes_by_width"].tolist()) if n}
        return Counts(
            int(read.sum()), int(written.sum()), read, written, widths,
            *traffic.sum(axis=0).tolist(), int(machine["instructions"]), waste,
            None if trace is None else trace[: machine["trace_length"]].copy(),
        )  # fmt: skip


class Module:
    """Decodes every kernel of a PTX text, or raises Unsupported."""

    def __init__(self, ptx_text):
        functions, variables = parse(ptx_text)
        memory = ModuleMemory(variables)
        self.kernels = {
            name: Kernel(function, Program(function, functions, variables, memory), memory)
            for name, function in functions.items()
            if function.is_kernel
        }
