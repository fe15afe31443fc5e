"""The scheduler, which takes the decisions that `passes/pipeline.py` carries out.

`search` lists the warp-specialization structures that fit, each as a `candidate`. `modulo/` finds the best software
pipeline for a candidate's inner loops, `tile_scheduler` orders the grid, and `cost_model` ranks the results.
"""
