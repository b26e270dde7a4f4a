"""bf16 conversions against NVIDIA's results, and DeepSpeed's reductions, as device code."""

import lzma
import struct
import subprocess

import pytest
from stacks import CHECKOUT, CLUSTER, NEWEST, OLDEST, TESTS

OUR_HEADER = ("-std=c++17", "-include", CHECKOUT / "csrc/platform/compat.h")
HIPS = [
    NEWEST.but(rocm=rocm, gpu=gpu)
    for rocm, gpu in (("6.0", "gfx1100"), ("6.1", "gfx942"), ("6.2", "gfx1100"), ("6.3", "gfx942"))
]


def compiled(stack, name, folder, *flags):
    stack.run("hipcc", *flags, TESTS / f"programs/{name}.hip", "-o", folder / name)
    return folder / name


def table(name, base):
    lines = lzma.decompress((TESTS / f"reference/{name}.tsv.xz").read_bytes()).decode().splitlines()[1:]
    return {int(key, 16): [int(cell, base) % 2**64 for cell in cells] for key, *cells in map(str.split, lines)}


def differences_from_nvidia(stack, program):
    to_bf16, from_bf16 = table("int_to_bf16", 16), table("bf16_to_int", 10)
    inputs = sorted({*to_bf16, *from_bf16})
    output = subprocess.run(
        [program],
        input=struct.pack(f"{len(inputs)}Q", *inputs),
        env=stack.variables,
        stdout=subprocess.PIPE,
        check=True,
    )
    rows = dict(zip(inputs, struct.iter_unpack("14Q", output.stdout)))
    # An int32 is exact as a double, and an int16 as a float, so the last two columns follow from the table too.
    wrong = [key for key, cells in to_bf16.items() if [*rows[key][:6], *rows[key][12:]] != [*cells, cells[2], cells[0]]]
    return wrong + [key for key, cells in from_bf16.items() if list(rows[key][6:12]) != cells]


@pytest.mark.parametrize("stack", HIPS, ids=str)
def test_conversions_match_nvidia_bit_for_bit(stack, tmp_path):
    assert differences_from_nvidia(stack, compiled(stack, "bf16_tables", tmp_path, *OUR_HEADER)) == []
    plain = stack.run("hipcc", "-fsyntax-only", TESTS / "programs/bf16_tables.hip", status=1)
    assert "undeclared identifier '__short2bfloat16_rn'" in plain.stderr


@pytest.mark.parametrize(
    "stack", [HIPS[0], *(pytest.param(stack, marks=pytest.mark.full) for stack in HIPS[1:])], ids=str
)
def test_checksums_over_every_32_bit_input(stack, tmp_path):
    program = compiled(stack, "bf16_checksums", tmp_path, *OUR_HEADER, "--cuda-host-only", "-march=x86-64-v3")
    assert stack.run(program).stdout.split() == ["0000103fffffc200", "71d55495d5550fc0"]


def built_on(stack, op, program, folder, *without, flags=()):
    return compiled(stack, program, folder, *stack.script("stage_op", op, folder, *without), *flags)


@pytest.mark.parametrize("without", [(), ("bf16-rounding",)])
def test_deepspeeds_conversions_round_once(tmp_path, without):
    program = built_on(NEWEST, "inference_core_ops", "bf16_tables", tmp_path, *without, flags=["-DTHROUGH_DEEPSPEED"])
    assert bool(differences_from_nvidia(NEWEST, program)) == bool(without)


def reductions(stack, op, folder, *without, flags=()):
    lines = stack.run(built_on(stack, op, "reductions", folder, *without, flags=flags)).stdout.splitlines()
    return dict(line.split(": ", 1) for line in lines)


RIGHT = {**{str(2**power): f"{2**power} 5 -5" for power in range(11)}, "infinities": "inf -inf inf -inf"}


@pytest.mark.parametrize("op", ["transformer_inference", "inference_core_ops"])
@pytest.mark.parametrize("stack", [OLDEST, NEWEST, pytest.param(CLUSTER, marks=pytest.mark.full)], ids=str)
def test_reductions_are_right_in_both_copies_of_the_header(stack, op, tmp_path):
    assert reductions(stack, op, tmp_path) == RIGHT


@pytest.mark.parametrize(
    ("fix", "flags", "key", "symptom"),
    [
        ("short-block-reduction", [], "16", "0 0 0"),
        ("half-infinities", [], "infinities", "31744 64512 31744 64512"),
        ("warp-32", ["-DROCM_WAVEFRONT_SIZE=64"], "1024", "write out of bounds of shared memory"),
    ],
)
def test_each_reduction_fault_shows_without_its_fix(tmp_path, fix, flags, key, symptom):
    assert reductions(NEWEST, "inference_core_ops", tmp_path, fix, flags=flags)[key].startswith(symptom)
