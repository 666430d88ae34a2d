"""Runs a matrix product and attention, and checks both against torch: on the GPU, or else in the emulator."""

import attention
import gemm

if __name__ == "__main__":
    gemm.main()
    attention.main()
