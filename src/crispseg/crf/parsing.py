"""The one parser of the `crf` argument."""

import os
from pathlib import Path

from crispseg.crf.model import CRF
from crispseg.utils.errors import InputError
from crispseg.utils.types import FilePath

type CRFSpec = CRF | FilePath | None
"""A `CRF`, "auto", "none", a preset name, the path of a settings file, or None."""

NO_CRF = CRF(())
"""What "none" parses to: settings without terms, which return the labels of the scores."""


def parse_crf(crf: CRFSpec) -> CRF | None:
    """Return the settings that `crf` names, or None for the automatic settings (None and "auto").

    Names are case-insensitive and take precedence over files. "none" returns the `NO_CRF` object itself. A caller
    whose None has another meaning, such as "the model's own settings", handles None before it calls this.

    Examples
    --------
    >>> parse_crf("auto") is None, parse_crf("none") is NO_CRF, parse_crf("PSA") == CRF.preset("psa")
    (True, True, True)
    """
    if crf is None or isinstance(crf, CRF):
        return crf
    if isinstance(crf, str):
        if (name := crf.lower()) in ("auto", "none"):
            return NO_CRF if name == "none" else None
        if name in CRF.presets():
            return CRF.preset(name)
    if isinstance(crf, str | os.PathLike) and (path := Path(crf).expanduser()).is_file():
        return CRF.load(path)
    raise InputError(
        f"crf= must be a CRF, the path of a settings file, auto, none or a preset ({', '.join(CRF.presets())}), but "
        f"it is {crf!r:.200}" + (", which is no preset and no file." if isinstance(crf, str | os.PathLike) else "."),
        parameter="crf",
    )


def parse_fixed_crf(crf: CRFSpec) -> CRF:
    """Parse `crf` for a caller that has no image from which to select automatic settings."""
    if (settings := parse_crf(crf)) is None:
        raise InputError(
            f"crf= must be a CRF, a preset or the path of a settings file here, but it is {crf!r}. The automatic "
            "settings depend on an image: crispseg.choose_crf returns them.",
            parameter="crf",
        )
    return settings
