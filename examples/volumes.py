"""Loading a volume for the MRI examples.

The default is the MNI152 template that nilearn ships: ICBM 152, release 2009a, by Fonov and colleagues at the
Montreal Neurological Institute, McGill University (www.bic.mni.mcgill.ca/ServicesAtlases/ICBM152NLin2009). It
comes under their terms, and xlaops does not redistribute it.
"""

import argparse
from pathlib import Path

import numpy as np

AIR = -1024  # The lowest value that a CT measures, in Hounsfield units.
NEAR_AIR = 100  # How far noise takes air from that.


def _read(path: Path | None) -> np.ndarray:
    if path is None:
        from nilearn.datasets import load_mni152_template

        return load_mni152_template(resolution=1).get_fdata()
    if path.suffix.lower() == ".npy":
        array = np.load(path)
        while array.ndim > 3 and len(array) == 1:  # A batch or a channel, which NIfTI never puts first.
            array = array[0]
        return array
    import nibabel

    return nibabel.load(path).get_fdata()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments of `load_volume`."""
    parser.add_argument("volume", nargs="?", type=Path, help="NIfTI or .npy; default: the MNI152 template")
    parser.add_argument(
        "--frame", type=int, help="which volume of a 4-D series, counted from 0 on its last axis"
    )


def _one_frame(series: np.ndarray, frame: int | None, path: Path | None) -> np.ndarray:
    frames = series.shape[3] if series.ndim == 4 else 1
    if not 0 <= (frames if frame is None and frames > 1 else frame or 0) < frames:
        raise SystemExit(
            f"{path or 'The template'} has shape {series.shape}. Choose one volume with --frame, from 0 to "
            f"{frames - 1}."
        )
    return series[..., frame or 0] if series.ndim == 4 else series


def _faces(volume: np.ndarray) -> np.ndarray:
    return np.concatenate([volume.take([0, -1], axis).ravel() for axis in range(3)])


def _filled(volume: np.ndarray) -> np.ndarray:
    """Gives what was not measured the value of empty space, so that it cannot pass for the background.

    That is 0 for NaN, except in a CT, which pads its field of view with NaN or with a value far below air.
    """
    finite = np.isfinite(volume)
    lowest, measured = volume[finite].min(initial=0), volume[finite & (volume >= AIR - NEAR_AIR)]
    padded = lowest < AIR - NEAR_AIR and np.mean(_faces(volume) == lowest) > 0.05
    if measured.size and np.ptp(measured) and (padded or np.mean(measured < AIR + NEAR_AIR) > 0.2):
        air = max(measured.min(), AIR)
        return np.where(finite, np.maximum(volume, air) if padded else volume, air)
    return np.where(finite, volume, 0)


def load_volume(path: Path | None, frame: int | None = None) -> np.ndarray:
    """Reads a NIfTI or .npy file, or else the MNI152 template, as a 3-D float32 volume.

    Each voxel is its distance from the background, scaled to [0, 1], so both signs of a signed map count.
    The background is the median of the volume's faces, with NaN as 0 and the padding of a CT as air.
    """
    try:
        volume = _read(path)
    except ImportError as error:
        raise SystemExit(
            f"{error.name} is missing. From the checkout, run: pip install '.[examples]'"
        ) from None
    except Exception as error:  # nibabel has its own types for a file that it cannot read.
        raise SystemExit(f"Cannot read {path} as a NIfTI or .npy file: {error}") from None
    # The first three axes are space, however short. Dropping one would make time pass for depth.
    volume = volume.squeeze(tuple(axis for axis in range(3, volume.ndim) if volume.shape[axis] == 1))
    volume = _one_frame(volume, frame, path)
    if volume.ndim != 3 or volume.dtype.kind not in "biuf":
        raise SystemExit(
            f"Expected a real 3-D volume, but {path} holds {volume.dtype} of shape {volume.shape}."
        )
    distance = volume = volume.astype(np.float32)
    if volume.size:
        filled = _filled(volume)
        distance = np.where(np.isfinite(volume), abs(filled - np.median(_faces(filled))), 0)
    if not distance.any():
        raise SystemExit(f"{path} is blank: no finite value differs from the background.")
    return distance / distance.max()
