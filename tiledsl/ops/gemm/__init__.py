"""Operations built on GEMM."""
