"""What a kernel shows of its banks and its layouts."""

import re
import runpy
import warnings
from dataclasses import replace
from xml.etree import ElementTree

import pytest

import tilecore
import tilecore.language as T
from tilecore.errors import ArgumentError, TilecoreWarning
from tilecore_conformance.kernels import attention, matmul, softmax, weighted_rows


@pytest.mark.parametrize(("stride", "ways"), [(1, None), (2, 2), (3, None), (8, 8), (32, 32), (0, None)])
def test_bank_conflicts(stride, ways):
    @T.prim_func
    def kernel(x: T.Tensor((1024,)), out: T.Tensor((32,))):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((1024,), "float32")
            T.copy(x, tile)
            out[T.get_thread_binding()] = tile[T.get_thread_binding() * stride]

    found = re.findall(
        r"\* stride\]\n  banks: (\d+)-way conflict in tile", report := tilecore.compile(kernel).explain()
    )
    assert found == ([str(ways)] if ways else [])
    assert report.count("banks:") == len(found)


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_the_tiles_of_products_have_no_conflicts(target):
    for program in matmul(256, 256, 256), attention(1, 256, 64, True):
        assert "banks:" not in tilecore.compile(program, target=target).explain()


def test_a_warp_stores_float32_with_no_conflicts():
    report = tilecore.compile(matmul(8192, 8192, 256, staged=False, out_dtype="float32"), target="sm_90").explain()
    assert "each warp stores its own rows" in report and "banks:" not in report and " 0 bytes of stack" in report


def test_a_picture_of_an_accumulator(tmp_path):
    kernel = tilecore.compile(matmul(64, 32, 64, tile=(64, 32, 32), threads=128), target="sm_90")
    kernel.draw_layout("acc").save(tmp_path / "acc.svg")
    cells = [int(cell[2].text) for cell in ElementTree.parse(tmp_path / "acc.svg").getroot()[1:]]
    assert cells == [row // 16 * 32 + row % 8 * 4 + column % 8 // 2 for row in range(64) for column in range(32)]
    with pytest.raises(ArgumentError, match="they are: acc"):
        kernel.draw_layout("xs")


def test_a_name_that_turns_nothing_off_is_reported():
    def explained(*names, target="sm_90"):
        return tilecore.compile(
            matmul(4096, 4096, 2048, tile=(128, 256, 64)), target=target, pass_configs={"tilecore.disable": names}
        ).explain()

    with pytest.warns(TilecoreWarning, match="'cluster' turns nothing off; did you mean 'clusters'"):
        assert "in clusters" in explained("cluster")
    with warnings.catch_warnings(action="error"):
        assert "nothing off" not in explained("clusters", "deepen")
        assert "'clusters' turned nothing off" in explained("clusters", target="sm_80")


def explained_access(way):
    @T.prim_func
    def kernel(x: T.Tensor((256, 256), "float32"), out: T.Tensor((256, 256), "float32"), shift: T.int32):
        with T.Kernel(1, threads=64):
            if way == "down columns":
                for j in T.serial(255):
                    out[T.get_thread_binding(), j] = 1
            else:
                for i, j in T.Parallel(256, 128):
                    out[i, j] = x[i, j + (shift if way == "shifted" else 0)]

    return tilecore.compile(kernel, target="sm_90").explain()


@pytest.mark.parametrize(
    ("way", "text"),
    [
        ("plain", "access: x is read 16 bytes at a time, coalesced\n"),
        ("shifted", "x is read 4 bytes at a time, a warp touches 16 sectors where 4 would do; no wider, since a run's"),
        ("down columns", "out is written 4 bytes at a time, a warp touches 32 sectors where 4 would do"),
    ],
)
def test_the_width_and_coalescing_of_accesses(way, text):
    report = explained_access(way)
    assert text in report
    assert (text in report.split("\n\n")[1] and "costliest findings:" in report) == (way != "plain")


@pytest.mark.parametrize(
    ("threads", "shared_bytes", "registers", "expected"),
    [
        (256, 0, 32, (8, "threads")),
        (32, 0, 16, (32, "slots for blocks")),
        (128, 56 * 1024, 32, (4, "shared memory")),
        (128, 57 * 1024, 32, (3, "shared memory")),
        (256, 0, 33, (6, "registers")),
        (96, 0, 168, (4, "registers")),
    ],
)
def test_occupancy(threads, shared_bytes, registers, expected):
    kernel = tilecore.compile(softmax(3, 256), target="sm_90")
    assert kernel.target.occupancy(threads, shared_bytes, registers) == expected
    assert "an SM holds 16 blocks, 100% occupancy" in kernel.explain()


def test_a_target_that_does_not_say_what_an_sm_holds():
    target = replace(tilecore.compile(softmax(3, 256), target="sm_80").target, sm_threads=0)
    assert "occupancy unknown" in tilecore.compile(softmax(3, 256), target=target).explain()


@pytest.mark.parametrize(
    ("rows", "columns", "bounds"), [(3, 2048, "128, 1"), (9999, 2048, "128"), (9999, 64, "128, 1")]
)
def test_the_assembler_saves_registers_only_for_many_blocks_with_large_fragments(rows, columns, bounds):
    source = tilecore.compile(softmax(rows, columns), target="sm_90").get_kernel_source()
    assert f"__launch_bounds__({bounds})" in source


def test_a_grid_of_one_wave_keeps_registers_for_all_its_blocks():
    source = tilecore.compile(softmax(500, 2048), target="sm_90").get_kernel_source()
    assert "__launch_bounds__(128, 4)" in source  # 132 SMs


def test_ptx_names_the_users_lines(tmp_path):
    file = tmp_path / 'odd "name\\é.py'
    file.write_text(
        "import tilecore.language as T\n@T.prim_func\ndef kernel(out: T.Tensor(32, 'int32')):\n"
        "    with T.Kernel(1, threads=32):\n        out[T.get_thread_binding()] = 5\n"
    )
    kernel = tilecore.compile(runpy.run_path(str(file))["kernel"], target="sm_90")
    number = re.search(r'\.file\s+(\d+) ".*odd ', kernel.get_ptx())[1]
    assert re.search(rf"(\.loc\s+|inlined_at ){number} 5 ", kernel.get_ptx())
    assert "#line" not in kernel.get_kernel_source()


def test_the_notes_of_variants_are_labelled_and_not_repeated():
    report = tilecore.compile(matmul(T.dynamic("rows"), 1024, 4096), target="sm_90").explain()
    variants = re.findall(r"kernel (up_to_\d+|by_\d+x\d+)_", report)
    labels = re.findall(r"product: in ([\w, ]+): \S+ by wgmma", report)
    assert variants and sorted(", ".join(labels).split(", ")) == sorted(variants)
    for line in report.split("\n\n")[1:]:
        notes = re.sub(r"in (up_to|by)_[\w, ]+: ", "", line).splitlines()
        assert len(set(notes)) == len(notes)


@pytest.mark.parametrize(
    ("disabled", "outcome"),
    [([], "runs one iteration ahead"), (["fragments_ahead"], "does not run ahead: it is turned off")],
)
def test_a_load_into_a_fragment_has_one_note(disabled, outcome):
    report = tilecore.compile(weighted_rows(3), target="sm_80", pass_configs={"tilecore.disable": disabled}).explain()
    (note,) = re.findall(r"schedule: (?:the load of x|copy \w+ to weights) (.*)", report)
    assert note.startswith(outcome)
