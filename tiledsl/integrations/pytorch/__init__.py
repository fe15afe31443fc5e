"""Operations as `torch.library` operations. These modules are imported only once torch is."""
