"""The examples run, and check their own results."""

import re
import runpy
import signal
import subprocess
import sys

import numpy as np
import pytest

from tests.support import ROOT, python

EXAMPLES = ROOT / "examples"


@pytest.mark.slow
def test_mri_example_on_a_users_file(tmp_path):
    pytest.importorskip("matplotlib")
    np.save(tmp_path / "scan.npy", np.random.default_rng(0).integers(255, size=(21, 18, 17, 1)))
    assert "matches the NumPy reference" in python(EXAMPLES / "mri_volume.py", "scan.npy", cwd=tmp_path)
    assert (tmp_path / "mri_slices.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("content", "words"),
    [(None, "Cannot read"), (np.ones((4, 4)), "3-D volume"), (np.ones((4, 4, 4)), "blank")],
)
def test_mri_example_explains_a_bad_file(tmp_path, content, words):
    if content is not None:
        np.save(tmp_path / "scan.npy", content)
    output = python(EXAMPLES / "mri_volume.py", "scan.npy", cwd=tmp_path, succeeds=False)
    assert words in output
    assert "Traceback" not in output


def test_the_loader_reads_signed_maps_offsets_capitals_and_series(tmp_path):
    load = runpy.run_path(EXAMPLES / "volumes.py")["load_volume"]
    signed, path = np.zeros((4, 4, 4)), tmp_path / "SCAN.NPY"
    signed[1, 1, 1], signed[2, 2, 3] = -3, 5
    with path.open("wb") as file:
        np.save(file, np.stack([signed, signed - 1000, np.where(signed, signed, np.nan)], -1))
    for frame in range(3):
        np.testing.assert_allclose(load(path, frame), abs(signed) / 5)
    for frame in (None, 3, -1):
        with pytest.raises(SystemExit, match="--frame, from 0 to 2"):
            load(path, frame)


def loaded(path, array, frame=None):
    if path.suffix == ".npy":
        np.save(path, array)
    else:
        nibabel = pytest.importorskip("nibabel")
        nibabel.save(nibabel.Nifti1Image(array, np.eye(4)), path)
    return runpy.run_path(EXAMPLES / "volumes.py")["load_volume"](path, frame)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("a.npy", (8, 8, 1, 8)),
        ("a.nii", (8, 8, 1, 8)),
        ("a.nii", (1, 8, 8, 8)),
        ("a.nii.gz", (8, 1, 8, 1, 8)),
    ],
)
def test_the_loader_never_reads_time_as_depth(tmp_path, name, shape):
    series = np.random.default_rng(0).random(shape, np.float32)
    with pytest.raises(SystemExit, match="--frame, from 0 to 7"):
        loaded(tmp_path / name, series)
    frame = loaded(tmp_path / name, series, 2)
    np.testing.assert_array_equal(frame, loaded(tmp_path / name, series[..., 2].reshape(shape[:3])))


def test_the_loader_drops_a_batch_and_a_channel_of_one(tmp_path):
    assert loaded(tmp_path / "a.npy", np.arange(24.0).reshape(1, 2, 3, 4, 1)).shape == (2, 3, 4)


@pytest.mark.parametrize("noise", [0, 15])
@pytest.mark.parametrize("view", [np.s_[2:6], np.s_[1:7, 1:7, 1:7], np.s_[1:]])
@pytest.mark.parametrize(("air", "padding"), [(-1000, -3024), (-1000, np.nan), (-1000, -1024), (24, -2000)])
def test_the_padding_of_a_ct_is_not_its_background(tmp_path, air, padding, view, noise):
    scan = np.full((8, 8, 8), padding, np.float32)
    scan[view] = np.random.default_rng(0).normal(air, noise, scan[view].shape)
    scan[3:5, 3:5, 3:5] = air + 2000
    np.testing.assert_array_equal(loaded(tmp_path / "ct.npy", scan) > 0.1, scan == air + 2000)


def test_a_signed_map_with_large_values_is_not_taken_for_a_ct(tmp_path):
    signed = np.zeros((4, 4, 4))
    signed[0, 1, 1], signed[2, 2, 2] = -3000, 5000
    np.testing.assert_allclose(loaded(tmp_path / "map.npy", signed), abs(signed) / 5000)


@pytest.mark.slow
def test_mri_example_on_the_whole_template(tmp_path):
    pytest.importorskip("nilearn")
    output = python(EXAMPLES / "mri_volume.py", cwd=tmp_path)
    assert "(197, 233, 189)" in output
    assert "matches the NumPy reference" in output


@pytest.mark.slow
def test_the_denoisers_loss_falls():
    pytest.importorskip("nilearn")
    pytest.importorskip("flax.nnx", exc_type=ImportError)
    before, after = re.search(
        r"loss: (\S+) -> (\S+)", python(EXAMPLES / "mri_denoiser.py", "--steps", 30)
    ).groups()
    assert float(after) < float(before) / 2


@pytest.mark.slow
def test_the_graph_network_beats_the_mean_on_the_other_hemisphere(tmp_path):
    pytest.importorskip("optax")
    pytest.importorskip("nilearn")
    output = python(EXAMPLES / "graph_network.py", cwd=tmp_path)
    error, spread = map(float, re.search(r"error (\S+) mm, against (\S+)", output).groups())
    assert error < 0.8 * spread
    assert (tmp_path / "thickness.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_accelerated_unet_is_interrupted_resumed_and_learns_as_the_plain_one_does(tmp_path):
    pytest.importorskip("nilearn")
    command = [EXAMPLES / "accelerated_model.py", "--checkpoint", tmp_path, "--steps"]
    with subprocess.Popen([sys.executable, *command, "1000"], stdout=subprocess.PIPE, text=True) as run:
        assert any("accelerated: step 2," in line for line in run.stdout)
        run.send_signal(signal.SIGINT)
        steps = 2 + run.stdout.read().count("accelerated: step")
    output = python(*command, steps + 3)
    assert f"accelerated: resuming after step {steps}\n" in output and "The two loss curves agree" in output
    before, after = re.search(r"accelerated: \d+ ms a step, loss (\S+) -> (\S+)", output).groups()
    assert float(after) < float(before)
