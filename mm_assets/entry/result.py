"""What `build` returns."""

from typing import Any

from mm_assets.wording import counted


class BuildResult(dict[str, Any]):
    """All that `mm-assets build --json` prints, as keys and as attributes."""

    store: str
    release: str | None

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"A build's result has no {name!r}. It has {', '.join(self)}.")
        return self[name]

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self]

    def __repr__(self) -> str:
        configs, samples = self["configs"].values(), counted(self["rows"], "sample")
        if self.release:
            splits = ("train", "validation", "test")
            counts = (f"{sum(own[name] for own in configs):,} {name}" for name in splits)
            samples += f" ({', '.join(counts)})"
        what = f"release {self.release}" if self.release else "no release"
        return f"<BuildResult: {what} in {self.store}, {samples}, {self['rejected']:,} rejected>"
