"""retarget.py LLVM CODE_OBJECT KERNEL OUTPUT: one kernel's amdgcn IR as an x86-64 shared object.

The rig's clang embeds each code object's optimised IR. This rewrites that IR line by line, so that
it keeps the GPU's semantics on x86 and calls the runtime for what only a GPU has.
"""

from __future__ import annotations

import os
import re
import struct
import subprocess
import sys
from pathlib import Path

SHARED_SLOT, SHARED_OFFSET = 256 * 1024, 64 * 1024  # as in runtime.h
TYPE = r"(?:<\d+ x \w+>|\w+)"
POINTER = r"ptr(?: addrspace\((?P<space>\d)\))?"
UNCHECKED_SPACES = ("4", "5")  # constant and private memory
FLOAT_BITS = {"half": 16, "bfloat": 16, "float": 32, "double": 64}
WAVE_WIDE = re.compile(r"@rig_(ds_bpermute|ballot_i\d+|exec_i\d+|readfirstlane|wave_barrier)\(")
GPU_ONLY = re.compile(
    r',? addrspace\(\d\)| #\d+| syncscope\("[^"]*"\)|,? comdat(\([^)]*\))?| amdgpu_kernel| noalias'
    r"|, !(invariant.load|tbaa|noalias[.a-z]*|alias.scope|amdgpu\.[\w.]+) !\d+"
)


def embedded_bitcode(elf: bytes) -> bytes:
    (table,) = struct.unpack_from("<Q", elf, 40)
    count, names_index = struct.unpack_from("<HH", elf, 60)
    sections = [struct.unpack_from("<IIQQQQ", elf, table + 64 * i) for i in range(count)]
    for name, _, _, _, offset, size in sections:
        if elf.startswith(b".llvmbc\0", sections[names_index][4] + name):
            return elf[offset : offset + size]
    sys.exit("the code object has no embedded IR: it was not built with the rig's clang")


def split_arguments(text: str) -> list[str]:
    """The comma-separated items of `text`, up to its first unmatched parenthesis."""
    items, depth = [""], 0
    for character in text:
        depth += (character in "(<[{") - (character in ")>]}")
        if depth < 0:
            break
        if character == "," and depth == 0:
            items.append("")
        else:
            items[-1] += character
    return [item.strip() for item in items if item.strip()]


def lanes_and_element(type_: str) -> tuple[int, str]:
    vector = re.fullmatch(r"<(\d+) x (\w+)>", type_)
    return (int(vector[1]), vector[2]) if vector else (1, type_)


def byte_size(type_: str) -> int:
    lanes, element = lanes_and_element(type_)
    bits = 64 if element == "ptr" else FLOAT_BITS.get(element) or int(element[1:])
    return (lanes * bits + 7) // 8


def mangled(type_: str) -> str:
    lanes, element = lanes_and_element(type_)
    name = f"f{FLOAT_BITS[element]}" if element in FLOAT_BITS else element
    return f"v{lanes}{name}" if type_ != element else name


def memory_checks(line: str) -> list[str]:
    """The runtime calls that vet what `line` is about to read or write."""

    def check(kind: str, pointer: str, size: str) -> list[str]:
        found = re.match(
            rf"(?:volatile )?{POINTER}(?: (?:no\w+|align \d+|\w+only|(?:deref|captures)\w*\([^)]*\)))* (?P<value>.*)",
            pointer,
        )
        assert found, line
        return (
            [] if found["space"] in UNCHECKED_SPACES else [f"call void @rig_check_{kind}(ptr {found['value']}, {size})"]
        )

    if access := re.match(rf"\s*(?:%\S+ = )?(load|store) (?:atomic )?(?:volatile )?(({TYPE}).*)", line):
        pointer = re.sub(
            r'( syncscope\("[^"]*"\))? (unordered|monotonic|acquire|release|seq_cst)$',
            "",
            split_arguments(access[2])[1],
        )
        return check(access[1], pointer, f"i64 {byte_size(access[3])}")
    if bulk := re.search(r"call void @llvm\.mem(cpy|move|set)\S*?\((.*)", line):
        target, source, size = split_arguments(bulk[2])[:3]
        size = "i64 " + size.split()[-1]
        return ([] if bulk[1] == "set" else check("load", source, size)) + check("store", target, size)
    return []


class Retargeter:
    def __init__(self, kernel: str) -> None:
        self.kernel = kernel
        self.parameters: list[str] = []
        self.shared_types: list[str] = []
        self.declarations = {f"declare void @rig_check_{kind}(ptr, i64)" for kind in ("load", "store")}
        self.sites = 0

    def module(self, ir: str) -> str:
        lines = []
        for line in ir.splitlines():
            if re.match(r"target |attributes |\$|@llvm\.(compiler\.)?used", line):
                continue
            for part in [*memory_checks(line), self.shared_variable(line)]:
                part = GPU_ONLY.sub("", part).replace("addrspacecast", "bitcast")
                for step in (self.intrinsic, self.saturating_cast, self.quiet_division, self.signature):
                    part = step(part)
                lines.append(part)
        return "\n".join([*lines, *sorted(self.declarations), *self.entry(), *self.description(ir), ""])

    def shared_variable(self, line: str) -> str:
        found = re.match(r"(@\S+) = .*addrspace\(3\) global (.*?)(?: undef| poison)?(?:, comdat)?, align", line)
        if not found:
            return line
        offset = len(self.shared_types) * SHARED_SLOT + SHARED_OFFSET
        self.shared_types.append(found[2])
        return f"{found[1]} = hidden alias i8, getelementptr (i8, ptr @rig_shared_slots, i64 {offset})"

    def intrinsic(self, line: str) -> str:
        if same := re.match(rf"(.* = ).*call .*@llvm\.canonicalize\S*\(({TYPE}) (?:noundef )?(.*)\)", line):
            return f"{same[1]}bitcast {same[2]} {same[3]} to {same[2]}"
        # clang 17 finds the active lanes in the `exec` register.
        line = re.sub(r"@llvm\.read_register\.(i\d+)\(metadata[^)]*\)", r"@llvm.amdgcn.exec.\1()", line)
        line, renamed = re.subn(
            r"@llvm\.(?:amdgcn\.([\w.]+)|(trap))", lambda m: "@rig_" + (m[1] or m[2]).replace(".", "_"), line
        )
        if not renamed:
            return line
        line = line.replace(" immarg", "").replace("tail call", "call")
        self.sites += 1
        site = "i32" if line.startswith("declare") else f"i32 {self.sites}"
        return WAVE_WIDE.sub(lambda m: f"{m[0]}{site}, ", line).replace(", )", ")")

    def saturating_cast(self, line: str) -> str:
        """The GPU saturates, and turns NaN into 0; x86 gives INT_MIN."""
        found = re.match(rf"(.* = )fpto([su])i ({TYPE}) (\S+) to ({TYPE})$", line)
        if not found:
            return line
        result, sign, source, value, target = found.groups()
        function = f"@llvm.fpto{sign}i.sat.{mangled(target)}.{mangled(source)}"
        self.declarations.add(f"declare {target} {function}({source})")
        return f"{result}call {target} {function}({source} {value})"

    def quiet_division(self, line: str) -> str:
        """Division by zero does not trap on the GPU, and stock softmax takes `% 0`."""
        found = re.match(rf"(\s*%(\S+) = [su](?:div|rem)(?: exact)? ({TYPE}) .*, )(%\S+)$", line)
        if not found:
            return line
        operation, name, type_, divisor = found.groups()
        flags = re.sub(r"i\d+", "i1", type_)
        return (
            f"%zero.{name} = icmp eq {type_} {divisor}, zeroinitializer\n"
            f"%one.{name} = zext {flags} %zero.{name} to {type_}\n"
            f"%divisor.{name} = or {type_} {divisor}, %one.{name}\n"
            f"{operation}%divisor.{name}"
        )

    def signature(self, line: str) -> str:
        if not (line.startswith("define") and f"@{self.kernel}(" in line):
            return line
        self.parameters = split_arguments(line.split(f"@{self.kernel}(")[1])
        return re.sub(r' byref\((?:%"[^"]*"|[^)]*)\)', "", line)

    def entry(self) -> list[str]:
        """A function that calls the kernel with hipLaunchKernel's array of argument addresses."""
        body, arguments = [], []
        for i, parameter in enumerate(self.parameters):
            body += [f"%slot{i} = getelementptr ptr, ptr %arguments, i64 {i}", f"%address{i} = load ptr, ptr %slot{i}"]
            if " byref(" in parameter:
                arguments.append(f"ptr %address{i}")
                continue
            type_ = re.findall(r'<[^>]*>|\[.*\]|\{.*\}|%"[^"]*"|\S+', parameter)[0]
            extension = "".join(word for word in (" signext", " zeroext") if word in parameter)
            body.append(f"%value{i} = load {type_}, ptr %address{i}, align 1")
            arguments.append(f"{type_}{extension} %value{i}")
        call = f"call void @{self.kernel}({', '.join(arguments)})"
        return ["define void @rig_entry(ptr %arguments) {", *body, call, "ret void", "}"]

    def description(self, ir: str) -> list[str]:
        wave_size = 64 if "+wavefrontsize64" in ir else 32
        launch_bound = min(map(int, re.findall(r'"amdgpu-flat-work-group-size"="\d+,(\d+)"', ir)), default=1024)
        count = len(self.shared_types)
        sizes = [f"i64 ptrtoint (ptr getelementptr ({type_}, ptr null, i32 1) to i64)" for type_ in self.shared_types]
        return [
            f"@rig_wave_size = constant i32 {wave_size}",
            f"@rig_launch_bound = constant i32 {launch_bound}",
            f"@rig_shared_count = constant i32 {count}",
            f"@rig_shared_sizes = constant [{count + 1} x i64] [{', '.join([*sizes, 'i64 0'])}]",
            f"@rig_shared_slots = protected global [{count * SHARED_SLOT + 1} x i8] zeroinitializer, align 4096",
        ]


def main(llvm: str, code_object: str, kernel: str, output: str) -> None:
    def run(*command: str | Path, stdin: bytes | None = None) -> bytes:
        return subprocess.run(command, input=stdin, stdout=subprocess.PIPE, check=True).stdout

    bitcode = embedded_bitcode(elf := Path(code_object).read_bytes())
    newer = re.search(rb"clang version (2\d\.\d+\.\d+)", elf)  # its IR needs its own tools
    llvm = f"{Path(llvm).with_name(f'llvm-{newer[1].decode()}') if newer else llvm}/bin"
    ir = run(f"{llvm}/llvm-extract", "-S", "--recursive", "--keep-const-init", f"--func={kernel}", "-", stdin=bitcode)
    draft = f"{output}.{os.getpid()}"
    target = ("-mtriple=x86_64-linux-gnu", "-mcpu=x86-64-v3", "-relocation-model=pic", "-filetype=obj")
    run(f"{llvm}/llc", "-O1", *target, "-o", f"{draft}.o", stdin=Retargeter(kernel).module(ir.decode()).encode())
    run("gcc", "-shared", f"{draft}.o", "-o", draft, Path(__file__).with_name("libamdhip64.so"), "-lm")
    os.unlink(f"{draft}.o")
    os.replace(draft, output)


if __name__ == "__main__":
    main(*sys.argv[1:])
