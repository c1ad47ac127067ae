"""Reading the collectives of a program's text. `tests/cuda` reads the compiler's own."""

from jaxrm.parallel.collectives import Collective, collectives

PROGRAM = """HloModule step, is_scheduled=true

%product (a: bf16[8,8]) -> bf16[8,8] {
  %a = bf16[8,8]{1,0} parameter(0)
  ROOT %dot = bf16[8,8]{1,0} dot(%a, %a), lhs_contracting_dims={1}, rhs_contracting_dims={0}
}

%sum (b: bf16[8,8]) -> bf16[8,8] {
  %b = bf16[8,8]{1,0} parameter(0)
  ROOT %add = bf16[8,8]{1,0} add(%b, %b)
}

%wrapped (c: f32[8,8]) -> f32[2,8] {
  %c = f32[8,8]{1,0} parameter(0)
  ROOT %scatter = f32[2,8]{1,0} reduce-scatter(%c), dimensions={0}, to_apply=%sum
}

%up (x: bf16[2,8]) -> bf16[8,8] {
  %x = bf16[2,8]{1,0} parameter(0)
  %first = (bf16[2,8]{1,0}, bf16[8,8]{1,0}) all-gather-start(%x), dimensions={0}
  %plus = bf16[8,8]{1,0} fusion(%x), kind=kLoop, calls=%sum
  %first.done = bf16[8,8]{1,0} all-gather-done(%first)
  %both = ((bf16[2,8], bf16[2,8]), (bf16[8,8], bf16[8,8])) all-gather-start(%x, %x)
  %times = bf16[8,8]{1,0} fusion(%first.done), kind=kCustom, calls=%product
  ROOT %both.done = (bf16[8,8]{1,0}, /*index=1*/bf16[8,8]{1,0}) all-gather-done(%both)
}

%down (y: f32[8,8]) -> f32[2,8] {
  %y = f32[8,8]{1,0} parameter(0), metadata={op_name="jit(f)/transpose(jvp())/while/body"}
  %start = ((f32[8,8]), f32[2,8]) async-start(%y), calls=%wrapped
  %gemm = (f32[8,8], s8[0]) custom-call(%y, %y), custom_call_target="__cublas$gemm"
  ROOT %done = f32[2,8]{1,0} async-done(%start)
}

ENTRY %main (z: f32[4]) -> f32[4] {
  %z = f32[4]{0} parameter(0)
  %one = f32[4] while(%z), condition=%sum, body=%up, backend_config={"known_trip_count":{"n":"3"}}
  %two = f32[4] while(%z), condition=%sum, body=%down, backend_config={"known_trip_count":{"n":"2"}}
  ROOT %total = f32[4]{0} all-reduce(%z), to_apply=%sum
}
"""


def test_only_a_matrix_product_counts_as_overlap():
    assert collectives(PROGRAM) == [
        Collective("all-gather", "forward", bytes=128, runs=3, overlapped=False),
        Collective("all-gather", "forward", bytes=256, runs=3, overlapped=True),
        Collective("reduce-scatter", "backward", bytes=64, runs=2, overlapped=True),
        Collective("all-reduce", "outside", bytes=16, runs=1, overlapped=False),
    ]
