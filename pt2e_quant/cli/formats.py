"""Chooses the exporter for a destination, and a backend that suits it."""

from pathlib import Path

from pt2e_quant.api import BACKENDS
from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.cli.backends import open_backend
from pt2e_quant.export.table import EXPORTERS, Exporter
from pt2e_quant.flow.lower import Backend
from pt2e_quant.flow.tracing import require


def exporter_for(out: Path, backend_name: str | None) -> tuple[Exporter, Backend]:
    """Check all that could be wrong with a destination, before the work starts."""
    if (exporter := EXPORTERS.get(out.suffix.lower())) is None:
        raise QuantizationError(f"'{out}' has no known suffix. End it in one of {', '.join(EXPORTERS)}.")
    default = next(name for name, backend in BACKENDS.items() if exporter.suits(backend))
    if not exporter.suits(backend := open_backend(backend_name or default)):
        raise QuantizationError(f"A {out.suffix} file cannot run on {backend_name}. Use --backend {default}.")
    require_modules(exporter)
    return exporter, backend


def require_modules(exporter: Exporter) -> None:
    for module in exporter.needs:
        require(module, exporter.needs[0])
