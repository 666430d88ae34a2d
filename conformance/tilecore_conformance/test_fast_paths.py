"""A target that has a feature uses it, gives right values with it, and gives them without it too."""

import re

import pytest

from .kernels import attention, check_attention, check_matmul, check_softmax, matmul, softmax

smoke = pytest.mark.smoke
SIZES = 256, 256, 192

# For each dtype, the features that multiply it, best first, with the instruction's name in the machine code.
PRODUCTS = {
    "float16": {"tcgen05": "UTCHMMA", "wgmma": "HGMMA", "mma.m16n8k16": "HMMA.16816", "mma.m16n8k8": "HMMA.1688",
                "mma.m8n8k4": "HMMA.884", "mfma": "v_mfma_f32"},
    "bfloat16": {"tcgen05": "UTCHMMA", "wgmma": "HGMMA", "mma.m16n8k16": "HMMA.16816", "mfma": "v_mfma_f32"},
    "float32": {"tcgen05": "UTCHMMA", "wgmma": "HGMMA", "tf32": "HMMA.1688", "mfma": "v_mfma_f32"},
    "int8": {"tcgen05.i8": "UTCIMMA", "wgmma": "IGMMA", "mma.m16n8k16": "IMMA.16832", "mma.m16n8k8": "IMMA.8816",
             "mfma": "v_mfma_i32"},
    "float8_e4m3fn": {"tcgen05": "UTCQMMA", "wgmma": "QGMMA", "mma.fp8": "QMMA", "mma.m16n8k8": "HMMA",
                      "mfma": "v_mfma_f32"},
}  # fmt: skip
LOADS = {"tcgen05": "UTMALDG", "wgmma": "UTMALDG", "tma": "UTMALDG|LDGSTS", "cp.async": "LDGSTS",
         "mfma": "global_load_dwordx4"}  # fmt: skip


def best(table, target):
    return next((name for feature, name in table.items() if feature in target.features), None)


@smoke
@pytest.mark.parametrize("dtype", PRODUCTS)
def test_a_plain_matmul_takes_the_best_instructions(build, device, target, machine_code, dtype):
    if (instruction := best(PRODUCTS[dtype], target)) is None:
        pytest.skip(f"{target.name} has no instruction for {dtype}")
    out_dtype = "int32" if dtype == "int8" else "float16"
    kernel = build(matmul(*SIZES, dtype, (128, 128, 32), 2, staged=False, out_dtype=out_dtype))
    check_matmul(kernel, device, *SIZES, dtype, out_dtype)
    code = machine_code(kernel)
    assert instruction in code
    assert re.search(best(LOADS, target) or "LDG", code)
    assert not re.search(r"\b(STL|LDL|scratch_(load|store)\w*)\b", code)


@pytest.mark.parametrize(
    ("feature", "technique", "sign"),
    [
        ("tma", "tma", "TMA"),
        ("tma", "warp_specialization", "producer"),
        ("wgmma", "persistent", "persistent"),
        ("wgmma", "multicast", "clusters"),
        ("wgmma", "wgmma", "by wgmma"),
        ("mma.m8n8k4", "prefetch", "one iteration ahead"),
        ("mma.m16n8k8", "tensor_cores", "mma|tcgen05"),
    ],
)
def test_a_technique_is_used_unless_it_is_turned_off(build, device, target, feature, technique, sign):
    if feature not in target.features:
        pytest.skip(f"{target.name} lacks {feature}")
    for disabled in [], [technique]:
        configs = {"tilecore.disable": disabled, "tilecore.persistent_blocks": 2}  # so that there are several waves
        kernel = build(matmul(*SIZES, tile=(128, 128, 32)), pass_configs=configs)
        check_matmul(kernel, device, *SIZES)
        chosen = [re.split(r"\w+ declined", line)[0] for line in kernel.explain().splitlines() if line[:1] == " "]
        assert bool(re.search(sign, "\n".join(chosen))) != bool(disabled)


@pytest.mark.parametrize(
    ("feature", "technique"),
    [
        *(
            ("wgmma", name)
            for name in ("warp_stores", "deepen", "overlap", "ping_pong", "setmaxnreg", "uniform_descriptors")
        ),
        ("mma.m8n8k4", "skip_masks"),
        ("cp.async", "schedules"),
    ],
)
def test_attention_is_right_without_a_technique(build, device, target, feature, technique):
    if feature not in target.features:
        pytest.skip(f"{target.name} lacks {feature}")
    program = attention(1, 512, 64, True, tk=128)
    usual, kernel = (
        build(program, pass_configs={"tilecore.disable": ["one_wave", *names]}) for names in ([], [technique])
    )
    check_attention(kernel, device, 1, 512, 64, True)
    assert kernel.get_kernel_source() != usual.get_kernel_source()


@pytest.mark.needs("mma.m16n8k8")
def test_attention_keeps_its_scores_in_registers(build, device):
    kernel = build(attention(1, 256, 64, True))
    check_attention(kernel, device, 1, 256, 64, True)
    assert "conversion:" not in kernel.explain()


@smoke
def test_a_row_reduction_needs_no_conversion(build, device):
    kernel = build(softmax(3, 2048))
    check_softmax(kernel, device, 3, 2048)
    assert "conversion:" not in kernel.explain()
