"""Formulas: functions of whole arrays, which are fused into ordinary kernels.

    function ─tracing─► graph ─algebra─► graph ─planning─► kernels ─emission─► Python source
                                           └─gradients─► graph ─► ...

docs/architecture.md follows one formula through these steps.
"""
