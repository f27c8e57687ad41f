from typing import NamedTuple


class Finding(NamedTuple):
    """One line of `kvpass doctor`."""

    name: str
    status: str  # "ok", "warning" or "failed"
    detail: str
    remedy: str | None = None

    def __str__(self) -> str:
        line = f"{self.status:<9}{self.name:<11}{self.detail}"
        return f"{line}\n{'':<20}{self.remedy}" if self.remedy else line
