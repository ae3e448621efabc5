"""An invented phone: a vendor folder, and a pyopencl that finds a GPU by one route only."""

import os
import subprocess
import sys

import pytest

from sdnet_kernels.opencl import android_driver

PYOPENCL = """
import os
from types import SimpleNamespace as Thing
Error, device_type = RuntimeError, Thing(GPU=4)
def get_platforms():
    print("vendor banner")
    path, loader = os.environ.get("LD_LIBRARY_PATH", ""), os.environ.get("OCL_ICD_VENDORS", "")
    folders = path.split(":")
    if {crashes}:
        os.kill(os.getpid(), 9)
    if not ({works}):
        raise Error("PLATFORM_NOT_FOUND_KHR")
    return [Thing(get_devices=lambda: [Thing(name="Adreno 830", type=4)])]
"""


@pytest.fixture
def phone(tmp_path, monkeypatch):
    vendor = tmp_path / "vendor"
    vendor.mkdir()
    monkeypatch.setattr(android_driver, "VENDOR_FOLDERS", (vendor,))
    for name, value in {
        "TERMUX_VERSION": "1",
        "PREFIX": "/termux",
        "PYTHONPATH": tmp_path,
        "SDNET_HOME": tmp_path,
    }.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)
    (tmp_path / "numpy.py").touch()

    def set_up(libraries, works, crashes="False"):
        for name in libraries:
            (vendor / name).parent.mkdir(parents=True, exist_ok=True)
            (vendor / name).write_text(name)
        (tmp_path / "pyopencl.py").write_text(PYOPENCL.format(works=works, crashes=crashes))
        return vendor

    android_driver._working_route.cache_clear()
    yield set_up
    android_driver._working_route.cache_clear()


def test_outside_termux_nothing_is_needed_or_imported():
    code = (
        "import sys, sdnet_kernels.opencl.android_driver as r; print(r.driver_environment(), 'pyopencl' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "{} False\n"


def test_a_working_driver_is_left_alone(phone):
    phone(["libOpenCL.so"], works="True")
    assert android_driver.driver_environment() == {}


def test_private_copies_come_before_the_vendor_path_and_follow_updates(phone, tmp_path):
    vendor = phone(["libOpenCL.so", "libOpenCL_adreno.so", "libcrypto.so"], works="path")
    copies = tmp_path / "opencl-driver"
    assert android_driver.driver_environment() == {"LD_LIBRARY_PATH": str(copies)}
    assert sorted(os.listdir(copies)) == ["libOpenCL.so", "libOpenCL_adreno.so"]
    assert "LD_LIBRARY_PATH" not in os.environ
    (vendor / "libOpenCL.so").write_text("updated")
    list(android_driver.try_routes())
    assert (copies / "libOpenCL.so").read_text() == "updated"


def test_a_route_that_crashes_gives_way_to_the_next(phone):
    vendor = phone(["libOpenCL.so"], works="'vendor:' in path", crashes="'opencl-driver' in path")
    assert android_driver.driver_environment() == {"LD_LIBRARY_PATH": f"{vendor}:/termux/lib"}
    installed, copied, found, _ = android_driver.try_routes()
    assert "PLATFORM_NOT_FOUND" in installed.problem and "crashed" in copied.problem
    assert found.devices == ("Adreno 830",)


@pytest.mark.parametrize("folder", ["egl", "egl/mt6895"])
def test_mali_is_reached_through_termuxs_loader_with_its_folder_on_the_path(phone, folder):
    # Android opens a vendor's library only from the library path.
    works = "'mali' in loader and os.path.dirname(loader) in folders and folders[0] == '/termux/lib'"
    vendor = phone([f"{folder}/libGLES_mali.so"], works=works)
    assert android_driver.driver_environment()["OCL_ICD_VENDORS"] == str(vendor / folder / "libGLES_mali.so")


@pytest.mark.parametrize(
    "needed", [["egl/libGLES_mali.so"], ["egl/mt6895/libGLES_mali.so", "mt6895/libgpudataproducer.so"]]
)
def test_malis_stub_finds_its_driver(phone, needed):
    found = "any(os.path.exists(f'{folder}/{os.path.basename(name)}') for folder in folders)"
    phone(["libOpenCL.so", *needed], works=f"not loader and all({found} for name in {['libOpenCL.so', *needed]})")
    assert "LD_LIBRARY_PATH" in android_driver.driver_environment()


def test_a_pixels_library_that_lacks_the_functions_is_not_tried(phone):
    phone(["libOpenCL-pixel.so", "egl/libGLES_mali.so"], works="False")
    assert not any("pixel" in attempt.route for attempt in android_driver.try_routes())


def test_a_phone_with_no_driver_says_so(phone):
    phone([], works="False")
    assert android_driver.driver_environment() == {}
    assert "no OpenCL library" in list(android_driver.try_routes())[-1].problem
