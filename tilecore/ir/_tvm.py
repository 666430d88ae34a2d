"""The one place where the core imports TVM, whose API changes with each minor release."""

import sys

_users_hook = sys.excepthook  # importing TVM replaces it

import tvm  # noqa: E402
import tvm_ffi  # noqa: E402
from tvm import ir, sym, tirx  # noqa: E402

sys.excepthook = _users_hook
vars(tirx).setdefault("PrimExpr", ir.Expr)  # TileLang programs import this name from TVM, for annotations

__all__ = ["ir", "sym", "tirx", "tvm", "tvm_ffi"]
