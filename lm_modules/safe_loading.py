"""Lightning's `load_from_checkpoint`, without the ways in which it lets a file run code."""

from typing import Any, ClassVar


class SafeLoading:
    """A mixin, which goes before Lightning's module or DataModule among a class's bases."""

    never_from_files: ClassVar[dict[str, Any]] = {}  # Arguments that only the caller may give, with their defaults.

    @classmethod
    def load_from_checkpoint(cls, *args: Any, weights_only: bool | None = None, **kwargs: Any) -> Any:
        """As Lightning's. The file may name classes only with `weights_only=False`, which says that it is trusted.

        Lightning would unpickle anything from a URL, and have LightningCLI's parser build any class that the stored
        hyperparameters name.
        """
        if weights_only is not False:
            weights_only = True
            kwargs = cls.never_from_files | {"_instantiator": None} | kwargs
        return super().load_from_checkpoint(*args, weights_only=weights_only, **kwargs)  # type: ignore[misc]
