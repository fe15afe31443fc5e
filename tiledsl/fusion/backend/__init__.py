"""`torch.compile(backend="tiledsl")`: regions of Dynamo's graph become formulas, and Inductor compiles the rest.

It runs before AOTAutograd, so a region's backward pass is the formula's own.
"""
