"""Loading a volume for the MRI examples.

The default is the MNI152 template that nilearn ships: ICBM 152, release 2009a, by Fonov and colleagues at the
Montreal Neurological Institute, McGill University (www.bic.mni.mcgill.ca/ServicesAtlases/ICBM152NLin2009). It
comes under their terms, and xlaops does not redistribute it.
"""

from pathlib import Path

import numpy as np


def _read(path: Path | None) -> np.ndarray:
    if path is None:
        from nilearn.datasets import load_mni152_template

        return load_mni152_template(resolution=1).get_fdata()
    if path.suffix == ".npy":
        return np.load(path)
    import nibabel

    return nibabel.load(path).get_fdata()


def load_volume(path: Path | None) -> np.ndarray:
    """Returns a 3-D float32 volume scaled to [0, 1]: a NIfTI or .npy file, or else the MNI152 template."""
    try:
        volume = _read(path)
    except ImportError as error:
        raise SystemExit(
            f"{error.name} is missing. From the checkout, run: pip install '.[examples]'"
        ) from None
    except Exception as error:  # nibabel has its own types for a file that it cannot read.
        raise SystemExit(f"Cannot read {path} as a NIfTI or .npy file: {error}") from None
    if volume.ndim > 3:
        volume = np.squeeze(volume)
    if volume.ndim != 3 or volume.dtype.kind not in "biuf":
        raise SystemExit(
            f"Expected a real 3-D volume, but {path} holds {volume.dtype} of shape {volume.shape}."
        )
    volume = volume.astype(np.float32)
    finite = np.isfinite(volume)
    if not finite.any() or np.ptp(volume[finite]) == 0:
        raise SystemExit(f"{path} is blank: it does not have two different finite values.")
    return np.where(finite, volume - volume[finite].min(), 0) / np.ptp(volume[finite])
