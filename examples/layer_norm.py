"""Layer normalisation. A block keeps one row in registers, so two passes over it read memory once."""

import torch.nn.functional as F
from common import DEVICE, check, halves, pick

import tilecore
import tilecore.language as T

REALISTIC = {"M": 16384, "N": 5120}
SMALL = {"M": 5, "N": 1000}


@tilecore.jit
def layer_norm(x, gain, bias, epsilon=1e-5, threads=256):
    M, N = T.dynamic("M"), T.const("N")  # a new N compiles again, and a new M does not
    x: T.Tensor((M, N), "float16")
    gain: T.Tensor((N,), "float16")
    bias: T.Tensor((N,), "float16")
    out = T.empty((M, N), "float16")
    with T.Kernel(M, threads=threads) as row:
        values, squares = (T.alloc_fragment((N,), "float32") for _ in range(2))
        total, energy = (T.alloc_fragment((1,), "float32") for _ in range(2))
        T.copy(x[row, :], values)
        T.reduce_sum(values, total, dim=0)
        for j in T.Parallel(N):
            values[j] -= total[0] / N
            squares[j] = values[j] * values[j]
        T.reduce_sum(squares, energy, dim=0)
        for j in T.Parallel(N):
            out[row, j] = values[j] * T.rsqrt(energy[0] / N + epsilon) * gain[j] + bias[j]
    return out


def main(device=DEVICE):
    M, N = pick(device, REALISTIC, SMALL).values()
    x, gain, bias = halves(device, (M, N), (N,), (N,))
    x += 3
    check("layer norm", layer_norm(x, gain, bias), F.layer_norm(x.float(), (N,), gain.float(), bias.float()))


if __name__ == "__main__":
    main()
