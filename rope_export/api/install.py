"""`install`: set up a vendor's tool."""

from collections.abc import Callable

from rope_export.core.errors import RequestError, choose
from rope_export.runtimes.providers import CUDA_REMEDY, PROVIDERS


def install(provider: str, tell: Callable[[str], None] = lambda line: None) -> None:
    """Install a provider's tool from pinned versions, unless it is there already.

    Args:
        provider: The provider's name, as `rope-export show` lists it.
        tell: Gets a line of text for each step.

    Raises:
        RequestError: There is no such tool, or pip could not install it.
    """
    chosen = PROVIDERS[choose("provider", provider, PROVIDERS)]
    if (package := chosen.package) is None:
        remedy = CUDA_REMEDY if chosen.name == "cuda" else "It is always there."
        raise RequestError(f"Provider {chosen.name} is part of onnxruntime.", remedy)
    tell(f"{chosen.tool}. Licence: {package.licence}.")
    if package.is_installed:
        tell(
            "It is installed already, "
            f"{f'in {package.folder}' if package.folder.is_dir() else 'beside rope-export'}."
        )
        return
    package.install()
    tell(f"Installed in {package.folder}. Delete that folder to remove it.")
