"""Target-independent transforms: canonicalization, DCE, mask elimination, split-K and loop splitting."""
