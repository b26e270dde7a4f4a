"""What `accelerate` returns."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Route:
    """How one part of a model runs."""

    name: str  # of its class
    reason: str = ""  # why it runs its own code; empty on the fused route

    @property
    def is_fused(self) -> bool:
        return not self.reason

    def __str__(self) -> str:
        return (
            f"{self.name} takes the fused route"
            if self.is_fused
            else f"{self.name} runs its own code, because {self.reason}"
        )


@dataclass(frozen=True)
class Report:
    """It has a route for each transformer in the model, or else one for the whole model."""

    routes: tuple[Route, ...]

    @property
    def is_fused(self) -> bool:
        return any(route.is_fused for route in self.routes)

    def __str__(self) -> str:
        return "\n".join(map(str, self.routes))
