"""Linear attention: the gated delta rule, KDA, Mamba-2 and mLSTM, which share one set of chunked kernels."""
