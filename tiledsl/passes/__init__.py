"""The middle of the compiler. `pipeline.py` lists every pass, and `scheduler/` decides how to run them."""
