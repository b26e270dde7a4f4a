"""amd_back_end.py LIBLLVM ARCH BITCODE OUTPUT: optimises and compiles device code, through LLVM's C interface."""

import ctypes
import functools
import sys
from ctypes import byref, c_char_p, c_void_p

library, arch, bitcode, output = (argument.encode() for argument in sys.argv[1:])
llvm = ctypes.CDLL(library.decode())
TRIPLE, AGGRESSIVE, POSITION_INDEPENDENT, OBJECT_FILE = b"amdgcn-amd-amdhsa", 3, 2, 1


def pointer_from(function, *arguments):
    function.restype = c_void_p
    return c_void_p(function(*arguments))


def checked(function, *arguments):
    if function(*arguments, byref(message := c_char_p())):
        sys.exit(message.value.decode())


for part in ("TargetInfo", "Target", "TargetMC", "AsmPrinter", "AsmParser"):
    getattr(llvm, f"LLVMInitializeAMDGPU{part}")()
buffer, module, target = c_void_p(), c_void_p(), c_void_p()
checked(llvm.LLVMCreateMemoryBufferWithContentsOfFile, bitcode, byref(buffer))
checked(llvm.LLVMParseBitcodeInContext, pointer_from(llvm.LLVMContextCreate), buffer, byref(module))
checked(llvm.LLVMGetTargetFromTriple, TRIPLE, byref(target))
machine = pointer_from(llvm.LLVMCreateTargetMachine, target, TRIPLE, arch, b"", AGGRESSIVE, POSITION_INDEPENDENT, 0)
options = pointer_from(llvm.LLVMCreatePassBuilderOptions)
if pointer_from(llvm.LLVMRunPasses, module, b"default<O3>", machine, options):
    sys.exit("the optimiser failed")
checked(functools.partial(llvm.LLVMVerifyModule, module, 2))  # 2 returns its findings
checked(llvm.LLVMTargetMachineEmitToFile, machine, module, output, OBJECT_FILE)
