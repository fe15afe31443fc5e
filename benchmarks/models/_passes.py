from benchmarks.harness import gradients


def with_passes(trains, function, wide=False):
    """A call that takes the result's gradient first, and gives the inputs' gradients if it `trains`."""

    def call(d_out, *arrays):
        d_out, *arrays = (x.float() if wide else x for x in (d_out, *arrays))
        return gradients(function, arrays, d_out) if trains else function(*arrays)

    return call
