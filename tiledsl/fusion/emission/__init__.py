"""From planned kernels to Python source. That text is what runs."""
