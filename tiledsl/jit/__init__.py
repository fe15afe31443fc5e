"""What stands between a call of a kernel and the compiler: options, argument binding, and the cache of specializations."""
