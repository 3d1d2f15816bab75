"""The frameworks' names for their ops, spelt alike."""

from __future__ import annotations

import re

LOGS = {"log", "log2", "log10", "log1p", "xlogy"}
DIVISIONS = {"div", "realdiv", "truediv", "divide", "reciprocal", "inv", "rsqrt", "addcdiv"}
EXPONENTIALS = {"exp", "exp2", "expm1", "cosh", "sinh"}
POWERS = {"pow", "power", "floatpower"}
ROOTS = {"sqrt", "rsqrt"} | POWERS
INVERSE_TRIGONOMETRY = {"acos", "asin", "acosh", "atanh"}
ANGLES = {"atan2", "angle"}
STEEP_AT_THE_EDGE = ROOTS | INVERSE_TRIGONOMETRY | ANGLES | {"norm", "linalgvectornorm", "euclideannorm", "std"}
MEANS = {"mean", "nanmean", "average", "reducemean"}
DEVIATIONS = {"std", "var", "stdmean", "varmean", "nanstd", "nanvar", "reducestd", "reducevariance"}
SPECTRA = {"eigh", "eig", "svd", "linalgeigh", "linalgeig", "linalgsvd", "selfadjointeigv2"}
CHOLESKY = {"cholesky", "linalgcholesky", "linalgcholeskyex"}
INVERSES = {"slogdet", "logdet", "linalgslogdet", "logmatrixdeterminant", "solve", "linalginvex", "matrixinverse"}
CTC = {"ctcloss", "ctclossv2", "cudnnctcloss"}
LOOKUPS = {"gather", "take", "takealongaxis", "sparsesoftmaxcrossentropywithlogits"}


def plain_op(name: str | None) -> str:
    """`sqrt` for `aten.sqrt_`, `SqrtBackward0`, `SqrtGrad` and `aten._foreach_sqrt`."""
    name = re.sub(r"^aten(\.|::)(_foreach)?|(Backward\d*|Grad)$", "", name or "")
    return name.partition(".")[0].replace("_", "").lower()
