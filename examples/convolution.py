"""A 2D convolution of channels-last images, as a product with the matrix of patches, which is never stored."""

import torch.nn.functional as F
from common import DEVICE, check, halves, pick

import tilecore
import tilecore.language as T

REALISTIC = {"batch": 32, "side": 56, "channels": 128, "filters": 256, "window": 3, "stride": 1, "pad": 1}
SMALL = {"batch": 2, "side": 17, "channels": 24, "filters": 40, "window": 3, "stride": 2, "pad": 1}


@tilecore.jit(out_idx=-1)
def convolution(batch, side, channels, filters, window, stride, pad, tile_m=128, tile_n=128, tile_k=32, stages=3):
    out_side = (side + 2 * pad - window) // stride + 1
    pixels, depth = batch * out_side**2, window**2 * channels

    @T.prim_func
    def convolve(
        images: T.Tensor((batch, side, side, channels), "float16"),
        weights: T.Tensor((window, window, channels, filters), "float16"),
        out: T.Tensor((batch, out_side, out_side, filters), "float16"),
    ):
        with T.Kernel(T.ceildiv(filters, tile_n), T.ceildiv(pixels, tile_m), threads=256) as (col, row):
            patches, w_tile = T.alloc_shared((tile_m, tile_k), "float16"), T.alloc_shared((tile_k, tile_n), "float16")
            acc = T.alloc_fragment((tile_m, tile_n), "float32")
            w_matrix, out_matrix = T.reshape(weights, (depth, filters)), T.reshape(out, (pixels, filters))
            T.clear(acc)
            for step in T.Pipelined(T.ceildiv(depth, tile_k), num_stages=stages):
                T.im2col(images, patches, row, step, window, stride, 1, pad)
                T.copy(w_matrix[step * tile_k, col * tile_n], w_tile)
                T.gemm(patches, w_tile, acc)
            T.copy(acc, out_matrix[row * tile_m, col * tile_n])

    return convolve


def main(device=DEVICE):
    sizes = pick(device, REALISTIC, SMALL)
    batch, side, channels, filters, window, stride, pad = sizes.values()
    images, weights = halves(device, (batch, side, side, channels), (window, window, channels, filters))
    want = F.conv2d(images.float().permute(0, 3, 1, 2), weights.float().permute(3, 2, 0, 1), None, stride, pad)
    check("convolution", convolution(**sizes)(images, weights), want.permute(0, 2, 3, 1))


if __name__ == "__main__":
    main()
