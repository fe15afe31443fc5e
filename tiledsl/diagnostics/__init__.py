"""What went wrong, where, and what to do about it, as data."""

from tiledsl.diagnostics.codes import Code
from tiledsl.diagnostics.records import Diagnostic, Edit, Error, Location, Related, error

__all__ = ["Code", "Diagnostic", "Edit", "Error", "Location", "Related", "error"]
